// Cast, CastLike and BitCast.
#include <cmath>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "engine/base/text.h"
#include "engine/base/work_meter.h"
#include "engine/kernels/elementwise/convert.h"
#include "engine/ops/common/operands.h"

namespace onnxd {
namespace {

constexpr int64_t kGrain = 32768;
constexpr DTypeSet kComplexTypes = {DType::kComplex64, DType::kComplex128};

// Floats keep eight digits, as in ONNX Runtime, so that tables keyed by such text still match.
std::string NumberText(const Tensor& numbers, int64_t i) {
  const DType type = numbers.dtype();
  if (type == DType::kUint64) return absl::StrCat(numbers.data<uint64_t>()[i]);
  if (!IsFloat(type)) return absl::StrCat(numbers.IntAt(i));
  double value = 0;
  simd::Convert(type, numbers.data() + i * ElementSize(type), 1, DType::kFloat64, &value);
  if (std::isnan(value)) return "NaN";
  if (std::isinf(value)) return value < 0 ? "-INF" : "INF";
  return absl::StrFormat("%.8g", value);
}

absl::Status ParseNumbers(RunContext& run, simd::Narrowing narrowing) {
  const Tensor& texts = run.input_tensor(0);
  Tensor& numbers = run.output_tensor(0);
  WorkMeter meter(run.parallel());
  const DType type = numbers.dtype();
  for (int64_t i = 0; i < texts.size(); ++i) {
    const std::string& text = texts.data<std::string>()[i];
    if (meter.ShouldStop(64 + std::ssize(text))) return run.CheckInterrupt();
    void* to = numbers.mutable_data() + i * ElementSize(type);
    // Integers are not read through a double, which would round large values.
    if (int64_t integer = 0; IsInteger(type) && absl::SimpleAtoi(text, &integer)) {
      simd::Convert(DType::kInt64, &integer, 1, type, to);
    } else if (uint64_t large = 0; type == DType::kUint64 && absl::SimpleAtoi(text, &large)) {
      simd::Convert(DType::kUint64, &large, 1, type, to);
    } else if (double real = 0; absl::SimpleAtod(text, &real)) {
      simd::Convert(DType::kFloat64, &real, 1, type, to, narrowing);
    } else {
      return Invalid("element %d must be a number to be cast to %v, but is %s", i, type,
                     Quoted(text));
    }
  }
  return absl::OkStatus();
}

class Cast final : public Operator {
 public:
  // If `to` is nullopt, casts to the type of input 1 (CastLike).
  Cast(std::optional<DType> to, simd::Narrowing narrowing) : to_(to), narrowing_(narrowing) {}

  DType OutputType(const NodeInfo& node, int /*output*/) const override {
    return to_ ? *to_ : node.input(1).dtype;
  }

  bool InfersWithoutRanks() const override { return true; }

  absl::Status Infer(InferContext& ctx) const override {
    const ValueInfo& input = ctx.input(0);
    const DType to = OutputType(ctx, 0);
    if (input.dtype != to && (kComplexTypes.contains(input.dtype) || kComplexTypes.contains(to))) {
      return Invalid("%v cannot be cast to %v: complex types have no cast", input.dtype, to);
    }
    if (input.has_rank) ctx.set_output_shape(0, input.shape);
    const bool holds_sizes = to == DType::kInt64 || to == DType::kInt32 || to == input.dtype;
    if (!input.elements || !holds_sizes) return absl::OkStatus();
    SizeElements elements = *input.elements;
    for (SizeElement& element : elements) {
      if (element.known && to == DType::kInt32) element.value = static_cast<int32_t>(element.value);
    }
    return ctx.set_output_sizes(0, elements);
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const DType from = ctx.input(0).dtype;
    const DType to = ctx.output(0).dtype;
    // Saturation turns infinity into a number even within one type.
    if (from == to && !(to == DType::kFloat8E5M2 && narrowing_.saturate)) return Kernel::View();
    if (from == DType::kString) {
      return [this](RunContext& run) { return ParseNumbers(run, narrowing_); };
    }
    if (to == DType::kString) {
      return [](RunContext& run) {
        const Tensor& numbers = run.input_tensor(0);
        auto* texts = run.output<std::string>(0);
        run.parallel().ForRanges(numbers.size(), 256, [&](int64_t begin, int64_t end, int) {
          for (int64_t i = begin; i < end; ++i) texts[i] = NumberText(numbers, i);
        });
        return absl::OkStatus();
      };
    }
    return [this, from, to](RunContext& run) {
      const auto convert = [&](int64_t begin, int64_t end, int /*worker*/) {
        simd::Convert(from, run.input<std::byte>(0) + begin * ElementSize(from), end - begin, to,
                      run.output<std::byte>(0) + begin * ElementSize(to), narrowing_);
      };
      run.parallel().ForRanges(run.input_tensor(0).size(), kGrain, convert);
      return absl::OkStatus();
    };
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    return ctx.SoleBatchAxis(0);
  }

 private:
  std::optional<DType> to_;
  simd::Narrowing narrowing_;
};

class BitCast final : public Operator {
 public:
  explicit BitCast(DType to) : to_(to) {}

  DType OutputType(const NodeInfo& /*node*/, int /*output*/) const override { return to_; }
  bool InfersWithoutRanks() const override { return true; }

  absl::Status Infer(InferContext& ctx) const override {
    const DType from = ctx.input(0).dtype;
    if (to_ == DType::kString || StoredBits(from) != StoredBits(to_)) {
      return Invalid("the types must have the same width, but %v has %d bits and %v has %d", from,
                     StoredBits(from), to_, StoredBits(to_));
    }
    if (ctx.input(0).has_rank) ctx.set_output_shape(0, ctx.input(0).shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& /*ctx*/) const override {
    return [this](RunContext& run) {
      const Tensor& from = run.input_tensor(0);
      auto* to = run.output<uint8_t>(0);
      // A byte in memory may hold only bit patterns that are valid for its type.
      if (to_ == DType::kBool || StoredBits(to_) < 8) {
        const DType type = to_ == DType::kFloat4E2M1 ? DType::kUint4 : to_;
        simd::Convert(DType::kUint8, from.data(), from.size(), type, to);
      } else {
        CopyElements(to_, from.data(), from.size(), to);
      }
      return absl::OkStatus();
    };
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    return ctx.SoleBatchAxis(0);
  }

 private:
  DType to_;
};

simd::Narrowing ReadNarrowing(NodeReader& node) {
  return {
      .saturate = node.Bool("saturate", true),
      .rounding = node.Choice<PowerRounding>("round_mode", {{"up", PowerRounding::kUp},
                                                            {"down", PowerRounding::kDown},
                                                            {"nearest", PowerRounding::kNearest}})};
}

// Opset 1 gives the type as a string, as TensorProto.DataType spells it.
DType ReadTypeName(NodeReader& node) {
  using enum DType;
  return node.Choice<DType>("to", {{"FLOAT", kFloat32},
                                   {"DOUBLE", kFloat64},
                                   {"FLOAT16", kFloat16},
                                   {"INT8", kInt8},
                                   {"INT16", kInt16},
                                   {"INT32", kInt32},
                                   {"INT64", kInt64},
                                   {"UINT8", kUint8},
                                   {"UINT16", kUint16},
                                   {"UINT32", kUint32},
                                   {"UINT64", kUint64},
                                   {"BOOL", kBool}});
}

OperatorOr MakeCast(NodeReader& node) {
  const DType to = node.version() == 1 ? ReadTypeName(node) : node.ElementType("to");
  return std::make_shared<Cast>(to, ReadNarrowing(node));
}

OperatorOr MakeCastLike(NodeReader& node) {
  return std::make_shared<Cast>(std::nullopt, ReadNarrowing(node));
}

OperatorOr MakeBitCast(NodeReader& node) {
  return std::make_shared<BitCast>(node.ElementType("to"));
}

}  // namespace

void RegisterCastOps(OperatorRegistry& ops) {
  ops.Add({.name = "Cast",
           .versions = {1, 6, 9, 13, 19, 21, 23, 24, 25, 28},
           .make = MakeCast,
           .note = "As an integer, NaN is 0. As a string, a float keeps 8 digits."});
  ops.Add({.name = "CastLike", .versions = {15, 19, 21, 23, 24, 25}, .make = MakeCastLike});
  ops.Add({.name = "BitCast", .versions = {26}, .make = MakeBitCast});
}

}  // namespace onnxd
