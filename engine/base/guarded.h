#pragma once

#include <new>
#include <stdexcept>

#include "absl/status/status.h"

namespace onnxd {

// Calls a function that returns a Status or a StatusOr, and converts any exception into a status.
// The standard containers and protobuf throw when memory runs out; nothing else does.
template <typename Function>
auto Guarded(Function function) -> decltype(function()) {
  try {
    return function();
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("the system ran out of memory");
  } catch (const std::length_error&) {
    return absl::ResourceExhaustedError("it needs more memory than any system has");
  } catch (const std::exception& error) {
    return absl::InternalError(error.what());
  }
}

}  // namespace onnxd
