#include "server/servables/task/text_input.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/servables/counted_json.h"
#include "server/servables/task/graph_inputs.h"

namespace onnxd {
namespace {

enum class Role : uint8_t { kIds, kMask, kTypes, kPositions };
// By role.
constexpr auto kInputNames = std::to_array<std::string_view>(
    {"input_ids", "attention_mask", "token_type_ids", "position_ids"});

struct GraphInput {
  Role role;
  DType dtype;
};

class TextInput final : public Preprocessor {
 public:
  TextInput(TextModel model, const TaskSettings& settings, const TaskLimits& limits,
            std::vector<GraphInput> inputs, int64_t fixed_length)
      : model_(std::move(model)),
        truncate_(settings.truncate),
        takes_ids_(settings.token_ids),
        max_text_bytes_(limits.max_text_bytes),
        inputs_(std::move(inputs)),
        fixed_length_(fixed_length) {}

  absl::Status Examine(TaskItem& item, const TaskOptions& options,
                       const RunControl& control) const override {
    RETURN_IF_ERROR(CheckSize(item));
    RETURN_IF_ERROR(options.texts_are_ids ? ReadIds(item) : Tokenize(item, options, control));
    if (item.encoding.tokens.empty()) return Invalid("it has no tokens");
    if (item.encoding.full_length <= model_.max_tokens) return absl::OkStatus();
    item.truncated = true;
    if (options.truncate.value_or(truncate_.value_or(options.truncate_by_default)) &&
        !options.texts_are_ids) {
      return absl::OkStatus();
    }
    return Invalid(
        "it has %d tokens, but the model takes %d. Shorten it, or set \"truncate\" to true in the "
        "request or in the model's onnxd.json",
        item.encoding.full_length, model_.max_tokens);
  }

  absl::Status ListTokens(TaskItem& item, const TaskOptions& options,
                          const RunControl& control) const override {
    RETURN_IF_ERROR(CheckSize(item));
    if (item.pair) return Invalid("the output \"tokens\" is for single texts, but this is a pair");
    ASSIGN_OR_RETURN(const Prompt* prompt, PromptFor(options));
    const std::string text = absl::StrCat(prompt->text, item.content);
    ASSIGN_OR_RETURN(const Encoding encoding,
                     model_.tokenizer->Encode(
                         text, std::nullopt,
                         {.add_special_tokens = options.add_special_tokens, .control = control}));
    CountedJson json(control);
    json.BeginArray();
    for (const Token& token : encoding.tokens) {
      json.BeginObject().Key("id").Int(token.id).Key("text");
      if (token.special) {
        json.String(model_.tokenizer->TokenText(token.id));
        json.Key("special").Bool(true).Key("start").Raw("null").Key("stop").Raw("null");
      } else {
        json.String(absl::ClippedSubstr(text, token.begin, token.end - token.begin));
        json.Key("special").Bool(false).Key("start").Int(token.begin).Key("stop").Int(token.end);
      }
      json.EndObject();
      RETURN_IF_ERROR(json.Count());
    }
    ASSIGN_OR_RETURN(item.results.emplace_back(), Tensor::Scalar(json.EndArray().text()));
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<NamedValue>> GraphInputs(TaskItem& item,
                                                      const RunControl&) const override {
    const std::vector<Token>& tokens = item.encoding.tokens;
    const Shape shape = {1, IsKnown(fixed_length_) ? fixed_length_ : std::ssize(tokens)};
    std::vector<NamedValue> values;
    for (const GraphInput& input : inputs_) {
      const auto element = [&](int64_t i) { return Element(input.role, tokens, i); };
      ASSIGN_OR_RETURN(Tensor tensor, IntegerTensor(input.dtype, shape, element));
      values.push_back({std::string(kInputNames[static_cast<int>(input.role)]), std::move(tensor)});
    }
    return values;
  }

 private:
  int64_t Element(Role role, const std::vector<Token>& tokens, int64_t i) const {
    const bool is_padding = i >= std::ssize(tokens);
    switch (role) {
      case Role::kIds:
        return is_padding ? model_.pad_id : tokens[i].id;
      case Role::kMask:
        return is_padding ? 0 : 1;
      case Role::kTypes:
        return is_padding || !model_.has_token_types ? 0 : tokens[i].type_id;
      default:
        return model_.first_position + i;
    }
  }

  absl::Status CheckSize(const TaskItem& item) const {
    const int64_t bytes = std::max(std::ssize(item.content), std::ssize(item.pair.value_or("")));
    if (bytes <= max_text_bytes_) return absl::OkStatus();
    return Invalid("it has %d bytes, but --max-text-bytes allows %d", bytes, max_text_bytes_);
  }

  absl::StatusOr<const Prompt*> PromptFor(const TaskOptions& options) const {
    if (!options.prompt_name) return &model_.default_prompt;
    const auto found = model_.prompts.find(*options.prompt_name);
    if (found != model_.prompts.end()) return &found->second;
    const auto quote = [](std::string* out, const auto& each) { *out += Quoted(each.first); };
    return Invalid("\"prompt_name\" is %s, but the model has %s", Quoted(*options.prompt_name),
                   model_.prompts.empty()
                       ? "no prompts"
                       : absl::StrCat("only ", absl::StrJoin(model_.prompts, ", ", quote)));
  }

  absl::Status Tokenize(TaskItem& item, const TaskOptions& options,
                        const RunControl& control) const {
    if (item.pair && options.max_tokens_per_doc > 0) {
      RETURN_IF_ERROR(CutDocument(item, options.max_tokens_per_doc, control));
    }
    ASSIGN_OR_RETURN(const Prompt* prompt, PromptFor(options));
    item.prompt_tokens = prompt->tokens;
    std::string prompted;
    if (!prompt->text.empty()) prompted = absl::StrCat(prompt->text, item.content);
    // The tokenizer would cut the prompt off, so the tokens that follow it are cut here.
    const bool cut_here = options.truncate_left && prompt->tokens > 0;
    ASSIGN_OR_RETURN(item.encoding,
                     model_.tokenizer->Encode(prompted.empty() ? item.content : prompted, item.pair,
                                              {.max_tokens = cut_here ? 0 : model_.max_tokens,
                                               .truncate_left = options.truncate_left,
                                               .control = control}));
    std::vector<Token>& tokens = item.encoding.tokens;
    if (const int64_t excess = std::ssize(tokens) - model_.max_tokens; cut_here && excess > 0) {
      tokens.erase(tokens.begin() + prompt->tokens, tokens.begin() + prompt->tokens + excess);
      tokens.shrink_to_fit();
      ASSIGN_OR_RETURN(item.encoding.memory, Reservation::Make(tokens.size() * sizeof(Token)));
    }
    return absl::OkStatus();
  }

  absl::Status CutDocument(TaskItem& item, int64_t max_tokens, const RunControl& control) const {
    ASSIGN_OR_RETURN(const Encoding kept, model_.tokenizer->Encode(*item.pair, std::nullopt,
                                                                   {.add_special_tokens = false,
                                                                    .max_tokens = max_tokens,
                                                                    .control = control}));
    if (kept.full_length <= max_tokens) return absl::OkStatus();
    item.pair = item.pair->substr(0, kept.tokens.back().end);
    item.truncated = true;
    return absl::OkStatus();
  }

  absl::Status ReadIds(TaskItem& item) const {
    if (!takes_ids_) {
      return Invalid(
          "it is a list of token ids, and those of another tokenizer would give a wrong answer. "
          "Send text: with LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False. To "
          "send this model's own ids, set \"token_ids\" to true in its onnxd.json");
    }
    Encoding& encoding = item.encoding;
    encoding.full_length = std::ssize(item.content) / static_cast<int64_t>(sizeof(int32_t));
    if (encoding.full_length > model_.max_tokens) {
      return Invalid("it has %d token ids, but the model takes %d", encoding.full_length,
                     model_.max_tokens);
    }
    ASSIGN_OR_RETURN(encoding.memory, Reservation::Make(encoding.full_length * sizeof(Token)));
    encoding.tokens.resize(encoding.full_length);
    for (int64_t i = 0; i < encoding.full_length; ++i) {
      int32_t& id = encoding.tokens[i].id;
      std::memcpy(&id, item.content.data() + i * sizeof(id), sizeof(id));
      if (id < 0 || id >= model_.tokenizer->vocabulary_size()) {
        return Invalid("it has the token id %d, but the model's vocabulary has %d tokens", id,
                       model_.tokenizer->vocabulary_size());
      }
    }
    return absl::OkStatus();
  }

  const TextModel model_;
  const std::optional<bool> truncate_;
  const bool takes_ids_;
  const int64_t max_text_bytes_;
  const std::vector<GraphInput> inputs_;
  // kUnknown unless the graph takes one length only, to which texts are then padded.
  const int64_t fixed_length_;
};

TensorConfig TextTensor(std::string_view name, bool optional = false) {
  return {
      .name = std::string(name), .dtype = DType::kString, .dims = {kUnknown}, .optional = optional};
}

}  // namespace

void AddTextInput(TaskFolder& folder, TextModel model, Task& task) {
  const ValueSpec* ids = folder.Input("input_ids");
  if (ids == nullptr) {
    return folder.BlameGraph(Invalid("a text task needs the input \"input_ids\""));
  }
  folder.BlameGraph(CheckGraphInputs(folder.graph(), kInputNames));
  std::vector<GraphInput> inputs;
  for (size_t role = 0; role < kInputNames.size(); ++role) {
    const ValueSpec* input = folder.Input(kInputNames[role]);
    if (input == nullptr || input->has_default) continue;
    folder.BlameGraph(CheckIntegerInput(*input, 2));
    inputs.push_back({static_cast<Role>(role), input->dtype});
  }
  const int64_t fixed_length = LastDimension(*ids);
  if (IsKnown(fixed_length) && (fixed_length == 0 || folder.Input("attention_mask") == nullptr)) {
    folder.BlameGraph(Invalid("the graph takes exactly %d tokens, and no mask to hide padding with",
                              fixed_length));
  }

  TaskInfo& info = task.info;
  if (info.kind == TaskKind::kRerank) info.inputs.push_back(TextTensor(kQueryInput));
  info.inputs.push_back(TextTensor(kTextInput));
  if (info.kind == TaskKind::kTextClassification) {
    info.inputs.push_back(TextTensor(kTextPairInput, /*optional=*/true));
  }
  info.max_tokens = model.max_tokens;
  task.preprocessor = std::make_unique<TextInput>(std::move(model), folder.settings(), info.limits,
                                                  std::move(inputs), fixed_length);
}

}  // namespace onnxd
