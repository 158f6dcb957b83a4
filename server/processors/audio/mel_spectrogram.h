// The power in mel bands of short frames of audio, as Whisper's feature extractor defines it.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "engine/kernels/gemm/gemm.h"
#include "server/common/json_reader.h"

namespace onnxd {

struct MelOptions {
  // From the content of preprocessor_config.json.
  static absl::StatusOr<MelOptions> Read(const JsonValue& config);

  int64_t sample_rate = 16000;
  // In samples. The length is even.
  int64_t frame_length = 400;
  int64_t hop = 160;
  int64_t bands = 80;
  // How many frames the encoder takes at once.
  int64_t window_frames = 3000;
};

// Immutable and thread-safe.
class MelSpectrogram {
 public:
  static absl::StatusOr<MelSpectrogram> Make(const MelOptions& options);

  const MelOptions& options() const { return options_; }

  // Frame i starts at samples[i * hop]. `power` is [frames, bands].
  absl::Status Compute(const float* samples, int64_t frames, float* power) const;

 private:
  MelOptions options_;
  // Both are [frame_length / 2, bins], with the Hann window multiplied in.
  simd::PackedWeights cosines_;
  simd::PackedWeights sines_;
  // [bins, bands].
  simd::PackedWeights filters_;
};

}  // namespace onnxd
