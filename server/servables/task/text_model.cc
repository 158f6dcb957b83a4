#include "server/servables/task/text_model.h"

#include <algorithm>
#include <array>
#include <optional>

#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/config/task_file_names.h"

namespace onnxd {
namespace {

constexpr std::string_view kVocabularyFile = "vocab.txt";
constexpr std::string_view kTokenizerConfigFile = "tokenizer_config.json";

// For a folder that states no limit.
constexpr int64_t kUsualMaxTokens = 512;
// transformers writes 1e30 for no limit.
constexpr double kLargestRealLimit = 1 << 24;

// Their first two position embeddings are kept for padding.
constexpr auto kPositionsFromTwo = std::to_array<std::string_view>(
    {"roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet", "longformer"});

absl::StatusOr<std::optional<int64_t>> ReadLimit(const JsonValue& config, std::string_view key) {
  ASSIGN_OR_RETURN(const double limit, config.GetNumber(key, 0));
  if (limit >= 1 && limit <= kLargestRealLimit) return static_cast<int64_t>(limit);
  return std::nullopt;
}

void SetMember(JsonValue& object, std::string_view key, JsonValue value) {
  auto* members = std::get_if<JsonValue::Object>(&object.content);
  if (members == nullptr) return;
  std::erase_if(*members, [&](const JsonValue::Member& member) { return member.key == key; });
  members->push_back({std::string(key), std::move(value)});
}

void PrependLowercase(JsonValue& tokenizer) {
  const auto step = [](const char* type) {
    return JsonValue{JsonValue::Object{{"type", {std::string(type)}}}};
  };
  JsonValue::Array steps = {step("Lowercase")};
  if (const JsonValue* normalizer = tokenizer.Find("normalizer")) steps.push_back(*normalizer);
  JsonValue sequence = step("Sequence");
  SetMember(sequence, "normalizers", {std::move(steps)});
  SetMember(tokenizer, "normalizer", std::move(sequence));
}

// With `lowercase`, texts are put in lower case first, whatever the tokenizer's files say.
void ReadTokenizer(TaskFolder& folder, bool lowercase, TextModel& model) {
  if (folder.Has(kTokenizerFile)) {
    return folder.Read(kTokenizerFile, [&](JsonValue& file) -> absl::Status {
      if (lowercase) PrependLowercase(file);
      ASSIGN_OR_RETURN(model.tokenizer, MakeTokenizer(file));
      const JsonValue* vocabulary = file.Find("model");
      model.marks_subwords =
          vocabulary != nullptr &&
          !vocabulary->Get<std::string>("continuing_subword_prefix", "").value_or("").empty();
      return absl::OkStatus();
    });
  }
  model.marks_subwords = true;
  folder.Read(kTokenizerConfigFile, [&](JsonValue& config) -> absl::Status {
    ASSIGN_OR_RETURN(const bool lowers_already, config.Get("do_lower_case", true));
    if (lowercase && !lowers_already) {
      SetMember(config, "do_lower_case", {true});
      if (config.Find("strip_accents") == nullptr) SetMember(config, "strip_accents", {false});
    }
    folder.ReadBytes(kVocabularyFile, [&](std::string_view vocabulary) -> absl::Status {
      ASSIGN_OR_RETURN(model.tokenizer, MakeBertTokenizer(vocabulary, config));
      return absl::OkStatus();
    });
    return absl::OkStatus();
  });
}

// Returns the most tokens that the model has positions for, if config.json says.
std::optional<int64_t> ReadModelConfig(TaskFolder& folder, TextModel& model) {
  std::optional<int64_t> positions;
  folder.Read(kModelConfigFile, [&](const JsonValue& config) -> absl::Status {
    ASSIGN_OR_RETURN(const std::string type, config.Get<std::string>("model_type", ""));
    ASSIGN_OR_RETURN(model.pad_id, config.Get<int64_t>("pad_token_id", 0));
    ASSIGN_OR_RETURN(const int64_t token_types, config.Get<int64_t>("type_vocab_size", 2));
    ASSIGN_OR_RETURN(positions, ReadLimit(config, "max_position_embeddings"));
    model.has_token_types = token_types > 1;
    if (std::ranges::count(kPositionsFromTwo, type) > 0) model.first_position = 2;
    if (positions) positions = std::max<int64_t>(*positions - model.first_position, 1);
    return absl::OkStatus();
  });
  return positions;
}

absl::StatusOr<Prompt> MeasurePrompt(const TextModel& model, const std::string& text) {
  if (text.empty()) return Prompt{};
  ASSIGN_OR_RETURN(const Encoding encoding,
                   model.tokenizer->Encode(text, std::nullopt, {.max_tokens = model.max_tokens}));
  if (encoding.full_length >= model.max_tokens) {
    return Invalid("the prompt %s has %d tokens, which leaves none of the model's %d for the text",
                   Quoted(text), encoding.full_length, model.max_tokens);
  }
  const bool ends_in_special = !encoding.tokens.empty() && encoding.tokens.back().special;
  return Prompt{text, std::ssize(encoding.tokens) - (ends_in_special ? 1 : 0)};
}

void ReadPrompts(TaskFolder& folder, TextModel& model) {
  folder.Read("config_sentence_transformers.json", [&](const JsonValue& config) -> absl::Status {
    ASSIGN_OR_RETURN(const auto prompts, config.Get<JsonValue::Object>("prompts", {}));
    for (const auto& [name, text] : prompts) {
      if (text.As<std::string>() == nullptr) continue;
      ASSIGN_OR_RETURN(model.prompts[name], MeasurePrompt(model, *text.As<std::string>()));
    }
    ASSIGN_OR_RETURN(const auto* name, config.Optional<std::string>("default_prompt_name"));
    if (name == nullptr) return absl::OkStatus();
    if (!model.prompts.contains(*name)) {
      return Invalid("\"default_prompt_name\" is %s, which \"prompts\" lacks", Quoted(*name));
    }
    model.default_prompt = model.prompts[*name];
    return absl::OkStatus();
  });
  if (!folder.settings().prompt) return;
  const absl::StatusOr<Prompt> prompt = MeasurePrompt(model, *folder.settings().prompt);
  folder.BlameSettings(prompt.status());
  if (prompt.ok()) model.default_prompt = *prompt;
}

}  // namespace

bool RequireTokenizer(TaskFolder& folder) {
  if (folder.Has(kTokenizerFile) || folder.Has(kVocabularyFile)) return true;
  folder.Lacks("tokenizer.json (or BERT's vocab.txt)");
  return false;
}

TextModel ReadTextModel(TaskFolder& folder, TaskKind kind) {
  TextModel model;
  std::optional<int64_t> limit;
  bool lowercase = false;
  if (kind == TaskKind::kEmbedding) {
    folder.Read("sentence_bert_config.json", [&](const JsonValue& config) -> absl::Status {
      ASSIGN_OR_RETURN(limit, ReadLimit(config, "max_seq_length"));
      ASSIGN_OR_RETURN(lowercase, config.Get("do_lower_case", false));
      return absl::OkStatus();
    });
  }
  if (RequireTokenizer(folder)) ReadTokenizer(folder, lowercase, model);
  if (!limit) {
    folder.Read(kTokenizerConfigFile, [&](const JsonValue& config) -> absl::Status {
      ASSIGN_OR_RETURN(limit, ReadLimit(config, "model_max_length"));
      return absl::OkStatus();
    });
  }

  std::optional<int64_t> capacity = ReadModelConfig(folder, model);
  const ValueSpec* ids = folder.Input("input_ids");
  if (ids != nullptr && LastDimension(*ids) > 0) capacity = LastDimension(*ids);
  const std::optional<int64_t> chosen = folder.settings().max_tokens;
  if (chosen && capacity && *chosen > *capacity) {
    folder.BlameSettings(
        Invalid("\"max_tokens\" is %d, but the model has room for %d", *chosen, *capacity));
  }
  model.max_tokens = chosen.value_or(limit.value_or(capacity.value_or(kUsualMaxTokens)));
  if (capacity) model.max_tokens = std::min(model.max_tokens, *capacity);

  if (kind == TaskKind::kEmbedding && model.tokenizer != nullptr) ReadPrompts(folder, model);
  return model;
}

}  // namespace onnxd
