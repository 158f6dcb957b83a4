#pragma once

#include "server/http/transport/http_server.h"
#include "server/http/transport/message.h"

namespace onnxd {

// Finds a request's route, authorizes the caller, and only then lets the route see the request.
HttpHandler RestHandler(Api& api, const TransportOptions& options, HttpRole role);

}  // namespace onnxd
