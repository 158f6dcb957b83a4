// GatherBlockQuantized: Gather from a table that is quantized in blocks, such as 4-bit embeddings.
// Only the selected slices are dequantized.
#include <array>
#include <bit>
#include <numeric>
#include <optional>

#include "engine/base/memory.h"
#include "engine/kernels/elementwise/convert.h"
#include "engine/kernels/nbits/nbits.h"
#include "engine/ops/common/input_shapes.h"
#include "engine/ops/common/input_types.h"
#include "engine/ops/common/numbers.h"
#include "engine/ops/common/operands.h"
#include "engine/ops/matmul/dequantizing_matmul.h"

namespace onnxd {
namespace {

using enum DType;

enum Input : uint8_t { kData, kIndices, kScales, kZeros };

constexpr DTypeSet kTableTypes = {kUint8,          kInt4,       kUint4,          kFloat8E4M3FN,
                                  kFloat8E4M3FNUZ, kFloat8E5M2, kFloat8E5M2FNUZ, kFloat4E2M1};

// The table as it would be with one value in each element. Sizes may be symbolic at load.
struct Table {
  Shape shape;
  int gather_axis;
  int quantize_axis;
  // The bits per value in memory. Only uint8 tables are packed: int4 and float4 tensors take one
  // byte per element.
  int bits;
};

// Dequantizes consecutive values of a table whose sizes are all known.
class TableReader {
 public:
  TableReader(const Table& table, DType type, Dims scale_shape, int64_t block_size)
      : table_(table),
        scale_strides_(Strides(scale_shape)),
        block_sizes_(table.shape.size(), 1),
        row_scales_(scale_shape.back()),
        default_zero_(type == kUint8 ? static_cast<float>(1 << (table.bits - 1)) : 0) {
    // An axis with one scale is a single block.
    for (size_t axis = 0; axis < scale_shape.size(); ++axis) {
      if (scale_shape[axis] == 1) block_sizes_[axis] = table.shape[axis];
    }
    if (scale_shape[table.quantize_axis] != 1) block_sizes_[table.quantize_axis] = block_size;
    std::array<uint8_t, 256> codes;
    std::iota(codes.begin(), codes.end(), 0);
    const DType code_type = IsFloat(type) ? type : type == kInt4 ? kInt8 : kUint8;
    simd::Convert(code_type, codes.data(), 1 << StoredBits(code_type), kFloat32, values_.data());
  }

  // Dequantizes values [first, first + count), in row-major order.
  void Read(const RunContext& run, int64_t first, int64_t count, float* out) const {
    const auto* data = run.input<uint8_t>(kData);
    const int64_t row_size = table_.shape.back();
    const int64_t block_size = block_sizes_.back();
    for (int64_t at = first; at < first + count;) {
      const int64_t column = at % row_size;
      const int64_t row_end = std::min(at - column + row_size, first + count);
      int64_t scale_index = FirstScaleOfRow(at / row_size) + column / block_size;
      for (int64_t end = at - column % block_size + block_size; at < row_end; end += block_size) {
        const float zero = ZeroPoint(run, scale_index);
        const float scale = run.input<float>(kScales)[scale_index++];
        for (; at < std::min(end, row_end); ++at) {
          *out++ = (values_[PackedValue(data, at, table_.bits)] - zero) * scale;
        }
      }
    }
  }

 private:
  int64_t FirstScaleOfRow(int64_t row) const {
    int64_t index = 0;
    for (size_t axis = table_.shape.size() - 1; axis-- > 0; row /= table_.shape[axis]) {
      index += row % table_.shape[axis] / block_sizes_[axis] * scale_strides_[axis];
    }
    return index;
  }

  float ZeroPoint(const RunContext& run, int64_t scale_index) const {
    if (!run.has_input(kZeros)) return default_zero_;
    // Each row of packed zero points starts on a byte.
    const int64_t row_bytes = CeilDiv(row_scales_ * table_.bits, 8);
    const uint8_t* row = run.input<uint8_t>(kZeros) + scale_index / row_scales_ * row_bytes;
    return values_[PackedValue(row, scale_index % row_scales_, table_.bits)];
  }

  Table table_;
  Shape scale_strides_;
  // How many consecutive values share a scale, along each axis.
  Shape block_sizes_;
  int64_t row_scales_;
  float default_zero_;
  // The number that each stored code stands for.
  std::array<float, 256> values_ = {};
};

class GatherBlockQuantized final : public Operator {
 public:
  explicit GatherBlockQuantized(NodeReader& node)
      : gather_axis_(node.Int("gather_axis", 0)),
        quantize_axis_(node.Int("quantize_axis", 1)),
        block_size_(node.Int("block_size", 128)),
        bits_(node.Int("bits", 4)) {
    if (block_size_ != 0 && (block_size_ < 16 || block_size_ > kMaxElements ||
                             !std::has_single_bit(static_cast<uint64_t>(block_size_)))) {
      node.Refuse(Invalid("block_size must be a power of 2 from 16 up, but is %d", block_size_));
    }
  }

  DType OutputType(const NodeInfo& /*node*/, int /*output*/) const override { return kFloat32; }

  absl::Status Infer(InferContext& ctx) const override {
    RETURN_IF_ERROR(CheckTypes(ctx));
    ASSIGN_OR_RETURN(const Table table, Measure(ctx.input(kData)));
    RETURN_IF_ERROR(CheckScalesAndZeros(ctx, table));
    const Shape& indices = ctx.input(kIndices).shape;
    Shape shape = table.shape;
    shape.insert(shape.erase(shape.begin() + table.gather_axis), indices.begin(), indices.end());
    ctx.set_output_shape(0, shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const Table table = *Measure(ctx.input(kData));
    const TableReader reader(table, ctx.input(kData).dtype, ctx.input(kScales).shape, block_size_);
    return [this, reader, split = SplitAt(table.shape, table.gather_axis)](RunContext& run) {
      const Tensor& indices = run.input_tensor(kIndices);
      const auto gather = [&](int64_t begin, int64_t end, int /*worker*/) {
        for (int64_t slice = begin; slice < end; ++slice) {
          float* out = run.output<float>(0) + slice * split.inner;
          const int64_t index = indices.IntAt(slice % indices.size());
          if (index < -split.size || index >= split.size) {
            // Unlike Gather, this operator is defined to give zeros here.
            std::fill_n(out, split.inner, 0.0f);
            continue;
          }
          const int64_t row =
              slice / indices.size() * split.size + (index < 0 ? index + split.size : index);
          if (packed_) {
            packed_->DequantizeColumn(row, out);
          } else {
            reader.Read(run, row * split.inner, split.inner, out);
          }
        }
      };
      run.parallel().ForRanges(split.outer * indices.size(), CeilDiv(kElementGrain, split.inner),
                               gather);
      return absl::OkStatus();
    };
  }

  // A table of embeddings is packed as MatMulNBits packs its weights. A language model whose head
  // has the same weights then keeps one copy of them.
  absl::StatusOr<Binding> BindConstants(const NodeInfo& node) const override {
    const Tensor* data = node.constant(kData);
    const Tensor* scales = node.constant(kScales);
    const Tensor* zeros = node.constant(kZeros);
    if (data == nullptr || scales == nullptr || (node.has_input(kZeros) && zeros == nullptr) ||
        data->dtype() != kUint8 || data->rank() != 2 || !CheckTypes(node).ok()) {
      return Binding{};
    }
    const absl::StatusOr<Table> table = Measure(node.input(kData));
    if (!table.ok() || !CheckScalesAndZeros(node, *table).ok()) return Binding{};
    const simd::NBitsShape shape = {table->shape[1], table->shape[0], block_size_, table->bits};
    if (table->gather_axis != 0 || table->quantize_axis != 1 || !shape.IsSupported() ||
        shape.k % block_size_ != 0) {
      return Binding{};
    }
    auto bound = std::make_shared<GatherBlockQuantized>(*this);
    ASSIGN_OR_RETURN(bound->packed_,
                     simd::PackedNBits::Pack({shape, data->data<uint8_t>(), scales->data<float>(),
                                              zeros ? zeros->data<uint8_t>() : nullptr}));
    return Binding{bound, {kData, kScales, kZeros}};
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    const std::optional<int> axis = ctx.SoleBatchAxis(kIndices);
    if (!axis) return std::nullopt;
    return *ResolveAxis(gather_axis_, ctx.input(kData).rank()) + *axis;
  }

 private:
  absl::Status CheckTypes(const NodeInfo& node) const {
    const DType type = node.input(kData).dtype;
    RETURN_IF_ERROR(CheckInputType(node, kData, "data", kTableTypes));
    RETURN_IF_ERROR(CheckInputType(node, kIndices, "indices", {kInt32, kInt64}));
    RETURN_IF_ERROR(CheckInputType(node, kZeros, "zero_points", {type}));
    if (IsFloat(type)) {
      return node.has_input(kZeros) ? Invalid("%v data takes no zero_points", type)
                                    : absl::OkStatus();
    }
    if (block_size_ == 0) return Invalid("block_size may be 0 only for float8 and float4 data");
    if (bits_ == 4 || (type == kUint8 && (bits_ == 2 || bits_ == 8))) return absl::OkStatus();
    return Invalid("bits must be %s for %v data, but is %d", type == kUint8 ? "2, 4 or 8" : "4",
                   type, bits_);
  }

  absl::StatusOr<Table> Measure(const ValueInfo& data) const {
    Table table = {.shape = data.shape, .bits = data.dtype == kUint8 ? static_cast<int>(bits_) : 8};
    ASSIGN_OR_RETURN(table.gather_axis, ResolveAxis(gather_axis_, data.rank()));
    ASSIGN_OR_RETURN(table.quantize_axis, ResolveAxis(quantize_axis_, data.rank()));
    const int last = data.rank() - 1;
    if (table.bits < 8 && (table.quantize_axis != last || table.gather_axis == last)) {
      return Invalid(
          "values that are packed into uint8 must be quantized along the last axis and gathered "
          "along another, but quantize_axis is %d and gather_axis is %d",
          quantize_axis_, gather_axis_);
    }
    table.shape.back() = MultiplySizes(table.shape.back(), 8 / table.bits);
    return table;
  }

  absl::Status CheckScalesAndZeros(const NodeInfo& node, const Table& table) const {
    const auto parts = [](int64_t size, int64_t part) {
      return IsKnown(size) ? CeilDiv(size, part) : kUnknown;
    };
    Shape expected = table.shape;
    int64_t& blocks = expected[table.quantize_axis];
    blocks = parts(blocks, block_size_ != 0 ? block_size_ : kMaxElements);
    const Shape& scales = node.input(kScales).shape;
    if (IsFloat(node.input(kData).dtype) && scales.size() == expected.size()) {
      // Scales of float data broadcast along the other axes.
      for (int axis = 0; axis < std::ssize(scales); ++axis) {
        if (axis != table.quantize_axis && scales[axis] == 1) expected[axis] = 1;
      }
    }
    RETURN_IF_ERROR(CheckShape("scales", scales, expected));
    expected.back() = parts(expected.back(), 8 / table.bits);
    return CheckInputShape(node, kZeros, "zero_points", expected);
  }

  int64_t gather_axis_;
  int64_t quantize_axis_;
  // 0 if the whole axis is one block.
  int64_t block_size_;
  int64_t bits_;
  std::optional<simd::PackedNBits> packed_;
};

}  // namespace

void RegisterGatherBlockQuantizedOps(OperatorRegistry& ops) {
  ops.Add({.name = "GatherBlockQuantized",
           .domain = kMicrosoftDomain,
           .versions = {1},
           .types = {kFloat32},
           .typed_input = kScales,
           .min_inputs = 3,
           .max_inputs = 4,
           .make = FromNode<GatherBlockQuantized>,
           .note = "The types are those of the scales. An index out of range gives zeros."});
}

}  // namespace onnxd
