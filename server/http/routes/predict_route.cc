#include "server/http/routes/predict_route.h"

#include "server/api/worker_pool.h"
#include "server/http/routes/predict_table.h"
#include "server/http/tasks/task_routes.h"

namespace onnxd::rest {
namespace {

void PredictWith(const absl::StatusOr<ModelVersionPtr>& model, Call& call, const Respond& respond) {
  if (model.ok() && HasTaskInstances(**model, call.body)) return PredictWithTask(call, respond);
  if (model.ok()) return PredictTable(*model, call, respond);
  // Api::Infer counts the failure in the metrics.
  call.api.Infer({.model_name = call.name, .malformed = model.status()},
                 [respond](const absl::StatusOr<InferResponse>& refusal) {
                   respond(ErrorResponse(refusal.status()));
                 });
}

}  // namespace

void Predict(Call& call, const Respond& respond) {
  const absl::StatusOr<ModelVersionPtr> model = call.api.Find(call.name, call.version);
  if (model.ok()) return PredictWith(model, call, respond);
  // The body can be decoded only with the model, which another replica may have just been given.
  call.api.AwaitModel(call.name, call.version, [&call, respond](const absl::Status& status) {
    if (!status.ok()) return respond(ErrorResponse(status));
    call.api.codec_threads().Run(
        [&call, respond] { PredictWith(call.api.Find(call.name, call.version), call, respond); });
  });
}

}  // namespace onnxd::rest
