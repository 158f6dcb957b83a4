#include "server/processors/audio/feature_windows.h"

#include <algorithm>
#include <cstring>
#include <numbers>

#include "engine/base/status.h"
#include "engine/kernels/elementwise/elementwise.h"

namespace onnxd {
namespace {

constexpr int64_t kFloatBytes = sizeof(float);
constexpr float kLeastPower = 1e-10f;
constexpr float kFloorOverPeak = 1e-8f;

}  // namespace

absl::StatusOr<FeatureWindows> FeatureWindows::Make(const MelSpectrogram& mel,
                                                    std::unique_ptr<AudioReader> reader) {
  const MelOptions& sizes = mel.options();
  FeatureWindows windows(mel, std::move(reader));
  const int64_t samples = sizes.window_frames * sizes.hop + sizes.frame_length;
  ASSIGN_OR_RETURN(windows.samples_, Buffer::Allocate(samples * kFloatBytes));
  ASSIGN_OR_RETURN(windows.power_,
                   Buffer::Allocate(sizes.window_frames * sizes.bands * kFloatBytes));
  return windows;
}

absl::StatusOr<bool> FeatureWindows::Scan(const RunControl& control) {
  const MelOptions& sizes = mel_->options();
  RETURN_IF_ERROR(MoveTo(position_.end_frame, control));
  const int64_t count = (position_.end_frame - position_.first_frame) * sizes.bands;
  for (const float power : std::span(power_.data<float>(), count)) peak_ = std::max(peak_, power);
  if (!position_.at_end || position_.end_frame < total_samples_ / sizes.hop) return false;
  if (position_.first_frame > 0) {
    position_ = {};
    RETURN_IF_ERROR(reader_->Rewind());
  }
  return true;
}

absl::StatusOr<Tensor> FeatureWindows::Window(int64_t first, const RunControl& control) {
  const MelOptions& sizes = mel_->options();
  RETURN_IF_ERROR(MoveTo(first, control));
  ASSIGN_OR_RETURN(Tensor features,
                   Tensor::Allocate(DType::kFloat32, Shape{1, sizes.bands, sizes.window_frames}));
  const int64_t frames = position_.end_frame - first;
  const float floor = std::max(kLeastPower, peak_ * kFloorOverPeak);
  for (int64_t band = 0; band < sizes.bands; ++band) {
    const float* power = power_.data<float>() + band;
    float* row = features.mutable_data<float>() + band * sizes.window_frames;
    for (int64_t i = 0; i < frames; ++i) row[i] = std::max(power[i * sizes.bands], floor);
    simd::Unary({simd::UnaryKind::kLog}, row, frames, row);
    for (int64_t i = 0; i < frames; ++i) row[i] = (row[i] * std::numbers::log10e_v<float> + 4) / 4;
    std::fill(row + frames, row + sizes.window_frames, 0.0f);
  }
  return features;
}

absl::Status FeatureWindows::MoveTo(int64_t first, const RunControl& control) {
  const MelOptions& sizes = mel_->options();
  auto* const power = power_.data<float>();
  const int64_t next = position_.end_frame;
  const int64_t kept = next - first;
  std::memmove(power, power + (first - position_.first_frame) * sizes.bands,
               kept * sizes.bands * kFloatBytes);
  position_.first_frame = first;

  int64_t frames = sizes.window_frames - kept;
  RETURN_IF_ERROR(ReadSamples(next, frames, control));
  int64_t audible = frames;
  if (position_.at_end) {
    frames = std::min(frames, std::max(total_samples_ / sizes.hop, sizes.window_frames) - next);
    const int64_t silent_from = CeilDiv(total_samples_ + sizes.frame_length / 2, sizes.hop);
    audible = std::clamp<int64_t>(silent_from - next, 0, frames);
  }
  float* const fresh = power + kept * sizes.bands;
  RETURN_IF_ERROR(mel_->Compute(samples_.data<float>(), audible, fresh));
  std::fill(fresh + audible * sizes.bands, fresh + frames * sizes.bands, 0.0f);
  position_.end_frame += frames;
  return absl::OkStatus();
}

absl::Status FeatureWindows::ReadSamples(int64_t first, int64_t frames, const RunControl& control) {
  const MelOptions& sizes = mel_->options();
  const int64_t half = sizes.frame_length / 2;
  // Frames are centred on their hops. The range has a hop to spare, which tells whether another
  // frame follows.
  const int64_t begin = first * sizes.hop - half;
  const int64_t end = (first + frames) * sizes.hop + half;
  auto* const samples = samples_.data<float>();
  const auto at = [&](int64_t index) { return samples + (index - begin); };
  int64_t& read = position_.end_sample;
  if (begin > 0 && read > begin)
    std::memmove(samples, samples + (begin - position_.first_sample), (read - begin) * kFloatBytes);
  position_.first_sample = begin;

  if (!position_.at_end) {
    ASSIGN_OR_RETURN(const int64_t count, reader_->Read({at(read), at(end)}, control));
    read += count;
    position_.at_end = read < end;
    total_samples_ = std::max(total_samples_, read);
  }
  std::fill(at(std::max(read, begin)), at(end), 0.0f);
  // Beyond each end of the padded audio lies its reflection.
  for (int64_t index = begin; index < 0; ++index) *at(index) = *at(-index);
  const int64_t last = std::max(read, sizes.window_frames * sizes.hop) - 1;
  for (int64_t index = last + 1; index < end && 2 * last - index >= begin; ++index)
    *at(index) = *at(2 * last - index);
  return absl::OkStatus();
}

}  // namespace onnxd
