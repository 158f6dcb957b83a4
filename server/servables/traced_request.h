#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include "server/servables/servable.h"

namespace onnxd {

// Call it before `model` is given a request whose `trace.call` is set. The sink that it returns
// notes the request's times in the call's record and, if the call is traced, exports its spans. The
// requests that `request` gives rise to, such as an ensemble's steps, become its children.
std::unique_ptr<ReplySink> TraceRequest(const Servable& model, std::string_view name,
                                        int64_t version, InferRequest& request,
                                        std::unique_ptr<ReplySink> sink);

}  // namespace onnxd
