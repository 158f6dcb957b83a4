#pragma once

#include "server/http/transport/message.h"

namespace onnxd {

class CallObserver;

// `handler`, with a CallRecord in each request, and its id in the response's X-Request-Id.
HttpHandler WithCallRecords(CallObserver& observer, HttpHandler handler);

}  // namespace onnxd
