// Comparisons, boolean operators and Where.
#include <cmath>
#include <string>

#include "engine/graph/operator_registry.h"
#include "engine/ops/common/numbers.h"
#include "engine/ops/common/operands.h"
#include "engine/ops/elementwise/broadcast_loop.h"
#include "engine/ops/elementwise/elementwise.h"

namespace onnxd {
namespace {

using simd::Comparison;
using simd::ElementBlock;
using Element = ValueInfo::Element;
using BlockFunction = void (*)(const ElementBlock&);

bool SameElement(Element a, Element b) {
  return a.known == b.known && a.value == b.value && (a.known || a.value != kUnknown);
}

// A symbol is a dimension, and so is greater than every negative number.
bool SurelyBelow(Element a, Element b) {
  return a.known && (b.known ? a.value < b.value : a.value < 0 && b.value != kUnknown);
}

// An operator on two inputs with a bool output.
class Predicate : public Elementwise {
 public:
  DType OutputType(const NodeInfo& /*node*/, int /*output*/) const override { return DType::kBool; }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const BroadcastLoop loop(ctx.output(0), {ctx.input(0), ctx.input(1)});
    return [loop, apply = ForType(ctx.input(0).dtype)](RunContext& run) {
      loop.Run({run.input<std::byte>(0), run.input<std::byte>(1)}, run.output<bool>(0),
               run.parallel(), apply);
      return absl::OkStatus();
    };
  }

 private:
  virtual BlockFunction ForType(DType dtype) const = 0;
};

template <Comparison kComparison, typename Holds, typename Types = NumberTypes>
class Compare final : public Predicate {
  BlockFunction ForType(DType dtype) const override {
    return Types::Visit(dtype, []<typename T>() -> BlockFunction {
      return [](const ElementBlock& block) {
        if constexpr (std::is_same_v<T, float>) {
          simd::Compare(kComparison, block);
        } else {
          ForEachPair<T, T>(block, Holds());
        }
      };
    });
  }

  SizeRule size_rule() const override {
    return [](std::span<const Element> pair) -> Element {
      if (SameElement(pair[0], pair[1])) return {Holds()(0, 0), true};
      if (SurelyBelow(pair[0], pair[1])) return {Holds()(0, 1), true};
      if (SurelyBelow(pair[1], pair[0])) return {Holds()(1, 0), true};
      return kUnknownElement;
    };
  }
};

template <typename Function>
class Connective final : public Predicate {
  BlockFunction ForType(DType /*dtype*/) const override {
    return [](const ElementBlock& block) { ForEachPair<bool, bool>(block, Function()); };
  }
};

class Not final : public Elementwise {
 public:
  Kernel Prepare(const PrepareContext& /*ctx*/) const override {
    return [](RunContext& run) {
      std::ranges::transform(run.input_tensor(0).values<bool>(), run.output<bool>(0),
                             std::logical_not());
      return absl::OkStatus();
    };
  }
};

// IsNaN and IsInf.
class Classify final : public Elementwise {
 public:
  struct Classes {
    bool nan = false;
    bool plus_infinity = false;
    bool minus_infinity = false;
  };

  explicit Classify(Classes classes) : classes_(classes) {}

  DType OutputType(const NodeInfo& /*node*/, int /*output*/) const override { return DType::kBool; }

  static constexpr DTypeSet kEightBitTypes = {DType::kFloat8E4M3FN, DType::kFloat8E4M3FNUZ,
                                              DType::kFloat8E5M2, DType::kFloat8E5M2FNUZ};

  Kernel Prepare(const PrepareContext& /*ctx*/) const override {
    return [this](RunContext& run) {
      const Tensor& x = run.input_tensor(0);
      bool* out = run.output<bool>(0);
      if (kEightBitTypes.contains(x.dtype())) {
        std::ranges::transform(x.values<uint8_t>(), out,
                               [&](uint8_t bits) { return Has(SpecialValue(x.dtype(), bits)); });
        return absl::OkStatus();
      }
      FloatTypes::Visit(x.dtype(), [&]<typename T>() {
        std::ranges::transform(x.values<T>(), out, [this](T value) { return Has(value); });
      });
      return absl::OkStatus();
    };
  }

 private:
  // The NaN or infinity that an 8-bit float encodes; 0 if it is finite.
  static double SpecialValue(DType dtype, uint8_t bits) {
    const int magnitude = bits & 0x7f;
    if (dtype == DType::kFloat8E4M3FN) return magnitude == 0x7f ? NAN : 0;
    if (dtype != DType::kFloat8E5M2) return bits == 0x80 ? NAN : 0;
    if (magnitude == 0x7c) return bits == magnitude ? kTop<double> : kBottom<double>;
    return magnitude > 0x7c ? NAN : 0;
  }

  bool Has(double x) const {
    return (classes_.nan && std::isnan(x)) || (classes_.plus_infinity && x == kTop<double>) ||
           (classes_.minus_infinity && x == kBottom<double>);
  }

  Classes classes_;
};

template <typename T>
void SelectBlock(const ElementBlock& block) {
  for (int64_t row = 0; row < block.rows; ++row) {
    const bool* condition = block.row_of<bool>(0, row);
    T* out = block.out_row<T>(row);
    for (int64_t i = 0; i < block.columns; ++i) {
      const int chosen = condition[i * block.in[0].step] ? 1 : 2;
      out[i] = block.row_of<T>(chosen, row)[i * block.in[chosen].step];
    }
  }
}

class Where final : public Elementwise {
 public:
  DType OutputType(const NodeInfo& node, int /*output*/) const override {
    return node.input(1).dtype;
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const BroadcastLoop loop(ctx.output(0), {ctx.input(0), ctx.input(1), ctx.input(2)});
    return InPlace(
        [loop, select = ForType(ctx.output(0).dtype)](RunContext& run) {
          for (const int i : {1, 2}) {
            const int64_t count = run.output_tensor(0).size();
            if (run.input_tensor(i).size() < count)
              RETURN_IF_ERROR(CheckCopiesFit(run.input_tensor(i), count));
          }
          loop.Run({run.input<bool>(0), run.input<std::byte>(1), run.input<std::byte>(2)},
                   run.output<std::byte>(0), run.parallel(), select);
          return absl::OkStatus();
        },
        ctx);
  }

 private:
  template <int kWidth>
  using Bytes = std::array<std::byte, kWidth>;

  static BlockFunction ForType(DType dtype) {
    if (dtype == DType::kString) return SelectBlock<std::string>;
    switch (ElementSize(dtype)) {
      case 1:
        return SelectBlock<Bytes<1>>;
      case 2:
        return SelectBlock<Bytes<2>>;
      case 4:
        return simd::Select;
      case 8:
        return SelectBlock<Bytes<8>>;
      default:
        return SelectBlock<Bytes<16>>;
    }
  }

  SizeRule size_rule() const override {
    return [](std::span<const Element> operands) {
      if (operands[0].known) return operands[operands[0].value != 0 ? 1 : 2];
      return SameElement(operands[1], operands[2]) ? operands[1] : kUnknownElement;
    };
  }
};

template <typename Op>
OperatorOr Make(NodeReader& node) {
  return WithLegacyBroadcast(node, std::make_shared<Op>());
}

OperatorOr MakeIsNaN(NodeReader& /*node*/) {
  return std::make_shared<Classify>(Classify::Classes{.nan = true});
}

OperatorOr MakeIsInf(NodeReader& node) {
  return std::make_shared<Classify>(
      Classify::Classes{.plus_infinity = node.Bool("detect_positive"),
                        .minus_infinity = node.Bool("detect_negative")});
}

}  // namespace

void RegisterLogicOps(OperatorRegistry& ops) {
  using enum Comparison;
  using EqualTypes = TypeList<float, double, int32_t, int64_t, uint64_t, bool, std::string>;
  constexpr DTypeSet kNumbers = NumberTypes::kSet;
  constexpr DTypeSet kFloats = FloatTypes::kSet | Classify::kEightBitTypes;
  ops.Add({.name = "Equal",
           .versions = {1, 7, 11, 13, 19},
           .types = EqualTypes::kSet,
           .make = Make<Compare<kEqual, std::equal_to<>, EqualTypes>>});
  ops.Add({.name = "Less",
           .versions = {1, 7, 9, 13},
           .types = kNumbers,
           .make = Make<Compare<kLess, std::less<>>>});
  ops.Add({.name = "Greater",
           .versions = {1, 7, 9, 13},
           .types = kNumbers,
           .make = Make<Compare<kGreater, std::greater<>>>});
  ops.Add({.name = "LessOrEqual",
           .versions = {12, 16},
           .types = kNumbers,
           .make = Make<Compare<kLessOrEqual, std::less_equal<>>>});
  ops.Add({.name = "GreaterOrEqual",
           .versions = {12, 16},
           .types = kNumbers,
           .make = Make<Compare<kGreaterOrEqual, std::greater_equal<>>>});
  ops.Add({.name = "And", .versions = {1, 7}, .make = Make<Connective<std::bit_and<bool>>>});
  ops.Add({.name = "Or", .versions = {1, 7}, .make = Make<Connective<std::bit_or<bool>>>});
  ops.Add({.name = "Xor", .versions = {1, 7}, .make = Make<Connective<std::not_equal_to<>>>});
  ops.Add({.name = "Not", .versions = {1}, .make = Make<Not>});
  ops.Add({.name = "IsNaN", .versions = {9, 13, 20}, .types = kFloats, .make = MakeIsNaN});
  ops.Add({.name = "IsInf", .versions = {10, 20}, .types = kFloats, .make = MakeIsInf});
  ops.Add({.name = "Where", .versions = {9, 16}, .typed_input = 1, .make = Make<Where>});
}

}  // namespace onnxd
