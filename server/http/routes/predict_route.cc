#include "server/http/routes/predict_route.h"

#include "server/api/worker_pool.h"
#include "server/http/routes/predict_table.h"
#include "server/http/tasks/task_routes.h"
#include "server/lifecycle/version_slot.h"

namespace onnxd::rest {
namespace {

void PredictWith(const absl::StatusOr<ModelVersionPtr>& model, Call& call, const Respond& respond) {
  if (model.ok() && HasTaskInstances(**model, call.body)) return PredictWithTask(call, respond);
  call.api.Acquire(call.name, call.version, {.cancelled = call.cancelled},
                   [&call, respond](const absl::StatusOr<ModelVersionPtr>& acquired) {
                     acquired.ok() ? PredictTable(*acquired, call, respond)
                                   : respond(ErrorResponse(acquired.status()));
                   });
}

}  // namespace

void Predict(Call& call, const Respond& respond) {
  const absl::StatusOr<ModelVersionPtr> model = call.api.Find(call.name, call.version);
  if (model.ok() && IsDescribed(**model)) return PredictWith(model, call, respond);
  // The body can be decoded only with the model, which another replica may have just been given, or
  // which has never been loaded.
  call.api.AwaitDescription(call.name, call.version, {.cancelled = call.cancelled},
                            [&call, respond](const absl::Status& status) {
                              if (!status.ok()) return respond(ErrorResponse(status));
                              call.api.codec_threads().Run([&call, respond] {
                                PredictWith(call.api.Find(call.name, call.version), call, respond);
                              });
                            });
}

}  // namespace onnxd::rest
