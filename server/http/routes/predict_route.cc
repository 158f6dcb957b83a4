#include "server/http/routes/predict_route.h"

#include "engine/base/status.h"

namespace onnxd::rest {

void Predict(Call&, const Respond& respond) {
  respond(ErrorResponse(Unsupported("use POST /v2/models/NAME/infer")));
}

}  // namespace onnxd::rest
