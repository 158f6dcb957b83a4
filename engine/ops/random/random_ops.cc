// Random operators. With a seed, every run of a node gives the same result.
#include <algorithm>
#include <bit>
#include <cmath>
#include <random>

#include "absl/strings/str_join.h"
#include "engine/ops/common/operands.h"
#include "engine/ops/movement/filling.h"

namespace onnxd {
namespace {

// The C++ standard fixes the random engine's output but not the distributions', so the
// distributions are implemented here.
class Generator {
 public:
  explicit Generator(uint64_t seed) : engine_(seed) {}

  // In [0, 1), with `bits` random bits.
  double Uniform(int bits = 53) {
    return static_cast<double>(static_cast<int64_t>(engine_() >> (64 - bits))) /
           static_cast<double>(int64_t{1} << bits);
  }

  // Marsaglia's polar method, which generates two samples at a time.
  double Normal() {
    if (spare_) return *std::exchange(spare_, std::nullopt);
    while (true) {
      const double x = 2 * Uniform() - 1;
      const double y = 2 * Uniform() - 1;
      const double square = x * x + y * y;
      if (square >= 1 || square == 0) continue;
      const double scale = std::sqrt(-2 * std::log(square) / square);
      spare_ = y * scale;
      return x * scale;
    }
  }

 private:
  std::mt19937_64 engine_;
  std::optional<double> spare_;
};

class Random : public Operator {
 public:
  explicit Random(NodeReader& node) : type_(ReadNumberType(node, "dtype")) {
    if (node.Has("seed")) seed_ = std::bit_cast<uint32_t>(node.Float("seed"));
    if (!node.Has("shape")) return;
    const std::vector<int64_t> sizes = node.Ints("shape");
    shape_.assign(sizes.begin(), sizes.end());
    if (!IsKnown(shape_)) {
      node.Refuse(Invalid("attribute \"shape\" must not hold negative sizes, but is [%s]",
                          absl::StrJoin(sizes, ",")));
    }
  }

  Folding folding() const final { return Folding::kNever; }

  DType OutputType(const NodeInfo& node, int /*output*/) const final {
    return type_.value_or(node.has_input(0) ? node.input(0).dtype : DType::kFloat32);
  }

  absl::Status Infer(InferContext& ctx) const override {
    if (const DType type = OutputType(ctx, 0); !kRealTypes.contains(type)) {
      return Invalid("the output must be of a real number type, but is %v: set attribute \"dtype\"",
                     type);
    }
    ctx.set_output_shape(0, ctx.has_input(0) ? ctx.input(0).shape : shape_);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& /*ctx*/) const final {
    return [this](RunContext& run) {
      thread_local std::mt19937_64 seeds(std::random_device{}());
      Generator generator(seed_ ? *seed_ : seeds());
      return Draw(generator, run);
    };
  }

 private:
  virtual absl::Status Draw(Generator& generator, RunContext& run) const = 0;

  std::optional<DType> type_;
  std::optional<uint64_t> seed_;
  Shape shape_;
};

class RandomUniform final : public Random {
 public:
  explicit RandomUniform(NodeReader& node)
      : Random(node), low_(node.Float("low", 0)), high_(node.Float("high", 1)) {}

 private:
  absl::Status Draw(Generator& generator, RunContext& run) const override {
    // No more bits than the type holds, or rounding would turn some of [0, 1) into 1.
    const DType type = run.output_tensor(0).dtype();
    const int bits = type == DType::kFloat32    ? 24
                     : type == DType::kFloat16  ? 11
                     : type == DType::kBFloat16 ? 8
                                                : 53;
    Generate<double>(run.output_tensor(0), run.parallel(),
                     [&](int64_t) { return low_ + (high_ - low_) * generator.Uniform(bits); });
    return absl::OkStatus();
  }

  double low_;
  double high_;
};

class RandomNormal final : public Random {
 public:
  explicit RandomNormal(NodeReader& node)
      : Random(node), mean_(node.Float("mean", 0)), scale_(node.Float("scale", 1)) {}

 private:
  absl::Status Draw(Generator& generator, RunContext& run) const override {
    Generate<double>(run.output_tensor(0), run.parallel(),
                     [&](int64_t) { return mean_ + scale_ * generator.Normal(); });
    return absl::OkStatus();
  }

  double mean_;
  double scale_;
};

class Bernoulli final : public Random {
 public:
  using Random::Random;

 private:
  absl::Status Draw(Generator& generator, RunContext& run) const override {
    const Tensor& chances = run.input_tensor(0);
    Generate<int64_t>(run.output_tensor(0), run.parallel(),
                      [&](int64_t i) { return generator.Uniform() < chances.DoubleAt(i) ? 1 : 0; });
    return absl::OkStatus();
  }
};

class Multinomial final : public Random {
 public:
  explicit Multinomial(NodeReader& node) : Random(node), samples_(node.Int("sample_size", 1)) {
    if (samples_ < 0) {
      node.Refuse(Invalid("attribute \"sample_size\" must not be negative, but is %d", samples_));
    }
  }

  absl::Status Infer(InferContext& ctx) const override {
    RETURN_IF_ERROR(CheckRank(ctx.input(0), "the input", 2, 2));
    if (ctx.input(0).dim(1) == 0)
      return Invalid("there must be a class to draw, but axis 1 is empty");
    ctx.set_output_shape(0, Shape{ctx.input(0).dim(0), samples_});
    return absl::OkStatus();
  }

 private:
  absl::Status Draw(Generator& generator, RunContext& run) const override {
    // Log-probabilities become running sums of weights.
    ASSIGN_OR_RETURN(Tensor sums, Converted(run.input_tensor(0), DType::kFloat64));
    const int64_t classes = sums.dim(1);
    const auto line = [&](int64_t row) {
      return sums.mutable_values<double>().subspan(row * classes, classes);
    };
    WorkMeter meter(run.parallel());
    for (int64_t row = 0; row < sums.dim(0); ++row) {
      const double largest = std::ranges::max(line(row));
      double sum = 0;
      for (double& value : line(row)) {
        if (meter.ShouldStop(8)) return run.CheckInterrupt();
        value = sum += std::exp(value - largest);
      }
      if (std::isnan(sum)) {
        return Invalid(
            "row %d must hold log-probabilities, but has NaN, infinity or no finite value", row);
      }
    }
    Generate<int64_t>(run.output_tensor(0), run.parallel(), [&](int64_t i) {
      const std::span<double> row = line(i / samples_);
      return std::upper_bound(row.begin(), row.end() - 1, generator.Uniform() * row.back()) -
             row.begin();
    });
    return absl::OkStatus();
  }

  int64_t samples_;
};

}  // namespace

void RegisterRandomOps(OperatorRegistry& ops) {
  constexpr std::string_view kNote = "With a seed, every run gives the same numbers.";
  for (const std::string_view name : {"RandomUniform", "RandomUniformLike"}) {
    ops.Add({.name = name, .versions = {1, 22}, .make = FromNode<RandomUniform>, .note = kNote});
  }
  for (const std::string_view name : {"RandomNormal", "RandomNormalLike"}) {
    ops.Add({.name = name, .versions = {1, 22}, .make = FromNode<RandomNormal>, .note = kNote});
  }
  ops.Add({.name = "Bernoulli", .versions = {15, 22}, .make = FromNode<Bernoulli>, .note = kNote});
  ops.Add(
      {.name = "Multinomial", .versions = {7, 22}, .make = FromNode<Multinomial>, .note = kNote});
}

}  // namespace onnxd
