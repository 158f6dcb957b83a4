// Hugging Face's inference API, as huggingface_hub's InferenceClient calls it. The model's task
// decides what the body means.
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/http/tasks/task_json.h"
#include "server/http/tasks/task_routes.h"
#include "server/servables/generation_parameters.h"

namespace onnxd::rest {
namespace {

using enum TaskKind;

constexpr int64_t kUsualImageLabels = 5;

// Returns top_k. An unknown parameter, such as candidate_labels, asks for another task.
absl::StatusOr<std::optional<int64_t>> ReadParameters(const TaskCall& call, TaskOptions& options) {
  options.truncate_by_default = options.normalize_by_default = true;
  ReadOptions(call.body, options);
  ASSIGN_OR_RETURN(const auto* parameters, call.body.Optional<JsonValue::Object>("parameters"));
  if (parameters == nullptr) return std::nullopt;
  for (const auto& [key, value] : *parameters) {
    if (key == "top_k" || value.As<std::nullptr_t>() != nullptr) continue;
    const bool applies = call.task.kind == kTranscription || !IsGenerationParameter(key);
    if (!applies || !options.Set(key == "truncation" ? "truncate" : key, value)) {
      return Invalid("the parameter %s is not supported for %s", Quoted(key),
                     TaskName(call.task.kind));
    }
  }
  return ReadCount(*call.body.Find("parameters"), "top_k");
}

// Each input is a string, or an object with "text" and "text_pair".
absl::Status AddTextsToClassify(const TaskCall& call, InferRequest& request) {
  ASSIGN_OR_RETURN(const JsonValue* inputs, Member(call.body, "inputs"));
  Texts firsts;
  Texts seconds;
  for (const JsonValue& input : Items(*inputs)) {
    const std::string* text = input.As<std::string>();
    const std::string* pair = nullptr;
    if (text == nullptr) {
      ASSIGN_OR_RETURN(text, input.Required<std::string>(kTextInput));
      ASSIGN_OR_RETURN(pair, input.Optional<std::string>(kTextPairInput));
    }
    firsts.emplace_back(*text);
    seconds.push_back(pair != nullptr ? *pair : std::string_view());
  }
  return AddPairs(call.task, firsts, seconds, request);
}

absl::Status AddInputs(const TaskCall& call, InferRequest& request) {
  const TaskKind kind = call.task.kind;
  if (!call.file.empty()) {
    if (TakesImages(kind)) return AddInput(kImageInput, {call.file}, request);
    return Invalid(R"(the model's task is %s, so it takes JSON such as {"inputs": "a text"})",
                   TaskName(kind));
  }
  if (kind == kTextClassification || kind == kRerank) return AddTextsToClassify(call, request);
  ASSIGN_OR_RETURN(const Texts inputs, ReadTexts(call.body, "inputs"));
  request.task.base64_files = true;
  return AddInput(TakesImages(kind) ? kImageInput : kTextInput, inputs, request);
}

absl::StatusOr<ReplyWriter> DecodeHubCall(const TaskCall& call, InferRequest& request) {
  ASSIGN_OR_RETURN(const std::optional<int64_t> top_k, ReadParameters(call, request.task));
  RETURN_IF_ERROR(AddInputs(call, request));
  const JsonValue* inputs = call.body.Find("inputs");
  const bool is_batch = inputs != nullptr && inputs->As<JsonValue::Array>() != nullptr;
  switch (call.task.kind) {
    case kEmbedding:
      return WriteRows;
    case kTokenClassification:
    case kObjectDetection:
      return JsonOutputWriter(is_batch);
    case kImageClassification:
      AskForScores(call.task, request);
      return LabelsWriter(call.task, is_batch, top_k.value_or(kUsualImageLabels));
    default:
      AskForScores(call.task, request);
      // The client takes the first item, even for one text.
      return LabelsWriter(call.task, /*nested=*/true, top_k);
  }
}

}  // namespace

void HubInference(Call& call, const Respond& respond) {
  const auto decode = [](const TaskCall& task_call,
                         InferRequest& request) -> absl::StatusOr<TaskReply> {
    if (task_call.task.kind == kGeneration && task_call.file.empty())
      return DecodeHubGeneration(task_call, request);
    if (task_call.task.kind == kTranscription) return DecodeHubTranscription(task_call, request);
    return DecodeHubCall(task_call, request);
  };
  ServeTask(call, respond, kAnyTask, decode, /*takes_files=*/true);
}

}  // namespace onnxd::rest
