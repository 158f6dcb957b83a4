// The routes through which other products' clients reach a model's task. docs/tasks.md has their
// forms.
#pragma once

#include "server/http/routes/call.h"
#include "server/http/tasks/serve_task.h"

namespace onnxd::rest {

// openai_routes.cc. KServe's v1 protocol shares the first two.
absl::StatusOr<HttpResponse> ListModels(Call& call);
absl::StatusOr<HttpResponse> DescribeModel(Call& call);
void OpenAiEmbeddings(Call& call, const Respond& respond);

// completion_routes.cc.
void OpenAiChat(Call& call, const Respond& respond);
void OpenAiCompletions(Call& call, const Respond& respond);

// generate_routes.cc. The last is HubInference's, for a model that generates.
void TritonGenerate(Call& call, const Respond& respond);
void TritonGenerateStream(Call& call, const Respond& respond);
absl::StatusOr<TaskReply> DecodeHubGeneration(const TaskCall& call, InferRequest& request);

// transcription_routes.cc. The last is HubInference's, for a model that transcribes.
void OpenAiTranscription(Call& call, const Respond& respond);
absl::StatusOr<ReplyWriter> DecodeHubTranscription(const TaskCall& call, InferRequest& request);

// rerank_routes.cc.
void CohereRerank(Call& call, const Respond& respond);
void TeiRerank(Call& call, const Respond& respond);

// tei_routes.cc: Text Embeddings Inference.
void TeiEmbed(Call& call, const Respond& respond);
void TeiPredict(Call& call, const Respond& respond);
void TeiTokenize(Call& call, const Respond& respond);
absl::StatusOr<HttpResponse> TeiInfo(Call& call);

// hub_route.cc: huggingface_hub's InferenceClient.
void HubInference(Call& call, const Respond& respond);

// kserve_route.cc: `:predict`, for a model with a task. Its graph takes tensors there too, so the
// first instance decides.
bool HasTaskInstances(const ModelVersion& model, std::string_view body);
void PredictWithTask(Call& call, const Respond& respond);

}  // namespace onnxd::rest
