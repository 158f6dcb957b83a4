// Functions of one operand: mathematics, activations and Clip.
#include <cmath>
#include <numbers>
#include <variant>

#include "engine/graph/operator_registry.h"
#include "engine/kernels/common/tasks.h"
#include "engine/kernels/elementwise/elementwise.h"
#include "engine/ops/common/numbers.h"
#include "engine/ops/elementwise/broadcast_loop.h"
#include "engine/ops/elementwise/elementwise.h"

namespace onnxd {
namespace {

using simd::Activation;
using simd::UnaryFunction;
using enum simd::UnaryKind;

struct Formula {
  // The function in float64. It is used for every type that the fields below do not cover.
  std::function<double(double)> real;
  std::variant<std::monostate, Activation, UnaryFunction> float32;
  // For functions that are exact on all 64 bits.
  int64_t (*on_signed)(int64_t) = nullptr;
  uint64_t (*on_unsigned)(uint64_t) = nullptr;
};

// Calls body(in, count, out) on ranges of input 0 and output 0.
template <typename T, typename Body>
Kernel OnRanges(int64_t grain, Body body) {
  Kernel kernel = [grain, body](RunContext& run) {
    const T* in = run.input<T>(0);
    T* out = run.output<T>(0);
    simd::ForShares(
        run.parallel(), run.input_tensor(0).size(), grain,
        [&](int64_t begin, int64_t end, int) { body(in + begin, end - begin, out + begin); });
    return absl::OkStatus();
  };
  return std::move(kernel).MayOverwrite(0);
}

class Unary final : public Elementwise {
 public:
  explicit Unary(Formula formula) : formula_(std::move(formula)) {}

  Kernel Prepare(const PrepareContext& ctx) const override {
    if (ctx.input(0).dtype == DType::kFloat32) {
      if (const auto activation = AsActivation(ctx)) return ActivationKernel(*activation);
      if (const auto* function = std::get_if<UnaryFunction>(&formula_.float32)) {
        return OnRanges<float>(kElementGrain / 2,
                               [function](const float* in, int64_t count, float* out) {
                                 simd::Unary(*function, in, count, out);
                               });
      }
    }
    return NumberTypes::Visit(ctx.input(0).dtype, [this]<typename T>() {
      return OnRanges<T>(kElementGrain / 16, [this](const T* in, int64_t count, T* out) {
        for (int64_t i = 0; i < count; ++i) out[i] = Apply(in[i]);
      });
    });
  }

  std::optional<Activation> AsActivation(const NodeInfo& /*node*/) const override {
    const auto* activation = std::get_if<Activation>(&formula_.float32);
    return activation != nullptr ? std::optional(*activation) : std::nullopt;
  }

 private:
  template <typename T>
  T Apply(T x) const {
    if constexpr (std::is_unsigned_v<T>) {
      if (formula_.on_unsigned != nullptr) return formula_.on_unsigned(x);
    } else if constexpr (std::is_integral_v<T>) {
      if (formula_.on_signed != nullptr) return static_cast<T>(formula_.on_signed(x));
    }
    return FromDouble<T>(formula_.real(static_cast<double>(x)));
  }

  Formula formula_;
};

class Clip final : public Elementwise {
 public:
  // The bounds that apply where the node has no input for them.
  Clip(float low, float high) : low_(low), high_(high) {}

  absl::Status Infer(InferContext& ctx) const override {
    for (const int bound : {1, 2}) {
      if (ctx.has_input(bound) && SurelyDiffer(ctx.input(bound).size(), 1)) {
        return Invalid("%s must be one number, but its shape is %s", bound == 1 ? "min" : "max",
                       ShapeString(ctx.input(bound).shape));
      }
    }
    ctx.set_output_shape(0, ctx.input(0).shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    return NumberTypes::Visit(ctx.input(0).dtype, [this]<typename T>() -> Kernel {
      Kernel kernel = [this](RunContext& run) {
        const T low = run.has_input(1) ? *run.input<T>(1) : FromDouble<T>(low_);
        const T high = run.has_input(2) ? *run.input<T>(2) : FromDouble<T>(high_);
        if constexpr (std::is_same_v<T, float>) {
          return ActivationKernel(Activation::Clip(low, high)).run(run);
        }
        std::ranges::transform(run.input_tensor(0).values<T>(), run.output<T>(0),
                               [&](T x) { return std::min(std::max(x, low), high); });
        return absl::OkStatus();
      };
      return std::move(kernel).MayOverwrite(0);
    });
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    return ctx.SoleBatchAxis(0);
  }

  std::optional<Activation> AsActivation(const NodeInfo& node) const override {
    std::array bounds = {low_, high_};
    for (const int bound : {1, 2}) {
      if (!node.has_input(bound)) continue;
      if (node.constant(bound) == nullptr || node.input(bound).size() != 1) return std::nullopt;
      bounds[bound - 1] = *node.constant(bound)->data<float>();
    }
    return Activation::Clip(bounds[0], bounds[1]);
  }

 private:
  float low_;
  float high_;
};

// com.microsoft's GELUs add a bias first.
class BiasedActivation final : public Elementwise {
 public:
  explicit BiasedActivation(const Activation& activation) : activation_(activation) {}

  absl::Status Infer(InferContext& ctx) const override {
    if (ctx.input(1).dtype != DType::kFloat32)
      return Invalid("the bias must have the input's type");
    ctx.set_output_shape(0, ctx.input(0).shape);
    return CheckBroadcastsTo("the bias", ctx.input(1).shape, ctx.input(0).shape);
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const BroadcastLoop loop(ctx.output(0), {ctx.input(0), ctx.input(1)});
    return InPlace(
        [this, loop](RunContext& run) {
          loop.Run({run.input<float>(0), run.input<float>(1)}, run.output<float>(0), run.parallel(),
                   [this](const simd::ElementBlock& block) {
                     simd::Binary(simd::BinaryKind::kAdd, block);
                     simd::ActivateRows(activation_, block.out_row<float>(0), block.rows,
                                        block.columns, block.columns);
                   });
          return absl::OkStatus();
        },
        ctx);
  }

 private:
  Activation activation_;
};

double Sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double Softplus(double x) { return Larger(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }
double Gate(double x) { return Smaller(Larger(x, 0.0), 1.0); }

Formula Selu(float alpha, float gamma) {
  return {[=](double x) { return gamma * (x > 0 ? x : alpha * std::expm1(x)); },
          UnaryFunction{kSelu, alpha, gamma}};
}

Formula Swish(float alpha) {
  return {[=](double x) { return x * Sigmoid(alpha * x); }, Activation::Silu(alpha)};
}

Formula Gelu(bool by_tanh) {
  if (!by_tanh) {
    return {[](double x) { return x * std::erfc(-x / std::numbers::sqrt2) / 2; },
            Activation::Gelu()};
  }
  return {[](double x) {
            const double slope = std::sqrt(2 / std::numbers::pi);
            return x * Sigmoid(2 * slope * (x + 0.044715 * x * x * x));
          },
          Activation::GeluTanh()};
}

OperatorOr MakeUnary(Formula formula) { return std::make_shared<Unary>(std::move(formula)); }

OperatorOr MakeLeakyRelu(NodeReader& node) {
  const float alpha = node.Float("alpha");
  return MakeUnary({[=](double x) { return x < 0 ? alpha * x : x; }, Activation::LeakyRelu(alpha)});
}

OperatorOr MakeThresholdedRelu(NodeReader& node) {
  return MakeUnary({[alpha = node.Float("alpha")](double x) { return x > alpha ? x : 0; }});
}

OperatorOr MakeHardSigmoid(NodeReader& node) {
  const float alpha = node.Float("alpha");
  const float beta = node.Float("beta");
  return MakeUnary(
      {[=](double x) { return Gate(alpha * x + beta); }, Activation::HardSigmoid(alpha, beta)});
}

OperatorOr MakeElu(NodeReader& node) { return MakeUnary(Selu(node.Float("alpha"), 1)); }

OperatorOr MakeSelu(NodeReader& node) {
  return MakeUnary(Selu(node.Float("alpha"), node.Float("gamma")));
}

OperatorOr MakeCelu(NodeReader& node) {
  const float alpha = node.Float("alpha");
  if (alpha == 0) return Invalid("alpha is a divisor, and must not be 0");
  return MakeUnary(
      {[=](double x) { return Larger(x, 0.0) + Smaller(alpha * std::expm1(x / alpha), 0.0); }});
}

OperatorOr MakeShrink(NodeReader& node) {
  return MakeUnary({[bias = node.Float("bias"), lambda = node.Float("lambd")](double x) {
    return x < -lambda ? x + bias : x > lambda ? x - bias : 0;
  }});
}

OperatorOr MakeSwish(NodeReader& node) { return MakeUnary(Swish(node.Float("alpha"))); }
OperatorOr MakeQuickGelu(NodeReader& node) { return MakeUnary(Swish(node.Float("alpha", 1.702f))); }

OperatorOr MakeGelu(NodeReader& node) {
  return MakeUnary(Gelu(node.Choice<bool>("approximate", {{"none", false}, {"tanh", true}})));
}

template <bool kByTanh>
OperatorOr MakeMicrosoftGelu(NodeReader& node) {
  const Activation activation = kByTanh ? Activation::GeluTanh() : Activation::Gelu();
  if (!node.has_input(1)) return MakeActivationOperator(activation);
  return std::make_shared<BiasedActivation>(activation);
}

OperatorOr MakeClip(NodeReader& node) {
  return std::make_shared<Clip>(node.Float("min", kBottom<float>), node.Float("max", kTop<float>));
}

// An operator with no attributes.
void AddPlain(OperatorRegistry& ops, std::string_view name, std::vector<int> versions,
              Formula formula, DTypeSet types = FloatTypes::kSet) {
  const OperatorPtr op = std::make_shared<Unary>(std::move(formula));
  ops.Add({.name = name,
           .versions = std::move(versions),
           .types = types,
           .make = [op](NodeReader&) -> OperatorOr { return op; }});
}

void RegisterMathematics(OperatorRegistry& ops) {
  using Real = double (*)(double);
  const auto add = [&ops](std::string_view name, std::vector<int> versions, Real real,
                          std::optional<simd::UnaryKind> kind = std::nullopt) {
    Formula formula = {real};
    if (kind) formula.float32 = UnaryFunction{*kind};
    AddPlain(ops, name, std::move(versions), std::move(formula));
  };
  add("Floor", {1, 6, 13}, ::floor, kFloor);
  add("Ceil", {1, 6, 13}, ::ceil, kCeil);
  add("Round", {11, 22}, ::nearbyint, kRound);
  add("Sqrt", {1, 6, 13}, ::sqrt, kSqrt);
  add("Reciprocal", {1, 6, 13}, [](double x) { return 1 / x; }, kReciprocal);
  add("Exp", {1, 6, 13}, ::exp, kExp);
  add("Log", {1, 6, 13}, ::log, kLog);
  add("Expm1", {29}, ::expm1);
  add("Log1p", {29}, ::log1p);
  add("Sin", {7, 22}, ::sin, kSin);
  add("Cos", {7, 22}, ::cos, kCos);
  add("Tan", {7, 22}, ::tan);
  add("Asin", {7, 22}, ::asin);
  add("Acos", {7, 22}, ::acos);
  add("Atan", {7, 22}, ::atan);
  add("Sinh", {9, 22}, ::sinh);
  add("Cosh", {9, 22}, ::cosh);
  add("Asinh", {9, 22}, ::asinh);
  add("Acosh", {9, 22}, ::acosh);
  add("Atanh", {9, 22}, ::atanh);
  add("Softsign", {1, 22}, [](double x) { return x / (1 + std::abs(x)); }, kSoftsign);
  add("Softplus", {1, 22}, Softplus, kSoftplus);
  add("Mish", {18, 22}, [](double x) { return x * std::tanh(Softplus(x)); }, kMish);

  constexpr DTypeSet kNumbers = NumberTypes::kSet;
  AddPlain(ops, "Erf", {9, 13}, {Real{::erf}, UnaryFunction{kErf}}, kNumbers);
  AddPlain(
      ops, "Abs", {1, 6, 13},
      {Magnitude<double>, UnaryFunction{kAbs}, Magnitude<int64_t>, [](uint64_t x) { return x; }},
      kNumbers);
  AddPlain(
      ops, "Neg", {1, 6, 13},
      {std::negate(), UnaryFunction{kNeg}, [](int64_t x) { return WrappingSub<int64_t>(0, x); }},
      kNumbers);
  AddPlain(ops, "Sign", {9, 13}, {[](double x) { return x > 0 ? 1 : x < 0 ? -1 : x; }}, kNumbers);
  AddPlain(
      ops, "BitwiseNot", {18},
      {.on_signed = [](int64_t x) { return ~x; }, .on_unsigned = [](uint64_t x) { return ~x; }},
      IntegerTypes::kSet);
}

void RegisterActivations(OperatorRegistry& ops) {
  AddPlain(ops, "Relu", {1, 6, 13, 14},
           {[](double x) { return Larger(x, 0.0); }, Activation::Relu(),
            [](int64_t x) { return Larger<int64_t>(x, 0); }},
           NumberTypes::kSet);
  AddPlain(ops, "Sigmoid", {1, 6, 13}, {Sigmoid, Activation::Sigmoid()});
  AddPlain(ops, "Tanh", {1, 6, 13}, {[](double x) { return std::tanh(x); }, Activation::Tanh()});
  AddPlain(ops, "HardSwish", {14, 22},
           {[](double x) { return x * Gate(x / 6 + 0.5); }, Activation::HardSwish()});

  constexpr DTypeSet kFloats = FloatTypes::kSet;
  ops.Add({.name = "LeakyRelu", .versions = {1, 6, 16}, .types = kFloats, .make = MakeLeakyRelu});
  ops.Add({.name = "ThresholdedRelu",
           .versions = {10, 22},
           .types = kFloats,
           .make = MakeThresholdedRelu});
  ops.Add(
      {.name = "HardSigmoid", .versions = {1, 6, 22}, .types = kFloats, .make = MakeHardSigmoid});
  ops.Add({.name = "Elu", .versions = {1, 6, 22}, .types = kFloats, .make = MakeElu});
  ops.Add({.name = "Selu", .versions = {1, 6, 22}, .types = kFloats, .make = MakeSelu});
  ops.Add({.name = "Celu", .versions = {12, 28}, .types = kFloats, .make = MakeCelu});
  ops.Add({.name = "Swish", .versions = {24}, .types = kFloats, .make = MakeSwish});
  ops.Add({.name = "Gelu", .versions = {20}, .types = kFloats, .make = MakeGelu});
  ops.Add({.name = "Shrink", .versions = {9}, .types = NumberTypes::kSet, .make = MakeShrink});
  ops.Add({.name = "Clip",
           .versions = {1, 6, 11, 12, 13},
           .types = NumberTypes::kSet,
           .make = MakeClip});

  const auto add_microsoft = [&ops](std::string_view name, int min_inputs, int max_inputs,
                                    OperatorOr (*make)(NodeReader&)) {
    ops.Add({.name = name,
             .domain = kMicrosoftDomain,
             .versions = {1},
             .types = {DType::kFloat32},
             .min_inputs = min_inputs,
             .max_inputs = max_inputs,
             .make = make});
  };
  add_microsoft("Gelu", 1, 1, MakeMicrosoftGelu<false>);
  add_microsoft("BiasGelu", 2, 2, MakeMicrosoftGelu<false>);
  add_microsoft("FastGelu", 1, 2, MakeMicrosoftGelu<true>);
  add_microsoft("QuickGelu", 1, 1, MakeQuickGelu);
}

}  // namespace

void RegisterUnaryOps(OperatorRegistry& ops) {
  RegisterMathematics(ops);
  RegisterActivations(ops);
}

}  // namespace onnxd
