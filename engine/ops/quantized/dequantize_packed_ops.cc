// DequantizePacked.
#include <algorithm>
#include <array>

#include "absl/strings/str_join.h"
#include "engine/base/text.h"
#include "engine/graph/operator_registry.h"
#include "engine/kernels/elementwise/convert.h"
#include "engine/ops/common/input_shapes.h"
#include "engine/ops/common/numbers.h"
#include "engine/ops/quantized/gguf_formats.h"

namespace onnxd {
namespace {

constexpr int kLargestBlock = 256;

class DequantizePacked final : public Operator {
 public:
  DequantizePacked(const GgufFormat& format, Dims shape, DType type)
      : format_(format), shape_(shape.begin(), shape.end()), type_(type) {}

  DType OutputType(const NodeInfo& /*node*/, int /*output*/) const override { return type_; }

  absl::Status Infer(InferContext& ctx) const override {
    ctx.set_output_shape(0, shape_);
    return CheckInputShape(ctx, 0, "the packed bytes", Shape{blocks() * format_.bytes});
  }

  Kernel Prepare(const PrepareContext& /*ctx*/) const override {
    return [this](RunContext& run) {
      const auto decode = [&](int64_t begin, int64_t end, int /*worker*/) {
        std::array<float, kLargestBlock> values;
        for (int64_t block = begin; block < end; ++block) {
          const uint8_t* from = run.input<uint8_t>(0) + block * format_.bytes;
          const int64_t first = block * format_.elements;
          if (type_ == DType::kFloat32) {
            format_.decode(from, run.output<float>(0) + first);
            continue;
          }
          format_.decode(from, values.data());
          simd::Convert(DType::kFloat32, values.data(), format_.elements, type_,
                        run.output<std::byte>(0) + first * ElementSize(type_));
        }
      };
      run.parallel().ForRanges(blocks(), kElementGrain / format_.elements, decode);
      return absl::OkStatus();
    };
  }

 private:
  int64_t blocks() const { return ElementCount(shape_) / format_.elements; }

  const GgufFormat& format_;
  Shape shape_;
  DType type_;
};

OperatorOr MakeDequantizePacked(NodeReader& node) {
  constexpr DTypeSet kOutputTypes = {DType::kFloat32, DType::kFloat64, DType::kFloat16,
                                     DType::kBFloat16};
  const std::string name = node.String("format");
  const std::vector<int64_t> shape = node.Ints("shape");
  const DType type = node.ElementType("output_dtype");
  if (!kOutputTypes.contains(type)) {
    node.Refuse(
        Invalid("attribute \"output_dtype\" must be %s, but is %v", kOutputTypes.ToString(), type));
  }
  const auto format = std::ranges::find(GgufFormats(), name, &GgufFormat::name);
  if (format == GgufFormats().end()) {
    const auto append_name = [](std::string* text, const GgufFormat& one) { *text += one.name; };
    return Invalid("attribute \"format\" must be one of %s, but is %s",
                   absl::StrJoin(GgufFormats(), ", ", append_name), Quoted(name));
  }
  if (shape.empty() || !IsKnown(shape)) {
    return Invalid("attribute \"shape\" must hold at least one size, and no negative one");
  }
  RETURN_IF_ERROR(CheckElementCount(shape));
  if (shape.back() % format->elements != 0) {
    return Invalid(
        "the last size must be a multiple of the %d elements in a block of %s, but is %d",
        format->elements, name, shape.back());
  }
  return std::make_shared<DequantizePacked>(*format, shape, type);
}

}  // namespace

void RegisterDequantizePackedOps(OperatorRegistry& ops) {
  ops.Add({.name = "DequantizePacked",
           .versions = {29},
           .make = MakeDequantizePacked,
           .note = "All 27 formats. Weights of 4 bits or more are decoded once, at load; smaller "
                   "formats, if their result exceeds 4 MiB, in every run."});
}

}  // namespace onnxd
