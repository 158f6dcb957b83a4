// Takes the bytes of an audio file through the codecs, the resampler and the features.
#include <algorithm>
#include <cmath>

#include "engine/base/memory.h"
#include "engine/base/status.h"
#include "server/processors/audio/feature_windows.h"
#include "tests/fuzz/fuzzer.h"

namespace onnxd::fuzz {
namespace {

constexpr int64_t kMaxSeconds = 10;
// Windows of two seconds, so that a small file fills several.
constexpr MelOptions kOptions = {.bands = 8, .window_frames = 200};

absl::Status Try(const MelSpectrogram& mel, std::string_view file) {
  ASSIGN_OR_RETURN(auto reader, AudioReader::Open(file, kOptions.sample_rate, kMaxSeconds, {}));
  ASSIGN_OR_RETURN(FeatureWindows windows, FeatureWindows::Make(mel, std::move(reader)));
  for (bool scanned = false; !scanned;) {
    ASSIGN_OR_RETURN(scanned, windows.Scan({}));
  }
  Require(windows.samples() <= kMaxSeconds * kOptions.sample_rate, "the limit on length holds");
  const int64_t step = kOptions.window_frames - std::ssize(file) % 150;
  for (int64_t first = 0; first == 0 || first < windows.samples() / kOptions.hop; first += step) {
    const absl::StatusOr<Tensor> features = windows.Window(first, {});
    Require(features.ok(), "audio that has been scanned can be read again");
    Require(std::ranges::all_of(features->values<float>(),
                                [](float value) { return std::isfinite(value); }),
            "features are finite");
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace onnxd::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const auto mel = onnxd::MelSpectrogram::Make(onnxd::fuzz::kOptions);
  onnxd::SetMemoryBudget(onnxd::fuzz::kMemoryBudget);
  const int64_t in_use = onnxd::MemoryInUse();
  onnxd::fuzz::RequireNotInternal(onnxd::fuzz::Try(*mel, onnxd::fuzz::AsText(data, size)));
  onnxd::fuzz::Require(onnxd::MemoryInUse() == in_use, "memory returns to the budget");
  return 0;
}
