#include "engine/ops/quantized/linear_quantizer.h"

#include <array>
#include <cmath>

#include "engine/base/memory.h"
#include "engine/kernels/elementwise/convert.h"

namespace onnxd {
namespace {

using enum LinearQuantizer::Input;

constexpr int64_t kGrain = 32'768;
constexpr DTypeSet kUnquantizedTypes = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};
constexpr DTypeSet kQuantizedTypes = {
    DType::kUint8,        DType::kInt8,           DType::kUint16,     DType::kInt16,
    DType::kUint4,        DType::kInt4,           DType::kUint2,      DType::kInt2,
    DType::kFloat8E4M3FN, DType::kFloat8E4M3FNUZ, DType::kFloat8E5M2, DType::kFloat8E5M2FNUZ,
    DType::kFloat4E2M1,   DType::kFloat6E2M3,     DType::kFloat6E3M2};

absl::Status CheckType(std::string_view what, DType type, DTypeSet allowed) {
  if (allowed.contains(type)) return absl::OkStatus();
  return Invalid("%s must be %s, but is %v", what, allowed.ToString(), type);
}

bool IsPerTensor(const NodeInfo& node) { return node.input(kScale).size() == 1; }

// A contiguous range of elements that share one scale (`step` 0) or have consecutive scales (`step`
// 1).
struct Run {
  int64_t first;
  int64_t count;
  int64_t scale;
  int64_t step;
};

// Maps each element to the index of its scale.
class ScaleMap {
 public:
  ScaleMap(const LinearQuantizer::Options& options, const NodeInfo& node) {
    const ValueInfo& x = node.input(kValues);
    if (IsPerTensor(node)) {
      split_ = {1, 1, x.size()};
    } else {
      split_ = SplitAt(x.shape, *ResolveAxis(options.axis, x.rank()));
      block_ = std::min(options.block_size, split_.size);
    }
  }

  // The longest Run that starts at `first` and does not pass `end`.
  Run RunAt(int64_t first, int64_t end) const {
    const auto [outer, size, inner] = split_;
    const int64_t within = first % inner;
    const int64_t along = first / inner % size;
    Run run = {first, inner - within, along, 0};
    if (block_ > 0) {
      run.scale = (first / inner / size * CeilDiv(size, block_) + along / block_) * inner + within;
      run.step = inner == 1 ? 0 : 1;
      if (inner == 1) run.count = std::min(size - along, block_ - along % block_);
    } else if (inner == 1) {
      run.count = size - along;
      run.step = 1;
    }
    run.count = std::min(run.count, end - first);
    return run;
  }

 private:
  AxisSplit split_;
  int64_t block_ = 0;
};

// The work of one run of a node.
class Conversion {
 public:
  Conversion(const LinearQuantizer::Options& options, RunContext& run)
      : options_(options),
        x_(run.input_tensor(kValues)),
        y_(run.output_tensor(0)),
        quantized_type_(options.quantizes ? y_.dtype() : x_.dtype()),
        has_zero_point_(run.has_input(kZero)) {
    const Tensor& scales = run.input_tensor(kScale);
    precision_ = options.precision == DType::kUndefined ? scales.dtype() : options.precision;
    if (!options.quantizes || !kUnquantizedTypes.contains(precision_)) precision_ = DType::kFloat32;
    scales_ = run.scratch<float>();
    zeros_ = scales_ + scales.size();
    simd::Convert(scales.dtype(), scales.data(), scales.size(), DType::kFloat32, scales_);
    if (has_zero_point_) {
      simd::Convert(quantized_type_, run.input<std::byte>(kZero), scales.size(), DType::kFloat32,
                    zeros_);
    } else {
      std::fill_n(zeros_, scales.size(), 0);
    }
    RoundToPrecision(scales_, scales.size());
  }

  void Convert(Run run) const {
    const DType real_type = options_.quantizes ? x_.dtype() : y_.dtype();
    if (run.step == 0 && kInt8Types.contains(quantized_type_) && real_type == DType::kFloat32 &&
        precision_ == DType::kFloat32) {
      const simd::Int8Quantization quantization = {scales_[run.scale],
                                                   static_cast<int32_t>(zeros_[run.scale]),
                                                   quantized_type_ == DType::kInt8};
      if (options_.quantizes) {
        simd::Quantize(x_.data<float>() + run.first, run.count, quantization,
                       y_.mutable_data<uint8_t>() + run.first);
      } else {
        simd::Dequantize(x_.data<uint8_t>() + run.first, run.count, quantization,
                         y_.mutable_data<float>() + run.first);
      }
      return;
    }
    for (int64_t done = 0; done < run.count; done += kChunk) {
      ThroughFloats({run.first + done, std::min(kChunk, run.count - done),
                     run.scale + done * run.step, run.step});
    }
  }

 private:
  static constexpr int64_t kChunk = 256;

  void RoundToPrecision(float* values, int64_t count) const {
    if (precision_ == DType::kFloat32) return;
    std::array<uint16_t, kChunk> narrow;
    for (int64_t done = 0; done < count; done += kChunk) {
      const int64_t part = std::min(kChunk, count - done);
      simd::Convert(DType::kFloat32, values + done, part, precision_, narrow.data());
      simd::Convert(precision_, narrow.data(), part, DType::kFloat32, values + done);
    }
  }

  void ThroughFloats(Run run) const {
    std::array<float, kChunk> values;
    simd::Convert(x_.dtype(), x_.data() + run.first * ElementSize(x_.dtype()), run.count,
                  DType::kFloat32, values.data());
    const float* scales = scales_ + run.scale;
    const float* zeros = zeros_ + run.scale;
    if (options_.quantizes) {
      RoundToPrecision(values.data(), run.count);
      for (int64_t i = 0; i < run.count; ++i) values[i] /= scales[i * run.step];
      RoundToPrecision(values.data(), run.count);
      AddZeros({values.data(), static_cast<size_t>(run.count)}, zeros, run.step);
    } else {
      for (int64_t i = 0; i < run.count; ++i) {
        values[i] = (values[i] - zeros[i * run.step]) * scales[i * run.step];
      }
    }
    simd::Convert(DType::kFloat32, values.data(), run.count, y_.dtype(),
                  y_.mutable_data() + run.first * ElementSize(y_.dtype()),
                  {.saturate = options_.saturate});
  }

  void AddZeros(std::span<float> values, const float* zeros, int64_t step) const {
    if (!IsInteger(quantized_type_)) {
      // As in ONNX's reference, -0 keeps its sign unless a 6- or 4-bit float has a zero point.
      const bool always = has_zero_point_ && StoredBits(quantized_type_) < 8;
      for (size_t i = 0; i < values.size(); ++i) {
        if (always || zeros[i * step] != 0) values[i] += zeros[i * step];
      }
      return;
    }
    const float levels = std::ldexp(1.0f, StoredBits(quantized_type_));
    const float low = IsSignedInteger(quantized_type_) ? -levels / 2 : 0;
    for (size_t i = 0; i < values.size(); ++i) {
      const float level = std::rint(values[i]) + zeros[i * step];
      values[i] = level > low ? std::min(level, low + levels - 1) : low;
    }
  }

  const LinearQuantizer::Options& options_;
  const Tensor& x_;
  Tensor& y_;
  DType quantized_type_;
  bool has_zero_point_;
  DType precision_;
  float* scales_;
  float* zeros_;
};

}  // namespace

DType LinearQuantizer::OutputType(const NodeInfo& node, int /*output*/) const {
  if (options_.output_type != DType::kUndefined) return options_.output_type;
  if (options_.quantizes) return node.has_input(kZero) ? node.input(kZero).dtype : DType::kUint8;
  const DType scale = node.input(kScale).dtype;
  return scale == DType::kFloat8E8M0 ? DType::kFloat32 : scale;
}

absl::Status LinearQuantizer::CheckTypes(const NodeInfo& node) const {
  constexpr DTypeSet kInt32 = {DType::kInt32};
  const DType x = node.input(kValues).dtype;
  const DType y = OutputType(node, 0);
  RETURN_IF_ERROR(CheckType("the input", x,
                            (options_.quantizes ? kUnquantizedTypes : kQuantizedTypes) | kInt32));
  RETURN_IF_ERROR(CheckType("the scale", node.input(kScale).dtype,
                            kUnquantizedTypes | kInt32 | DTypeSet{DType::kFloat8E8M0}));
  RETURN_IF_ERROR(
      CheckType("the output", y, options_.quantizes ? kQuantizedTypes : kUnquantizedTypes));
  if (!node.has_input(kZero)) return absl::OkStatus();
  return CheckType("the zero point", node.input(kZero).dtype, {options_.quantizes ? y : x});
}

absl::Status LinearQuantizer::CheckScaleShape(const NodeInfo& node) const {
  const ValueInfo& x = node.input(kValues);
  const ValueInfo& scale = node.input(kScale);
  const auto may_be = [](Dims a, Dims b) {
    return std::ranges::equal(a, b, std::not_fn(SurelyDiffer));
  };
  const bool may_be_one = !SurelyDiffer(scale.size(), 1);
  if (node.has_input(kZero) && !may_be(node.input(kZero).shape, scale.shape) &&
      (!may_be_one || SurelyDiffer(node.input(kZero).size(), 1))) {
    return Invalid("the zero point must have the scale's shape, %s, but has %s",
                   ShapeString(scale.shape), ShapeString(node.input(kZero).shape));
  }
  if (may_be_one) return absl::OkStatus();
  ASSIGN_OR_RETURN(const int axis, ResolveAxis(options_.axis, x.rank()));
  Shape expected = {x.dim(axis)};
  if (options_.block_size > 0) {
    expected = x.shape;
    expected[axis] = IsKnown(x.dim(axis))
                         ? CeilDiv(x.dim(axis), std::min(options_.block_size, kMaxElements))
                         : kUnknown;
  }
  if (may_be(scale.shape, expected)) return absl::OkStatus();
  return Invalid("the scale must be one value, or %s for axis %d, but is %s", ShapeString(expected),
                 axis, ShapeString(scale.shape));
}

absl::Status LinearQuantizer::Infer(InferContext& ctx) const {
  RETURN_IF_ERROR(CheckTypes(ctx));
  RETURN_IF_ERROR(CheckScaleShape(ctx));
  ctx.set_output_shape(0, ctx.input(kValues).shape);
  return absl::OkStatus();
}

Kernel LinearQuantizer::Prepare(const PrepareContext& ctx) const {
  return Kernel([this, map = ScaleMap(options_, ctx)](RunContext& run) {
           const Conversion conversion(options_, run);
           run.parallel().ForRanges(run.output_tensor(0).size(), kGrain,
                                    [&](int64_t next, int64_t end, int) {
                                      while (next < end) {
                                        const Run part = map.RunAt(next, end);
                                        conversion.Convert(part);
                                        next += part.count;
                                      }
                                    });
           return absl::OkStatus();
         })
      .WithScratch(2 * ctx.input(kScale).size() * sizeof(float));
}

Folding LinearQuantizer::folding() const {
  return options_.quantizes ? Folding::kAtOnce : Folding::kAfterRewrites;
}

std::optional<int> LinearQuantizer::BatchAxis(const BatchContext& ctx, int /*output*/) const {
  const std::optional<int> batch_axis = ctx.SoleBatchAxis(kValues);
  if (!batch_axis || IsPerTensor(ctx)) return batch_axis;
  const absl::StatusOr<int> axis = ResolveAxis(options_.axis, ctx.input(kValues).rank());
  return options_.block_size == 0 && axis.ok() && *axis != *batch_axis ? batch_axis : std::nullopt;
}

OperatorPtr LinearQuantizer::InChannelsLast(const NodeInfo& node) const {
  return IsPerTensor(node) ? std::make_shared<LinearQuantizer>(*this) : nullptr;
}

simd::Int8Quantization QuantizeDynamically(std::span<const float> values, uint8_t* out,
                                           Parallel& parallel) {
  absl::InlinedVector<simd::ValueRange, 8> ranges(parallel.workers());
  const auto extend = [](simd::ValueRange& range, simd::ValueRange part) {
    range = {std::min(range.low, part.low), std::max(range.high, part.high)};
  };
  parallel.ForRanges(std::ssize(values), kGrain, [&](int64_t begin, int64_t end, int worker) {
    extend(ranges[worker], simd::RangeWithZero(values.data() + begin, end - begin));
  });
  for (const simd::ValueRange part : ranges) extend(ranges[0], part);
  const simd::Int8Quantization quantization = ranges[0].ToQuantization();
  parallel.ForRanges(std::ssize(values), kGrain, [&](int64_t begin, int64_t end, int) {
    simd::Quantize(values.data() + begin, end - begin, quantization, out + begin);
  });
  return quantization;
}

}  // namespace onnxd
