// DFT, STFT, the windows and MelWeightMatrix.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "engine/base/memory.h"
#include "engine/base/work_meter.h"
#include "engine/kernels/signal/fourier.h"
#include "engine/ops/common/operands.h"
#include "engine/ops/movement/filling.h"

namespace onnxd {
namespace {

using simd::Fourier;
using Complex = Fourier::Complex;
using SignalTypes = TypeList<float, double>;

constexpr int64_t kGrain = 2048;

// The value of a one-element input, which must be at least `least`; kUnknown until it is known.
absl::StatusOr<int64_t> ReadCount(const NodeInfo& node, int input, std::string_view name,
                                  int64_t least) {
  RETURN_IF_ERROR(CheckOneElement(node, input, name));
  if (node.constant(input) == nullptr) return kUnknown;
  const int64_t count = node.constant(input)->IntAt(0);
  if (count >= least && count <= kMaxElements) return count;
  return Invalid("%s must be from %d to %d, but is %d", name, least, kMaxElements, count);
}

int64_t OneSidedBins(int64_t length) { return IsKnown(length) ? length / 2 + 1 : kUnknown; }

// Many transforms of one length, from input 0 to output 0. Offsets and strides count samples, each
// of `parts` numbers: 1 if real and 2 if complex.
struct Transforms {
  struct Side {
    // Transform i starts at i / group * group_stride + i % group * step.
    int64_t group_stride;
    int64_t step;
    int64_t stride;
    int64_t samples;
    int64_t parts;
  };

  int64_t count;
  int64_t group;
  int64_t length;
  Side from;
  Side to;
  bool inverse = false;
  // The input is the first half of a real signal's spectrum.
  bool mirrored = false;
  std::optional<int> window_input;

  int64_t Start(const Side& side, int64_t i) const {
    return (i / group * side.group_stride + i % group * side.step) * side.parts;
  }

  template <typename T>
  void RunOne(const Fourier& fourier, int64_t i, RunContext& run, Complex* work) const {
    const T* source = run.input<T>(0) + Start(from, i);
    const T* window = window_input ? run.input<T>(*window_input) : nullptr;
    // The inverse transform is the forward one between two conjugations.
    const double sign = inverse ? -1 : 1;
    const int64_t given = std::min(from.samples, mirrored ? OneSidedBins(length) : length);
    for (int64_t k = 0; k < given; ++k, source += from.stride * from.parts) {
      work[k] = Complex(source[0], from.parts == 2 ? sign * source[1] : 0);
      if (window != nullptr) work[k] *= static_cast<double>(window[k]);
    }
    std::fill(work + given, work + length, Complex());
    for (int64_t k = 1; mirrored && 2 * k < length; ++k) work[length - k] = std::conj(work[k]);
    const Complex* result = fourier.Forward(work);
    const double scale = inverse ? 1 / static_cast<double>(length) : 1;
    T* target = run.output<T>(0) + Start(to, i);
    for (int64_t k = 0; k < to.samples; ++k, target += to.stride * to.parts) {
      target[0] = static_cast<T>(result[k].real() * scale);
      if (to.parts == 2) target[1] = static_cast<T>(result[k].imag() * scale * sign);
    }
  }

  Kernel MakeKernel(int workers) const {
    const int64_t tables = Fourier::TableSize(length);
    const int64_t work = Fourier::WorkSize(length);
    const int64_t grain = CeilDiv(kGrain, length);
    Kernel kernel = [*this, tables, work, grain](RunContext& run) {
      auto* scratch = run.scratch<Complex>();
      const Fourier fourier(length, scratch, scratch + tables, run.parallel());
      const auto transform = [&](int64_t begin, int64_t end, int worker) {
        SignalTypes::Visit(run.input_tensor(0).dtype(), [&]<typename T>() {
          WorkMeter meter(run.parallel());
          for (int64_t i = begin; i < end && !meter.ShouldStop(16 * work); ++i) {
            RunOne<T>(fourier, i, run, scratch + tables + worker * work);
          }
        });
      };
      run.parallel().ForRanges(count, grain, transform);
      return absl::OkStatus();
    };
    const int64_t numbers =
        std::min(AddSizes(tables, MultiplySizes(work, Parallel::WorkersFor(workers, count, grain))),
                 kMaxElements);
    return std::move(kernel).WithScratch(numbers * int64_t{sizeof(Complex)});
  }
};

absl::Status CheckParts(const ValueInfo& signal) {
  if (!IsKnown(signal.dim(-1)) || signal.dim(-1) == 1 || signal.dim(-1) == 2)
    return absl::OkStatus();
  return Invalid("the last axis must have size 1 (real) or 2 (complex), but has %d",
                 signal.dim(-1));
}

class Dft final : public Operator {
 public:
  explicit Dft(NodeReader& node)
      : axis_(node.version() < 20 ? node.Int("axis", 1) : -2),
        inverse_(node.Bool("inverse", false)),
        one_sided_(node.Bool("onesided", false)) {}

  absl::Status Infer(InferContext& ctx) const override {
    RETURN_IF_ERROR(CheckRank(ctx.input(0), "the input", 2));
    RETURN_IF_ERROR(CheckParts(ctx.input(0)));
    RETURN_IF_ERROR(CheckOneElement(ctx, 2, "axis"));
    Shape shape = ctx.input(0).shape;
    if (one_sided_ && SurelyDiffer(shape.back(), inverse_ ? 2 : 1)) {
      return Invalid("a one-sided %s, but the last axis has size %d",
                     inverse_ ? "inverse needs complex input" : "transform needs real input",
                     shape.back());
    }
    if (ctx.has_input(2) && ctx.constant(2) == nullptr) {
      std::ranges::fill(shape, kUnknown);
    } else {
      ASSIGN_OR_RETURN(const int axis, Axis(ctx));
      ASSIGN_OR_RETURN(const int64_t length, Length(ctx, axis));
      shape[axis] = one_sided_ && !inverse_ ? OneSidedBins(length) : length;
    }
    shape.back() = one_sided_ && inverse_ ? 1 : 2;
    ctx.set_output_shape(0, shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const int axis = *Axis(ctx);
    const auto side = [axis](Dims shape) {
      const AxisSplit split = SplitAt(shape.first(shape.size() - 1), axis);
      return Transforms::Side{split.size * split.inner, 1, split.inner, split.size, shape.back()};
    };
    const Transforms::Side to = side(ctx.output(0).shape);
    return Transforms{.count = ctx.output(0).size() / (to.samples * to.parts),
                      .group = to.stride,
                      .length = *Length(ctx, axis),
                      .from = side(ctx.input(0).shape),
                      .to = to,
                      .inverse = inverse_,
                      .mirrored = inverse_ && one_sided_}
        .MakeKernel(ctx.workers());
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    if ((ctx.has_input(2) && !ctx.constant(2)) || ctx.batch_axis(0) == ctx.input(0).rank() - 1) {
      return std::nullopt;
    }
    return BatchAxisOtherThan(ctx, *Axis(ctx));
  }

 private:
  absl::StatusOr<int> Axis(const NodeInfo& node) const {
    const int64_t given = node.has_input(2) ? node.constant(2)->IntAt(0) : axis_;
    ASSIGN_OR_RETURN(const int axis, ResolveAxis(given, node.input(0).rank()));
    if (axis + 1 < node.input(0).rank()) return axis;
    return Invalid("axis %d is the last, which holds the real and imaginary parts", given);
  }

  absl::StatusOr<int64_t> Length(const NodeInfo& node, int axis) const {
    if (node.has_input(1)) return ReadCount(node, 1, "dft_length", 1);
    const int64_t samples = node.input(0).dim(axis);
    const bool doubled = one_sided_ && inverse_;
    if (!IsKnown(samples)) return doubled ? kUnknown : samples;
    if (samples > (doubled ? 1 : 0)) return doubled ? 2 * (samples - 1) : samples;
    return Invalid("axis %d is too short to transform: it has size %d", axis, samples);
  }

  int64_t axis_;
  bool inverse_;
  bool one_sided_;
};

class Stft final : public Operator {
 public:
  explicit Stft(NodeReader& node) : one_sided_(node.Bool("onesided", true)) {}

  absl::Status Infer(InferContext& ctx) const override {
    // PyTorch leaves out the last axis of a real signal.
    const ValueInfo& signal = ctx.input(0);
    RETURN_IF_ERROR(CheckRank(signal, "the signal", 2, 3));
    if (signal.rank() == 3) RETURN_IF_ERROR(CheckParts(signal));
    ASSIGN_OR_RETURN(const int64_t step, ReadCount(ctx, 1, "frame_step", 1));
    ASSIGN_OR_RETURN(const int64_t length, FrameLength(ctx));
    int64_t frames = kUnknown;
    if (IsKnown(length) && IsKnown(signal.dim(1))) {
      if (length < 1 || length > signal.dim(1)) {
        return Invalid("a frame must have from 1 to the signal's %d samples, but has %d",
                       signal.dim(1), length);
      }
      if (IsKnown(step)) frames = (signal.dim(1) - length) / step + 1;
    }
    ctx.set_output_shape(
        0, Shape{signal.dim(0), frames, one_sided_ ? OneSidedBins(length) : length, 2});
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const ValueInfo& signal = ctx.input(0);
    const int64_t length = *FrameLength(ctx);
    const int64_t frames = ctx.output(0).dim(1);
    const int64_t bins = ctx.output(0).dim(2);
    return Transforms{.count = signal.dim(0) * frames,
                      .group = frames,
                      .length = length,
                      .from = {signal.dim(1), ctx.constant(1)->IntAt(0), 1, length,
                               signal.rank() == 3 ? signal.dim(2) : 1},
                      .to = {frames * bins, bins, 1, bins, 2},
                      .window_input = 2}
        .MakeKernel(ctx.workers());
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    return ctx.batch_axis(0) == 0 ? ctx.SoleBatchAxis(0) : std::nullopt;
  }

 private:
  static absl::StatusOr<int64_t> FrameLength(const NodeInfo& node) {
    if (node.has_input(2)) RETURN_IF_ERROR(CheckRank(node.input(2), "the window", 1, 1));
    if (!node.has_input(3)) return node.has_input(2) ? node.input(2).dim(0) : node.input(0).dim(1);
    ASSIGN_OR_RETURN(const int64_t length, ReadCount(node, 3, "frame_length", 1));
    if (!node.has_input(2) || !SurelyDiffer(length, node.input(2).dim(0))) return length;
    return Invalid("the window must be as long as frame_length, %d, but has %d elements", length,
                   node.input(2).dim(0));
  }

  bool one_sided_;
};

// An operator whose output type is an attribute.
class Table : public Operator {
 public:
  explicit Table(NodeReader& node)
      : type_(ReadNumberType(node, "output_datatype").value_or(DType::kFloat32)) {}

  DType OutputType(const NodeInfo& /*node*/, int /*output*/) const final { return type_; }

 private:
  DType type_;
};

// a - b cos(t) + c cos(2t), over one period.
class Window final : public Table {
 public:
  struct Terms {
    double a, b, c;
  };

  Window(NodeReader& node, Terms terms)
      : Table(node), terms_(terms), periodic_(node.Bool("periodic", true)) {}

  absl::Status Infer(InferContext& ctx) const override {
    ASSIGN_OR_RETURN(const int64_t size, ReadCount(ctx, 0, "size", 0));
    ctx.set_output_shape(0, Shape{size});
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const int64_t period = ctx.output(0).size() - (periodic_ ? 0 : 1);
    return [this, period](RunContext& run) {
      Generate<double>(run.output_tensor(0), run.parallel(), [&](int64_t i) {
        // A symmetric window of one element is its peak.
        const double angle = std::numbers::pi * (period == 0 ? 1 : 2.0 * i / period);
        return terms_.a - terms_.b * std::cos(angle) + terms_.c * std::cos(2 * angle);
      });
      return absl::OkStatus();
    };
  }

 private:
  Terms terms_;
  bool periodic_;
};

class MelWeightMatrix final : public Table {
 public:
  using Table::Table;

  absl::Status Infer(InferContext& ctx) const override {
    ASSIGN_OR_RETURN(const int64_t bands, ReadCount(ctx, 0, "num_mel_bins", 0));
    ASSIGN_OR_RETURN(const int64_t length, ReadCount(ctx, 1, "dft_length", 1));
    RETURN_IF_ERROR(ReadCount(ctx, 2, "sample_rate", 1).status());
    RETURN_IF_ERROR(CheckOneElement(ctx, 3, "lower_edge_hertz"));
    RETURN_IF_ERROR(CheckOneElement(ctx, 4, "upper_edge_hertz"));
    ctx.set_output_shape(0, Shape{OneSidedBins(length), bands});
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    Kernel kernel = Run;
    kernel.scratch_bytes = (ctx.output(0).dim(1) + 2) * int64_t{sizeof(double)};
    return kernel;
  }

 private:
  static absl::Status Run(RunContext& run) {
    const auto number = [&](int input) { return run.input_tensor(input).DoubleAt(0); };
    const double rate = number(2);
    if (!(number(3) >= 0 && number(3) <= number(4) && number(4) <= rate / 2)) {
      return Invalid(
          "the edges must rise within 0 to %g Hz, half the sample rate, but are %g and %g",
          rate / 2, number(3), number(4));
    }
    const auto mel = [](double hertz) { return 2595 * std::log10(1 + hertz / 700); };
    const int64_t bands = run.output_tensor(0).dim(1);
    // Band i is a triangle from corner i to corner i + 2, with its peak at corner i + 1.
    auto* corners = run.scratch<double>();
    const double step = (mel(number(4)) - mel(number(3))) / static_cast<double>(bands + 2);
    WorkMeter meter(run.parallel());
    for (int64_t i = 0; i < bands + 2; ++i) {
      if (meter.ShouldStop(16)) return run.CheckInterrupt();
      const double hertz = 700 * (std::pow(10, (mel(number(3)) + i * step) / 2595) - 1);
      corners[i] = std::floor((number(1) + 1) * hertz / rate);
    }
    Generate<double>(run.output_tensor(0), run.parallel(), [&](int64_t i) {
      const int64_t bin = i / bands;
      const double* corner = corners + i % bands;
      if (bin == corner[1]) return 1.0;
      if (bin <= corner[0] || bin >= corner[2]) return 0.0;
      const double foot = bin < corner[1] ? corner[0] : corner[2];
      return (bin - foot) / (corner[1] - foot);
    });
    return absl::OkStatus();
  }
};

}  // namespace

void RegisterSignalOps(OperatorRegistry& ops) {
  ops.Add({.name = "DFT", .versions = {17, 20}, .types = SignalTypes::kSet, .make = FromNode<Dft>});
  ops.Add({.name = "STFT", .versions = {17}, .types = SignalTypes::kSet, .make = FromNode<Stft>});
  const auto add_window = [&](std::string_view name, Window::Terms terms) {
    const auto make = [terms](NodeReader& node) -> OperatorOr {
      return std::make_shared<Window>(node, terms);
    };
    ops.Add({.name = name, .versions = {17}, .make = make});
  };
  add_window("HannWindow", {0.5, 0.5, 0});
  add_window("HammingWindow", {25.0 / 46, 21.0 / 46, 0});
  ops.Add({.name = "HammingWindow", .versions = {29}, .make = [](NodeReader& node) -> OperatorOr {
             return std::make_shared<Window>(
                 node, Window::Terms{node.Float("alpha"), node.Float("beta"), 0});
           }});
  add_window("BlackmanWindow", {0.42, 0.5, 0.08});
  ops.Add({.name = "MelWeightMatrix", .versions = {17}, .make = FromNode<MelWeightMatrix>});
}

}  // namespace onnxd
