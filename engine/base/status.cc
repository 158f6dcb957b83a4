#include "engine/base/status.h"

#include "absl/strings/str_cat.h"

namespace onnxd {

absl::Status At(std::string_view place, const absl::Status& status) {
  if (status.ok() || place.empty()) return status;
  return {status.code(), absl::StrCat(place, ": ", status.message())};
}

}  // namespace onnxd
