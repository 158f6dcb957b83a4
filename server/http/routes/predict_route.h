// KServe's v1 `:predict`.
#pragma once

#include "server/http/routes/call.h"

namespace onnxd::rest {

void Predict(Call& call, const Respond& respond);

}  // namespace onnxd::rest
