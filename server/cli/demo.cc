#include "server/cli/demo.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>

#include "absl/strings/str_cat.h"

namespace onnxd {
namespace {

constexpr unsigned char kDemoModel[] = {
#include "demo_model.inc"
};

}  // namespace

absl::StatusOr<std::string> DemoModelPath() {
  const int file = memfd_create("digits.onnx", MFD_CLOEXEC);
  if (file < 0 || write(file, kDemoModel, sizeof kDemoModel) != sizeof kDemoModel) {
    return absl::ErrnoToStatus(errno, "cannot unpack the demo model");
  }
  return absl::StrCat("/proc/self/fd/", file);
}

std::string DemoCommand(const Endpoint& endpoint) {
  const std::string curl = CurlCommand(endpoint, absl::StrCat("/v2/models/", kDemoName, "/infer"));
  return absl::StrCat(curl, R"( -d '{"inputs": [
  {"name": "image", "datatype": "FP32", "shape": [1, 8, 8], "data": [
    0, 0, 12, 16, 16, 16, 12, 0,
    0, 0,  0,  0,  2, 16,  6, 0,
    0, 0,  0,  0,  8, 14,  0, 0,
    0, 0,  6, 12, 16, 16, 10, 0,
    0, 0,  4, 10, 16,  4,  0, 0,
    0, 0,  0, 12, 10,  0,  0, 0,
    0, 0,  2, 16,  4,  0,  0, 0,
    0, 0,  8, 14,  0,  0,  0, 0]}]}')");
}

}  // namespace onnxd
