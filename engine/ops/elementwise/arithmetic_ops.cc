// Arithmetic on two or more operands, with broadcasting. Integers wrap around.
#include <algorithm>
#include <cmath>

#include "engine/graph/operator_registry.h"
#include "engine/ops/common/numbers.h"
#include "engine/ops/elementwise/broadcast_loop.h"
#include "engine/ops/elementwise/elementwise.h"

namespace onnxd {
namespace {

using simd::BinaryKind;
using simd::ElementBlock;
using Element = ValueInfo::Element;
using BlockFunction = void (*)(const ElementBlock&);

// Each formula is a class with a static Apply. A formula with a float32 SIMD kernel names it in
// kSimd. A formula used in shape arithmetic defines OnSymbols, which gives the result when an
// operand is symbolic.

constexpr bool Is(Element element, int64_t number) {
  return element.known && element.value == number;
}

struct Add {
  static constexpr BinaryKind kSimd = BinaryKind::kAdd;
  static auto Apply(auto a, auto b) { return WrappingAdd(a, b); }
  static Element OnSymbols(Element a, Element b) {
    return Is(a, 0) ? b : Is(b, 0) ? a : kUnknownElement;
  }
};

struct Sub {
  static constexpr BinaryKind kSimd = BinaryKind::kSub;
  static auto Apply(auto a, auto b) { return WrappingSub(a, b); }
  static Element OnSymbols(Element a, Element b) {
    if (!a.known && !b.known && SurelyEqual(a.value, b.value)) return {0, true};
    return Is(b, 0) ? a : kUnknownElement;
  }
};

struct Mul {
  static constexpr BinaryKind kSimd = BinaryKind::kMul;
  static auto Apply(auto a, auto b) { return WrappingMul(a, b); }
  static Element OnSymbols(Element a, Element b) {
    return Is(a, 1) || Is(b, 0) ? b : Is(b, 1) || Is(a, 0) ? a : kUnknownElement;
  }
};

// Formulas with this base never see an integer divisor of 0.
struct Division {};

struct Div : Division {
  static constexpr BinaryKind kSimd = BinaryKind::kDiv;
  template <typename T>
  static T Apply(T a, T b) {
    // The lowest integer divided by -1 would trap.
    return std::is_signed_v<T> && b == static_cast<T>(-1) ? WrappingMul(a, b) : a / b;
  }
  static Element OnSymbols(Element a, Element b) { return Is(b, 1) ? a : kUnknownElement; }
};

// The result has the sign of the dividend.
struct Remainder : Division {
  template <typename T>
  static T Apply(T a, T b) {
    if constexpr (std::is_floating_point_v<T>) {
      return std::fmod(a, b);
    } else {
      return std::is_signed_v<T> && b == static_cast<T>(-1) ? 0 : a % b;
    }
  }
};

// The result has the sign of the divisor.
struct Modulo : Division {
  template <typename T>
  static T Apply(T a, T b) {
    const T rest = Remainder::Apply(a, b);
    if constexpr (std::is_floating_point_v<T>) {
      if (rest == 0) return std::copysign(rest, b);
    }
    return rest != 0 && (rest > 0) != (b > 0) ? rest + b : rest;
  }
};

struct Min {
  static constexpr BinaryKind kSimd = BinaryKind::kMin;
  static auto Apply(auto a, auto b) { return Smaller(a, b); }
};

struct Max {
  static constexpr BinaryKind kSimd = BinaryKind::kMax;
  static auto Apply(auto a, auto b) { return Larger(a, b); }
};

struct LeakyBy {
  static constexpr BinaryKind kSimd = BinaryKind::kPRelu;
  static auto Apply(auto x, auto slope) { return x > 0 ? x : WrappingMul(x, slope); }
};

struct BitAnd {
  static auto Apply(auto a, auto b) { return a & b; }
};

struct BitOr {
  static auto Apply(auto a, auto b) { return a | b; }
};

struct BitXor {
  static auto Apply(auto a, auto b) { return a ^ b; }
};

// A right shift extends the sign. A negative amount is treated as exceeding the type's width.
// Narrow operands arrive upcast, and the cast back drops the bits that a left shift moved out.
template <bool kLeft>
struct Shift {
  template <typename T>
  static T Apply(T a, T b) {
    const auto places = static_cast<uint64_t>(b);
    if constexpr (std::is_signed_v<T> && !kLeft) {
      return static_cast<T>(int64_t{a} >> std::min<uint64_t>(places, 63));
    }
    const auto bits = static_cast<uint64_t>(a);
    return places >= 64 ? 0 : static_cast<T>(kLeft ? bits << places : bits >> places);
  }
};

// What an operator needs of a formula, with its types erased.
struct BinaryFormula {
  BlockFunction (*for_type)(DType);
  Element (*size_rule)(std::span<const Element>);
  bool divides;
};

template <typename F, typename T>
void ApplyToBlock(const ElementBlock& block) {
  if constexpr (std::is_same_v<T, float> && requires { F::kSimd; }) {
    simd::Binary(F::kSimd, block);
  } else {
    ForEachPair<T, T>(block, [](T a, T b) -> T { return F::Apply(a, b); });
  }
}

template <typename F>
Element ApplyToSizes(std::span<const Element> operands) {
  constexpr bool kDivides = std::is_base_of_v<Division, F>;
  Element result = operands[0];
  for (const Element next : operands.subspan(1)) {
    if (result.known && next.known && !(kDivides && next.value == 0)) {
      result.value = F::Apply(result.value, next.value);
    } else if constexpr (requires { F::OnSymbols(result, next); }) {
      result = F::OnSymbols(result, next);
    } else {
      return kUnknownElement;
    }
  }
  return result;
}

template <typename F, typename Types = NumberTypes>
constexpr BinaryFormula kFormula = {
    [](DType dtype) {
      return Types::Visit(dtype, []<typename T>() -> BlockFunction { return ApplyToBlock<F, T>; });
    },
    ApplyToSizes<F>, std::is_base_of_v<Division, F>};

absl::Status CheckDivisor(const Tensor& divisor) {
  if (!IsInteger(divisor.dtype())) return absl::OkStatus();
  const int64_t zero = IntegerTypes::Visit(divisor.dtype(), [&]<typename T>() -> int64_t {
    return std::ranges::find(divisor.values<T>(), 0) - divisor.values<T>().begin();
  });
  if (zero == divisor.size()) return absl::OkStatus();
  return Invalid("integer division by zero: element %d of the divisor is 0", zero);
}

// Folds its inputs from left to right.
class Arithmetic : public Elementwise {
 public:
  explicit Arithmetic(const BinaryFormula& formula) : formula_(formula) {}

  absl::Status Infer(InferContext& ctx) const override {
    for (int i = 0; i < ctx.num_inputs(); ++i) {
      if (!ctx.has_input(i)) return Invalid("input %d is left out", i);
    }
    return Elementwise::Infer(ctx);
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    if (ctx.num_inputs() == 1) return Kernel::View();
    const ValueInfo& output = ctx.output(0);
    std::vector<BroadcastLoop> loops;
    for (int i = 1; i < ctx.num_inputs(); ++i) {
      loops.push_back(BroadcastLoop(output, {i == 1 ? ctx.input(0) : output, ctx.input(i)}));
    }
    Kernel kernel = [loops = std::move(loops), apply = formula_.for_type(output.dtype),
                     divides = formula_.divides](RunContext& run) {
      if (divides) RETURN_IF_ERROR(CheckDivisor(run.input_tensor(1)));
      std::byte* out = run.output<std::byte>(0);
      for (int i = 1; i < run.num_inputs(); ++i) {
        // The same large tensor may be an input any number of times, so check for interruption.
        if (i > 1) RETURN_IF_ERROR(run.CheckInterrupt());
        loops[i - 1].Run({i == 1 ? run.input<std::byte>(0) : out, run.input<std::byte>(i)}, out,
                         run.parallel(), apply);
      }
      return absl::OkStatus();
    };
    return ctx.num_inputs() == 2 ? InPlace(std::move(kernel), ctx) : kernel;
  }

 private:
  SizeRule size_rule() const override { return formula_.size_rule; }

  BinaryFormula formula_;
};

class Mean final : public Arithmetic {
 public:
  Mean() : Arithmetic(kFormula<Add>) {}

  Kernel Prepare(const PrepareContext& ctx) const override {
    Kernel kernel = Arithmetic::Prepare(ctx);
    if (ctx.num_inputs() == 1) return kernel;
    kernel.run = [sum = std::move(kernel.run)](RunContext& run) {
      RETURN_IF_ERROR(sum(run));
      FloatTypes::Visit(run.output_tensor(0).dtype(), [&]<typename T>() {
        const auto count = static_cast<T>(run.num_inputs());
        for (T& element : run.output_tensor(0).mutable_values<T>()) element /= count;
      });
      return absl::OkStatus();
    };
    return kernel;
  }
};

class PRelu final : public Arithmetic {
 public:
  PRelu() : Arithmetic(kFormula<LeakyBy>) {}

  absl::Status Infer(InferContext& ctx) const override {
    ctx.set_output_shape(0, ctx.input(0).shape);
    return CheckBroadcastsTo("the slope", ctx.input(1).shape, ctx.input(0).shape);
  }

  std::optional<simd::Activation> AsActivation(const NodeInfo& node) const override {
    const Tensor* slope = node.constant(1);
    if (slope == nullptr || slope->size() != 1) return std::nullopt;
    return simd::Activation::LeakyRelu(*slope->data<float>());
  }
};

template <typename T, typename Exponent>
T Power(T base, Exponent exponent) {
  if constexpr (std::is_integral_v<T> && std::is_integral_v<Exponent>) {
    if (exponent >= 0) {
      T result = 1;
      for (; exponent > 0; exponent /= 2, base = WrappingMul(base, base)) {
        if (exponent % 2 == 1) result = WrappingMul(result, base);
      }
      return result;
    }
  }
  if constexpr (std::is_same_v<T, Exponent> && std::is_floating_point_v<T>) {
    return std::pow(base, exponent);
  }
  return FromDouble<T>(std::pow(static_cast<double>(base), static_cast<double>(exponent)));
}

// The exponent has a type of its own, so it is first converted to one of three types.
class Pow final : public Elementwise {
 public:
  using Types = TypeList<float, double, int32_t, int64_t>;

  Kernel Prepare(const PrepareContext& ctx) const override {
    return Types::Visit(ctx.input(0).dtype, [&]<typename T>() {
      if constexpr (std::is_floating_point_v<T>) {
        return PrepareFor<T, T>(ctx);
      } else {
        return IsInteger(ctx.input(1).dtype) ? PrepareFor<T, int64_t>(ctx)
                                             : PrepareFor<T, double>(ctx);
      }
    });
  }

 private:
  // Nearly every exponent in a real model is one of these.
  static std::optional<simd::UnaryKind> Shortcut(const Tensor& exponent) {
    using enum simd::UnaryKind;
    if (exponent.size() != 1) return std::nullopt;
    const double power = exponent.DoubleAt(0);
    if (power == 2 || power == 3) return power == 2 ? kSquare : kCube;
    if (power == 0.5 || power == -1) return power == 0.5 ? kSqrt : kReciprocal;
    return std::nullopt;
  }

  template <typename T, typename Exponent>
  static Kernel PrepareFor(const PrepareContext& ctx) {
    const BroadcastLoop loop(ctx.output(0),
                             {ctx.input(0), {DTypeOf<Exponent>(), ctx.input(1).shape}});
    Kernel kernel = [loop](RunContext& run) {
      const Tensor& given = run.input_tensor(1);
      const auto shortcut = std::is_same_v<T, float> ? Shortcut(given) : std::nullopt;
      auto* exponents = run.scratch<Exponent>();
      for (int64_t i = 0; i < given.size(); ++i) {
        exponents[i] = std::is_integral_v<Exponent> ? static_cast<Exponent>(given.IntAt(i))
                                                    : static_cast<Exponent>(given.DoubleAt(i));
      }
      loop.Run({run.input<T>(0), exponents}, run.output<T>(0), run.parallel(),
               [&](const ElementBlock& block) {
                 if (!shortcut) return ForEachPair<T, Exponent>(block, Power<T, Exponent>);
                 simd::Unary({*shortcut}, block.row_of<float>(0, 0), block.columns,
                             block.out_row<float>(0));
               });
      return absl::OkStatus();
    };
    return InPlace(std::move(kernel), ctx).WithScratch(ctx.input(1).size() * sizeof(Exponent));
  }
};

template <typename F, typename Types = NumberTypes>
OperatorOr MakeArithmetic(NodeReader& node) {
  return WithLegacyBroadcast(node, std::make_shared<Arithmetic>(kFormula<F, Types>));
}

OperatorOr MakeMod(NodeReader& node) {
  return node.Bool("fmod", false) ? MakeArithmetic<Remainder>(node) : MakeArithmetic<Modulo>(node);
}

OperatorOr MakeBitShift(NodeReader& node) {
  return node.Choice<bool>("direction", {{"LEFT", true}, {"RIGHT", false}})
             ? MakeArithmetic<Shift<true>, IntegerTypes>(node)
             : MakeArithmetic<Shift<false>, IntegerTypes>(node);
}

OperatorOr MakePRelu(NodeReader& node) {
  OperatorPtr op = std::make_shared<PRelu>();
  // Until opset 7, a vector of slopes had one slope per channel.
  const bool by_channel = node.version() < 7 && node.has_input(1) && node.input(1).rank() == 1;
  return by_channel ? AlignedAtAxis(1, std::move(op)) : op;
}

}  // namespace

void RegisterArithmeticOps(OperatorRegistry& ops) {
  constexpr DTypeSet kNumbers = NumberTypes::kSet;
  constexpr DTypeSet kIntegers = IntegerTypes::kSet;
  constexpr std::string_view kZeroDivisor = "An integer divisor of 0 fails the request.";
  const auto add = [&ops](std::string_view name, std::vector<int> versions, DTypeSet types,
                          OperatorOr (*make)(NodeReader&), std::string_view note = "") {
    ops.Add({.name = name,
             .versions = std::move(versions),
             .types = types,
             .make = make,
             .note = note});
  };
  add("Add", {1, 6, 7, 13, 14}, kNumbers, MakeArithmetic<Add>);
  add("Sub", {1, 6, 7, 13, 14}, kNumbers, MakeArithmetic<Sub>);
  add("Mul", {1, 6, 7, 13, 14}, kNumbers, MakeArithmetic<Mul>);
  add("Div", {1, 6, 7, 13, 14}, kNumbers, MakeArithmetic<Div>, kZeroDivisor);
  add("Mod", {10, 13, 28}, kNumbers, MakeMod, kZeroDivisor);
  add("Min", {1, 6, 8, 12, 13}, kNumbers, MakeArithmetic<Min>);
  add("Max", {1, 6, 8, 12, 13}, kNumbers, MakeArithmetic<Max>);
  add("Sum", {1, 6, 8, 13}, kNumbers, MakeArithmetic<Add>);
  add("Mean", {1, 6, 8, 13}, FloatTypes::kSet,
      [](NodeReader&) -> OperatorOr { return std::make_shared<Mean>(); });
  add("Pow", {1, 7, 12, 13, 15}, Pow::Types::kSet, [](NodeReader& node) -> OperatorOr {
    return WithLegacyBroadcast(node, std::make_shared<Pow>());
  });
  add("PRelu", {1, 6, 7, 9, 16}, kNumbers, MakePRelu);
  add("BitwiseAnd", {18}, kIntegers, MakeArithmetic<BitAnd, IntegerTypes>);
  add("BitwiseOr", {18}, kIntegers, MakeArithmetic<BitOr, IntegerTypes>);
  add("BitwiseXor", {18}, kIntegers, MakeArithmetic<BitXor, IntegerTypes>);
  add("BitShift", {11, 28}, kIntegers, MakeBitShift);
}

}  // namespace onnxd
