// RoiAlign and MaxRoiPool, which pool a region of an image into a fixed grid.
#include <algorithm>
#include <cmath>
#include <limits>

#include "absl/strings/str_join.h"
#include "engine/base/work_meter.h"
#include "engine/graph/operator_registry.h"

namespace onnxd {
namespace {

constexpr int64_t kMaxSamplingRatio = 1024;
// Beyond this, float cannot tell neighbouring pixels apart.
constexpr float kMaxCoordinate = 1 << 24;

struct Region {
  int64_t image;
  float left, top, right, bottom;
};

// What the two operators share: one task for each region, and the checks on it.
class RoiPooling : public Operator {
 public:
  RoiPooling(int64_t height, int64_t width, float scale, int64_t roi_size)
      : height_(height), width_(width), scale_(scale), roi_size_(roi_size) {}

  absl::Status Infer(InferContext& ctx) const override {
    const ValueInfo& x = ctx.input(0);
    const ValueInfo& rois = ctx.input(1);
    if (x.rank() != 4 || x.dim(2) == 0 || x.dim(3) == 0) {
      return Invalid("the input must be [N,C,H,W] with pixels, but is %s", ShapeString(x.shape));
    }
    if (rois.rank() != 2 || SurelyDiffer(rois.dim(1), roi_size_)) {
      return Invalid("rois must be [regions,%d], but is %s", roi_size_, ShapeString(rois.shape));
    }
    if (ctx.has_input(2) && SurelyDiffer(ctx.input(2).size(), rois.dim(0))) {
      return Invalid("batch_indices needs one value for each of the %d regions, but has %d",
                     rois.dim(0), ctx.input(2).size());
    }
    ctx.set_output_shape(0, Shape{rois.dim(0), x.dim(1), height_, width_});
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext&) const override {
    return [this](RunContext& run) {
      const Tensor& x = run.input_tensor(0);
      const int64_t regions = run.input_tensor(1).dim(0);
      for (int64_t i = 0; i < regions; ++i) RETURN_IF_ERROR(RegionAt(run, i).status());
      run.parallel().For(regions, [&](int64_t i, int) {
        const Region region = *RegionAt(run, i);
        const float* image = x.data<float>() + region.image * (x.size() / x.dim(0));
        float* out = run.output<float>(0) + i * x.dim(1) * height_ * width_;
        if (!run.CheckInterrupt().ok()) return;
        WorkMeter meter(run.parallel());
        for (int64_t bin = 0; bin < height_ * width_ && !meter.ShouldStop(1); ++bin) {
          PoolBin(x.shape(), image, region, bin / width_, bin % width_, meter, out + bin);
        }
      });
      return run.CheckInterrupt();
    };
  }

 protected:
  // Writes one value for each channel, height_ * width_ apart.
  virtual void PoolBin(Dims shape, const float* image, const Region& region, int64_t row,
                       int64_t column, WorkMeter& meter, float* out) const = 0;

  int64_t height_;
  int64_t width_;

 private:
  absl::StatusOr<Region> RegionAt(const RunContext& run, int64_t i) const {
    const float* roi = run.input<float>(1) + i * roi_size_;
    const double image = run.has_input(2) ? static_cast<double>(run.input<int64_t>(2)[i]) : *roi++;
    const int64_t images = run.input_tensor(0).dim(0);
    if (!(image >= 0 && image < static_cast<double>(images))) {
      return Invalid("region %d is in image %g, outside [0, %d)", i, image, images);
    }
    for (const float corner : std::span(roi, 4)) {
      if (std::abs(corner * scale_) <= kMaxCoordinate) continue;
      return Invalid("region %d has the coordinate %g, but scaled ones must be within ±%g", i,
                     corner, kMaxCoordinate);
    }
    return Region{static_cast<int64_t>(image), roi[0] * scale_, roi[1] * scale_, roi[2] * scale_,
                  roi[3] * scale_};
  }

  float scale_;
  int64_t roi_size_;
};

class MaxRoiPool final : public RoiPooling {
 public:
  MaxRoiPool(int64_t height, int64_t width, float scale) : RoiPooling(height, width, scale, 5) {}

 private:
  static std::pair<int64_t, int64_t> Bin(float from, float to, int64_t bin, int64_t bins,
                                         int64_t size) {
    const float start = std::round(from);
    const float step = std::max(std::round(to) - start + 1, 1.0f) / static_cast<float>(bins);
    const auto inside = [&](float at) {
      return std::clamp<int64_t>(std::llround(at + start), 0, size);
    };
    return {inside(std::floor(static_cast<float>(bin) * step)),
            inside(std::ceil(static_cast<float>(bin + 1) * step))};
  }

  void PoolBin(Dims shape, const float* image, const Region& region, int64_t row, int64_t column,
               WorkMeter& meter, float* out) const override {
    const auto [top, bottom] = Bin(region.top, region.bottom, row, height_, shape[2]);
    const auto [left, right] = Bin(region.left, region.right, column, width_, shape[3]);
    for (int64_t c = 0; c < shape[1]; ++c, image += shape[2] * shape[3]) {
      if (meter.ShouldStop((bottom - top + 1) * (right - left + 1))) return;
      float largest = top < bottom && left < right ? std::numeric_limits<float>::lowest() : 0;
      for (int64_t y = top; y < bottom; ++y) {
        for (int64_t x = left; x < right; ++x) largest = std::max(largest, image[y * shape[3] + x]);
      }
      out[c * height_ * width_] = largest;
    }
  }
};

class RoiAlign final : public RoiPooling {
 public:
  struct Options {
    bool is_max;
    bool half_pixel;
    int64_t sampling_ratio;
  };

  RoiAlign(int64_t height, int64_t width, float scale, Options options)
      : RoiPooling(height, width, scale, 4), options_(options) {}

 private:
  // A point between two pixels of one axis.
  struct Sample {
    int64_t low;
    int64_t high;
    float high_weight;
  };
  // Samples outside the image count as zeros, and are not listed in `inside`.
  struct Samples {
    absl::InlinedVector<Sample, 8> inside;
    int64_t count;
  };

  Samples SamplesOf(float from, float to, int64_t bin, int64_t bins, int64_t size) const {
    const float start = from - (options_.half_pixel ? 0.5f : 0);
    const float extent = options_.half_pixel ? to - from : std::max(to - from, 1.0f);
    const float step = extent / static_cast<float>(bins);
    Samples samples = {{},
                       options_.sampling_ratio > 0 ? options_.sampling_ratio
                                                   : std::max(std::lround(std::ceil(step)), 0L)};
    for (int64_t i = 0; i < samples.count; ++i) {
      const float at = start + static_cast<float>(bin) * step +
                       (static_cast<float>(i) + 0.5f) * step / static_cast<float>(samples.count);
      if (at < -1 || at > static_cast<float>(size)) continue;
      const float clamped = std::clamp(at, 0.0f, static_cast<float>(size - 1));
      const int64_t low = std::min(static_cast<int64_t>(clamped), size - 1);
      samples.inside.push_back(
          {low, std::min(low + 1, size - 1), clamped - static_cast<float>(low)});
    }
    return samples;
  }

  void PoolBin(Dims shape, const float* image, const Region& region, int64_t row, int64_t column,
               WorkMeter& meter, float* out) const override {
    const Samples ys = SamplesOf(region.top, region.bottom, row, height_, shape[2]);
    const Samples xs = SamplesOf(region.left, region.right, column, width_, shape[3]);
    const int64_t count = std::max<int64_t>(ys.count * xs.count, 1);
    const int64_t inside = std::ssize(ys.inside) * std::ssize(xs.inside);
    if (meter.ShouldStop(ys.count + xs.count)) return;
    for (int64_t c = 0; c < shape[1]; ++c, image += shape[2] * shape[3]) {
      if (meter.ShouldStop(inside + std::ssize(ys.inside) + 1)) return;
      float sum = 0;
      float largest = inside == count ? -std::numeric_limits<float>::infinity() : 0;
      for (const Sample& y : ys.inside) {
        const float* upper = image + y.low * shape[3];
        const float* lower = image + y.high * shape[3];
        for (const Sample& x : xs.inside) {
          const float dy = y.high_weight;
          const float dx = x.high_weight;
          const float a = (1 - dy) * (1 - dx) * upper[x.low], b = (1 - dy) * dx * upper[x.high];
          const float d = dy * (1 - dx) * lower[x.low], e = dy * dx * lower[x.high];
          sum += a + b + d + e;
          // ONNX takes the largest of the four weighted pixels, not of their sum.
          if (options_.is_max) largest = std::max({largest, a, b, d, e});
        }
      }
      out[c * height_ * width_] = options_.is_max ? largest : sum / static_cast<float>(count);
    }
  }

  Options options_;
};

OperatorOr MakeMaxRoiPool(NodeReader& node) {
  const std::vector<int64_t> shape = node.Ints("pooled_shape");
  const float scale = node.Float("spatial_scale");
  if (shape.size() != 2 || shape[0] < 1 || shape[1] < 1) {
    return Invalid("pooled_shape needs two positive sizes, but is [%s]", absl::StrJoin(shape, ","));
  }
  return std::make_shared<MaxRoiPool>(shape[0], shape[1], scale);
}

OperatorOr MakeRoiAlign(NodeReader& node) {
  const RoiAlign::Options options = {
      .is_max = node.Choice<bool>("mode", {{"avg", false}, {"max", true}}),
      .half_pixel = node.Choice<bool>("coordinate_transformation_mode",
                                      {{"output_half_pixel", false}, {"half_pixel", true}}),
      .sampling_ratio = node.Int("sampling_ratio")};
  const int64_t height = node.Int("output_height");
  const int64_t width = node.Int("output_width");
  if (options.sampling_ratio > kMaxSamplingRatio) {
    node.Refuse(Unsupported("sampling_ratio may be at most %d, but is %d", kMaxSamplingRatio,
                            options.sampling_ratio));
  }
  if (height < 1 || width < 1) {
    node.Refuse(Invalid("output_height and output_width must be positive, but are %d and %d",
                        height, width));
  }
  return std::make_shared<RoiAlign>(height, width, node.Float("spatial_scale"), options);
}

}  // namespace

void RegisterRoiOps(OperatorRegistry& ops) {
  constexpr DTypeSet kTypes = {DType::kFloat32};
  ops.Add({.name = "MaxRoiPool", .versions = {1, 22}, .types = kTypes, .make = MakeMaxRoiPool});
  ops.Add({.name = "RoiAlign", .versions = {10, 16, 22}, .types = kTypes, .make = MakeRoiAlign});
}

}  // namespace onnxd
