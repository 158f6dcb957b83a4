#include "server/servables/generation/text_prompt.h"

#include <algorithm>
#include <cstring>
#include <string>

#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/servables/context_error.h"

namespace onnxd {
namespace {

using Ids = std::vector<int32_t>;

// JSON may spell a byte with six, and a message has more members than its content.
constexpr int64_t kMessageBytesPerByte = 8;

absl::Status CheckLength(int64_t tokens, const LanguageModel& model, const TaskInfo& info) {
  // An encoder's prompt does not share its room with the reply.
  const bool shares = model.config().decoder_prompt.empty();
  if (tokens + (shares ? 1 : 0) <= info.max_tokens) return absl::OkStatus();
  return AsContextError(
      Invalid("the prompt has %d tokens, but the model's context length is %d%s. Shorten it",
              tokens, info.max_tokens, shares ? ", for the prompt and the reply together" : ""));
}

absl::StatusOr<std::string> RenderMessages(std::string_view json, const LanguageModel& model,
                                           const TaskLimits& limits, const RunControl& control) {
  RETURN_IF_ERROR(model.chat().status());
  ASSIGN_OR_RETURN(const Reservation copy, Reservation::Make(std::ssize(json)));
  const absl::StatusOr<JsonTree> messages = ParseJsonFile(std::string(json));
  if (!messages.ok()) return At("input \"messages\"", messages.status());
  return (*model.chat())->Render(messages->root, limits.max_text_bytes, control);
}

absl::StatusOr<Ids> ReadTokens(const TextPrompt& prompt, const LanguageModel& model,
                               const TaskInfo& info, const RunControl& control) {
  if (prompt.form == TextPrompt::Form::kIds) {
    const auto count = static_cast<int64_t>(prompt.content.size() / sizeof(int32_t));
    RETURN_IF_ERROR(CheckLength(count, model, info));
    Ids ids(count);
    if (count > 0) std::memcpy(ids.data(), prompt.content.data(), count * sizeof(int32_t));
    return ids;
  }
  const bool is_chat = prompt.form == TextPrompt::Form::kMessages;
  std::string rendered;
  if (is_chat) {
    ASSIGN_OR_RETURN(rendered, RenderMessages(prompt.content, model, info.limits, control));
  }
  // A template writes the special tokens itself.
  ASSIGN_OR_RETURN(const Encoding encoding,
                   model.tokenizer().Encode(is_chat ? rendered : prompt.content, std::nullopt,
                                            {.add_special_tokens = !is_chat, .control = control}));
  RETURN_IF_ERROR(CheckLength(encoding.full_length, model, info));
  Ids ids(encoding.tokens.size());
  std::ranges::transform(encoding.tokens, ids.begin(), &Token::id);
  return ids;
}

}  // namespace

absl::StatusOr<TextPrompt> FindPrompt(const InferRequest& request, const TaskLimits& limits) {
  constexpr std::string_view kChoices = R"(one of "text_input", "text" and "messages")";
  for (const auto& [name, value] : request.inputs) {
    if (name != kPromptInput && name != kTextInput && name != kMessagesInput) {
      return Invalid("the task generation has no input %s; it takes %s", Quoted(name), kChoices);
    }
  }
  if (request.inputs.size() != 1) {
    return Invalid("the task generation takes %s, but the request has %d", kChoices,
                   request.inputs.size());
  }
  const auto& [name, value] = request.inputs[0];
  const Tensor& tensor = value.tensor();
  if (tensor.dtype() != DType::kString || tensor.size() != 1) {
    return Invalid(
        "input %s: expected one element of BYTES, but got %s. Send a request for each "
        "prompt",
        Quoted(name), tensor.TypeString());
  }
  TextPrompt prompt = {.content = *tensor.data<std::string>()};
  const int64_t bytes = std::ssize(prompt.content);
  if (name == kMessagesInput) {
    prompt.form = TextPrompt::Form::kMessages;
  } else if (request.task.texts_are_ids) {
    prompt.form = TextPrompt::Form::kIds;
    return prompt;
  }
  if (bytes / (name == kMessagesInput ? kMessageBytesPerByte : 1) > limits.max_text_bytes) {
    return Invalid("input %s has %d bytes, but --max-text-bytes allows a prompt of %d",
                   Quoted(name), bytes, limits.max_text_bytes);
  }
  return prompt;
}

absl::StatusOr<std::vector<int32_t>> TokenizePrompt(const TextPrompt& prompt,
                                                    const LanguageModel& model,
                                                    const TaskInfo& info,
                                                    const RunControl& control) {
  ASSIGN_OR_RETURN(Ids ids, ReadTokens(prompt, model, info, control));
  if (ids.empty()) {
    const std::optional<int32_t> begin = model.config().begin_token;
    if (!begin) return Invalid("the prompt has no tokens, and the model has none to begin with");
    ids.push_back(*begin);
    RETURN_IF_ERROR(CheckLength(1, model, info));
  }
  for (const int32_t id : ids) {
    if (id >= 0 && id < model.vocabulary_size()) continue;
    return Invalid("the prompt has the token id %d, but the model's vocabulary has %d tokens", id,
                   model.vocabulary_size());
  }
  return ids;
}

}  // namespace onnxd
