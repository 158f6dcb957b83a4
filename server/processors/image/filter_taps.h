// Pillow's resampling filters, as fixed-point weights for one axis.
#pragma once

#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "engine/base/memory.h"
#include "engine/graph/run_context.h"

namespace onnxd {

// The numbers are Pillow's, which preprocessor_config.json has under "resample".
enum class ResampleFilter : uint8_t {
  kNearest = 0,
  kLanczos = 1,
  kBilinear = 2,
  kBicubic = 3,
  kBox = 4,
  kHamming = 5,
  kMagicKernelSharp2013 = 6,
  kMagicKernelSharp2021 = 7,
};

// An axis is resized from `from` pixels to `to`, of which only [begin, end) are wanted.
struct AxisResize {
  int64_t from = 0;
  int64_t to = 0;
  int64_t begin = 0;
  int64_t end = 0;
};

// For each wanted pixel of an axis, a run of source pixels and their weights for simd::BlendRows.
class FilterTaps {
 public:
  // With `mirrored`, the source is stored in reverse order.
  static absl::StatusOr<FilterTaps> Make(ResampleFilter filter, AxisResize axis, bool mirrored,
                                         const RunControl& control);

  int64_t outputs() const { return outputs_; }
  // The part of the source that any output reads.
  int64_t source_begin() const { return source_begin_; }
  int64_t source_size() const { return source_end_ - source_begin_; }

  // Counted from source_begin().
  int64_t first(int64_t output) const { return run(output).first - source_begin_; }
  std::span<const int32_t> weights(int64_t output) const { return mutable_weights(output); }

 private:
  struct Run {
    int32_t first;
    int32_t count;
  };

  FilterTaps() = default;

  Run& run(int64_t output) const { return runs_.data<Run>()[output]; }
  std::span<int32_t> mutable_weights(int64_t output) const {
    return {weights_.data<int32_t>() + output * max_count_, static_cast<size_t>(run(output).count)};
  }

  absl::Status Allocate(int64_t max_count);
  absl::Status PickNearest(AxisResize axis);
  absl::Status Weigh(ResampleFilter filter, AxisResize axis, const RunControl& control);

  int64_t outputs_ = 0;
  int64_t max_count_ = 0;
  int64_t source_begin_ = INT64_MAX;
  int64_t source_end_ = 0;
  Buffer runs_;
  Buffer weights_;
};

}  // namespace onnxd
