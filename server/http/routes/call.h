// A request as its route sees it, and the ways to answer it.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/api/api.h"
#include "server/http/routes/error_forms.h"
#include "server/http/transport/message.h"

namespace onnxd {

struct AdminVerb;

// The length of the JSON in a body that also holds binary tensors.
inline constexpr std::string_view kJsonSizeHeader = "Inference-Header-Content-Length";

// An authorized request that matched a route.
struct Call {
  Api& api;
  HttpRequest request;
  Caller caller;
  // The parameters in the URL path, percent-decoded. Empty if the route has no such parameter.
  std::string name;
  std::string version;
  // Set for the routes of AdminVerbs().
  const AdminVerb* verb = nullptr;
  ErrorForm error_form = ErrorForm::kPlain;
  // Filled for the routes that WholeBody serves, and followed by kJsonPadding.
  std::string_view body;
  const std::atomic<bool>* cancelled = nullptr;
  // Reservations for the text that a route has copied out of the body.
  std::vector<Reservation> memory;
};

// `call` lives as long as `respond`, or a copy of it, does.
using CallHandler = void (*)(Call& call, const Respond& respond);

// Gathers the body in memory, within the limit and the memory budget, and then calls `handler`: on
// the network thread or, for a body that is slow to parse, on one of Api::codec_threads.
Admission WholeBody(Call call, int64_t max_bytes, CallHandler handler);

// Runs blocking work on another thread and responds with its result. Responds with an error if too
// many background threads are busy.
void RespondFromBackground(Api& api, const Respond& respond,
                           std::function<absl::StatusOr<HttpResponse>()> work);

HttpResponse ResponseOrError(absl::StatusOr<HttpResponse> result);

}  // namespace onnxd
