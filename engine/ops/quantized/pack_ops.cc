// Pack and Unpack. Their function bodies expand every bit to several int64 elements.
#include <algorithm>
#include <atomic>
#include <bit>
#include <limits>

#include "absl/numeric/int128.h"
#include "engine/base/memory.h"
#include "engine/ops/common/operands.h"
#include "engine/ops/reduction/reduction.h"

namespace onnxd {
namespace {

using WordTypes = TypeList<uint8_t, uint32_t>;

// `group_size` codes are the digits of one number in base `radix`, the lowest first. Such numbers
// follow each other in a stream of bits, which fills each word from its lowest bit up.
struct Packing {
  // How many words of `type` hold `codes` codes, which are at most kMaxElements.
  int64_t Words(int64_t codes, DType type) const {
    return IsKnown(codes) ? CeilDiv(CeilDiv(codes, group_size) * group_bits, StoredBits(type))
                          : kUnknown;
  }

  // These convert one line, whose elements are `stride` apart on both sides. They return false if a
  // code or a group is out of range.
  template <typename Word>
  bool PackLine(const uint8_t* codes, int64_t count, int64_t stride, Word* words) const {
    constexpr int kWordBits = std::numeric_limits<Word>::digits;
    absl::uint128 pending = 0;
    int pending_bits = 0;
    int64_t at = 0;
    for (int64_t first = 0; first < count; first += group_size) {
      uint64_t group = 0;
      for (int64_t i = std::min(count, first + group_size); i-- > first;) {
        if (codes[i * stride] >= radix) return false;
        group = group * radix + codes[i * stride];
      }
      pending |= absl::uint128(group) << pending_bits;
      for (pending_bits += group_bits; pending_bits >= kWordBits; pending_bits -= kWordBits) {
        words[at++ * stride] = static_cast<Word>(pending);
        pending >>= kWordBits;
      }
    }
    if (pending_bits > 0) words[at * stride] = static_cast<Word>(pending);
    return true;
  }

  template <typename Word>
  bool UnpackLine(const Word* words, int64_t count, int64_t stride, uint8_t* codes) const {
    absl::uint128 pending = 0;
    int pending_bits = 0;
    int64_t at = 0;
    for (int64_t first = 0; first < count; first += group_size) {
      for (; pending_bits < group_bits; pending_bits += std::numeric_limits<Word>::digits) {
        pending |= absl::uint128(words[at++ * stride]) << pending_bits;
      }
      uint64_t group = static_cast<uint64_t>(pending) & ((uint64_t{1} << group_bits) - 1);
      pending >>= group_bits;
      pending_bits -= group_bits;
      if (group >= group_values) return false;
      for (int64_t i = first; i < std::min(count, first + group_size); ++i, group /= radix) {
        codes[i * stride] = static_cast<uint8_t>(group % radix);
      }
    }
    return true;
  }

  uint64_t radix;
  int64_t group_size;
  // radix to the power of group_size, and the bits that hold any smaller number.
  uint64_t group_values;
  int group_bits;
};

absl::StatusOr<Packing> ReadPacking(NodeReader& node) {
  const bool by_bits = node.Has("bits");
  const int64_t bits = node.Int("bits", 1);
  int64_t radix = node.Int("radix", 2);
  const int64_t group_size = node.Int("group_size", 1);
  if (by_bits == node.Has("radix") || by_bits == node.Has("group_size")) {
    return Invalid("it needs either bits, or both radix and group_size");
  }
  if (bits < 1 || bits > 8) return Invalid("bits must be from 1 to 8, but is %d", bits);
  if (by_bits) radix = int64_t{1} << bits;
  if (radix < 2 || radix > 256) return Invalid("radix must be from 2 to 256, but is %d", radix);
  if (group_size < 1) return Invalid("group_size must be positive, but is %d", group_size);
  uint64_t values = 1;
  for (int64_t i = 0; i < group_size; ++i, values *= radix) {
    if (std::cmp_greater(values, std::numeric_limits<int64_t>::max() / radix)) {
      return Invalid("radix to the power of group_size must fit int64, but %d^%d does not", radix,
                     group_size);
    }
  }
  return Packing{static_cast<uint64_t>(radix), group_size, values,
                 static_cast<int>(std::bit_width(values - 1))};
}

// Converts each line along an axis of input 0 into a line of another length in output 0.
class LineConversion : public Operator {
 public:
  LineConversion(const Packing& packing, int64_t axis) : packing_(packing), axis_(axis) {}

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const final {
    return BatchAxisOtherThan(ctx, axis_);
  }

 protected:
  // `convert` gets the first element of the line on both sides, the number of codes and the stride.
  // Returns true if `convert` succeeded for every line.
  bool ForEachLinePair(
      RunContext& run, const Tensor& codes, const Tensor& words,
      absl::FunctionRef<bool(int64_t code, int64_t word, int64_t count, int64_t stride)> convert)
      const {
    const int axis = *ResolveAxis(axis_, codes.rank());
    const AxisSplit split = SplitAt(codes.shape(), axis);
    std::atomic<bool> valid = true;
    ForEachLine(split, run.parallel(), [&](int64_t line, int64_t first) {
      const int64_t word = line / split.inner * words.dim(axis) * split.inner + line % split.inner;
      if (!convert(first, word, split.size, split.inner)) valid = false;
    });
    return valid;
  }

  Packing packing_;
  int64_t axis_;
};

class Pack final : public LineConversion {
 public:
  Pack(const Packing& packing, int64_t axis, DType type)
      : LineConversion(packing, axis), type_(type) {}

  DType OutputType(const NodeInfo& /*node*/, int /*output*/) const override { return type_; }

  absl::Status Infer(InferContext& ctx) const override {
    Shape shape = ctx.input(0).shape;
    ASSIGN_OR_RETURN(const int axis, ResolveAxis(axis_, std::ssize(shape)));
    shape[axis] = packing_.Words(shape[axis], type_);
    ctx.set_output_shape(0, shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& /*ctx*/) const override {
    return WordTypes::Visit(type_, [this]<typename Word>() -> Kernel {
      return [this](RunContext& run) {
        const auto pack = [&](int64_t code, int64_t word, int64_t count, int64_t stride) {
          return packing_.PackLine(run.input<uint8_t>(0) + code, count, stride,
                                   run.output<Word>(0) + word);
        };
        if (ForEachLinePair(run, run.input_tensor(0), run.output_tensor(0), pack)) {
          return absl::OkStatus();
        }
        return Invalid("codes must be below %d, but one is %d", packing_.radix,
                       std::ranges::max(run.input_tensor(0).values<uint8_t>()));
      };
    });
  }

 private:
  DType type_;
};

class Unpack final : public LineConversion {
 public:
  using LineConversion::LineConversion;

  DType OutputType(const NodeInfo& /*node*/, int /*output*/) const override {
    return DType::kUint8;
  }

  absl::Status Infer(InferContext& ctx) const override {
    Shape shape = ctx.input(0).shape;
    ASSIGN_OR_RETURN(const int axis, ResolveAxis(axis_, std::ssize(shape)));
    RETURN_IF_ERROR(CheckOneElement(ctx, 1, "count"));
    ASSIGN_OR_RETURN(const std::optional<Shape> given, IntList("count", 1).Sizes(ctx));
    const int64_t count = given ? given->front() : kUnknown;
    RETURN_IF_ERROR(CheckElementCount(Shape{count}));
    const int64_t words = packing_.Words(count, ctx.input(0).dtype);
    if (SurelyDiffer(words, shape[axis])) {
      return Invalid("%d codes take %d words, but axis %d has %d", count, words, axis, shape[axis]);
    }
    shape[axis] = count;
    ctx.set_output_shape(0, shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    return WordTypes::Visit(ctx.input(0).dtype, [this]<typename Word>() -> Kernel {
      return [this](RunContext& run) {
        const auto unpack = [&](int64_t code, int64_t word, int64_t count, int64_t stride) {
          return packing_.UnpackLine(run.input<Word>(0) + word, count, stride,
                                     run.output<uint8_t>(0) + code);
        };
        if (ForEachLinePair(run, run.output_tensor(0), run.input_tensor(0), unpack)) {
          return absl::OkStatus();
        }
        return Invalid("each group of %d bits must be below %d, but one is not",
                       packing_.group_bits, packing_.group_values);
      };
    });
  }
};

OperatorOr MakePack(NodeReader& node) {
  const DType type = node.ElementType("output_type");
  if (!WordTypes::kSet.contains(type)) {
    node.Refuse(Invalid("output_type must be %s, but is %v", WordTypes::kSet.ToString(), type));
  }
  ASSIGN_OR_RETURN(const Packing packing, ReadPacking(node));
  return std::make_shared<Pack>(packing, node.Int("axis"), type);
}

OperatorOr MakeUnpack(NodeReader& node) {
  ASSIGN_OR_RETURN(const Packing packing, ReadPacking(node));
  return std::make_shared<Unpack>(packing, node.Int("axis"));
}

}  // namespace

void RegisterPackOps(OperatorRegistry& ops) {
  constexpr std::string_view kNote = "A code that is out of range fails the request.";
  ops.Add({.name = "Pack", .versions = {29}, .make = MakePack, .note = kNote});
  ops.Add({.name = "Unpack", .versions = {29}, .make = MakeUnpack, .note = kNote});
}

}  // namespace onnxd
