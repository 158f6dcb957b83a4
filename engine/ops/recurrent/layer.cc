#include "engine/ops/recurrent/layer.h"

#include "engine/base/work_meter.h"
#include "engine/kernels/common/scratch.h"
#include "engine/ops/quantized/linear_quantizer.h"
#include "engine/ops/recurrent/projection.h"

namespace onnxd {
namespace {

enum Output : uint8_t { kY, kFinalH, kFinalC };

absl::Status CheckOperand(const NodeInfo& node, int input, std::string_view name, DTypeSet types,
                          Dims shape) {
  if (!node.has_input(input)) return absl::OkStatus();
  const ValueInfo& info = node.input(input);
  if (types.contains(info.dtype) &&
      std::ranges::equal(info.shape, shape, std::not_fn(SurelyDiffer))) {
    return absl::OkStatus();
  }
  return Invalid("%s must be %s%s, but is %s", name, types.ToString(), ShapeString(shape),
                 info.ToString());
}

// Element `index` of the first axis.
Tensor Slice(const Tensor& tensor, int64_t index) {
  const Dims rest = Dims(tensor.shape()).subspan(1);
  return tensor.View(rest, index * ElementCount(rest));
}

}  // namespace

struct RecurrentLayer::Sizes {
  int64_t width() const { return MultiplySizes(gates, hidden); }
  Shape state() const {
    return batch_first ? Shape{batch, directions, hidden} : Shape{directions, batch, hidden};
  }

  // Row numbers in X, in the initial and final states, and in Y.
  int64_t InputRow(int64_t t, int64_t b) const {
    return batch_first ? b * steps + t : t * batch + b;
  }
  int64_t StateRow(int64_t d, int64_t b) const {
    return batch_first ? b * directions + d : d * batch + b;
  }
  int64_t OutputRow(int64_t t, int64_t d, int64_t b) const {
    return batch_first ? (b * steps + t) * directions + d : (t * directions + d) * batch + b;
  }

  int64_t steps;
  int64_t batch;
  int64_t inputs;
  int64_t hidden;
  int64_t gates;
  int64_t directions;
  bool batch_first;
};

struct RecurrentLayer::Weights {
  std::shared_ptr<const Projection> input;
  // For a GRU, `state` computes the two gates and `candidate` the candidate state.
  std::shared_ptr<const Projection> state;
  std::shared_ptr<const Projection> candidate;
};

// One direction of one run.
class RecurrentLayer::Pass {
 public:
  struct Scratch {
    Scratch(const Options& options, const Sizes& sizes, int workers, std::byte* memory)
        : layout(memory),
          gates(layout.Take<float>(MultiplySizes(sizes.steps * sizes.batch, sizes.width()))),
          bias(layout.Take<float>(sizes.width())),
          h(layout.Take<float>(sizes.batch * sizes.hidden)),
          // A GRU has no cell state, and keeps two parts of its candidate here instead.
          c(layout.Take<float>(2 * sizes.batch * sizes.hidden)) {
      const auto for_bytes = [&](int64_t rows, int64_t depth) {
        return options.quantized ? Projection::Int8ScratchBytes(rows, depth, sizes.width(), workers)
                                 : 0;
      };
      products = layout.Take<std::byte>(std::max(for_bytes(sizes.steps * sizes.batch, sizes.inputs),
                                                 for_bytes(sizes.batch, sizes.hidden)));
    }

    simd::ScratchLayout layout;
    float* gates;
    float* bias;
    float* h;
    float* c;
    std::byte* products;
  };

  Pass(const Options& options, const Sizes& sizes, const Weights& weights, int64_t direction,
       RunContext& run)
      : options_(options),
        sizes_(sizes),
        weights_(weights),
        direction_(direction),
        run_(run),
        scratch_(options, sizes, run.parallel().workers(), run.scratch()),
        cell_(options.directions[direction].cell) {
    cell_.size = sizes.hidden;
  }

  absl::Status Run() {
    Project(*weights_.input, {run_.input<float>(kX), sizes_.steps * sizes_.batch, scratch_.gates,
                              sizes_.width(), MergeBiases()});
    LoadState(kInitialH, scratch_.h);
    LoadState(kInitialC, scratch_.c);
    WorkMeter meter(run_.parallel());
    const int64_t step_work =
        std::min(MultiplySizes(sizes_.batch * sizes_.width(), sizes_.hidden + 16), kMaxElements);
    for (int64_t step = 0; step < sizes_.steps; ++step) {
      if (meter.ShouldStop(step_work)) return run_.CheckInterrupt();
      const int64_t t = options_.directions[direction_].reversed ? sizes_.steps - 1 - step : step;
      Step(t);
      if (run_.has_output(kY)) StoreStep(t);
    }
    StoreState(scratch_.h, kFinalH);
    StoreState(scratch_.c, kFinalC);
    return run_.CheckInterrupt();
  }

 private:
  int64_t Length(int64_t b) const {
    return run_.has_input(kLengths) ? run_.input<int32_t>(kLengths)[b] : sizes_.steps;
  }

  // This direction's part of an input that has `width` floats for each direction; null if it is
  // absent.
  const float* Share(Input input, int64_t width) const {
    return run_.has_input(input) ? run_.input<float>(input) + direction_ * width : nullptr;
  }

  void Project(const Projection& projection, const Projection::Operands& operands) const {
    projection.Apply(operands, scratch_.products, run_.parallel());
  }

  // The recurrent bias is added to the input bias, except for the part that a GRU's reset gate
  // multiplies.
  const float* MergeBiases() {
    const int64_t width = sizes_.width();
    const float* bias = Share(kBias, 2 * width);
    if (bias == nullptr) return nullptr;
    const int64_t merged = options_.linear_before_reset ? width - sizes_.hidden : width;
    std::transform(bias, bias + merged, bias + width, scratch_.bias, std::plus());
    std::copy(bias + merged, bias + width, scratch_.bias + merged);
    candidate_bias_ = bias + width + merged;
    return scratch_.bias;
  }

  void CopyOrZero(const float* from, float* to) const {
    if (from == nullptr) {
      std::fill_n(to, sizes_.hidden, 0);
    } else {
      std::copy_n(from, sizes_.hidden, to);
    }
  }

  void LoadState(Input input, float* state) const {
    const float* given = run_.input<float>(input);
    for (int64_t b = 0; b < sizes_.batch; ++b) {
      const int64_t at = sizes_.StateRow(direction_, b) * sizes_.hidden;
      CopyOrZero(given == nullptr ? nullptr : given + at, state + b * sizes_.hidden);
    }
  }

  // An empty sequence has a final state of zeros, as in ONNX Runtime.
  void StoreState(const float* state, Output output) const {
    for (int64_t b = 0; b < sizes_.batch && run_.has_output(output); ++b) {
      CopyOrZero(Length(b) == 0 ? nullptr : state + b * sizes_.hidden,
                 run_.output<float>(output) + sizes_.StateRow(direction_, b) * sizes_.hidden);
    }
  }

  void StoreStep(int64_t t) const {
    for (int64_t b = 0; b < sizes_.batch; ++b) {
      CopyOrZero(t < Length(b) ? scratch_.h + b * sizes_.hidden : nullptr,
                 run_.output<float>(kY) + sizes_.OutputRow(t, direction_, b) * sizes_.hidden);
    }
  }

  void Step(int64_t t) const {
    const int64_t hidden = sizes_.hidden;
    const int64_t batch = sizes_.batch;
    float* gates = scratch_.gates + sizes_.InputRow(t, 0) * sizes_.width();
    const int64_t stride = sizes_.InputRow(0, 1) * sizes_.width();
    const bool reverse_column_order = t % 2 == 1;
    // Calls `body` with the gates, and the offset in the state, of each sequence that is long
    // enough for this step.
    const auto for_rows = [&](auto body) {
      for (int64_t b = 0; b < batch; ++b) {
        if (t < Length(b)) body(gates + b * stride, b * hidden);
      }
    };
    float* h = scratch_.h;
    float* c = scratch_.c;
    Project(*weights_.state, {h, batch, gates, stride, nullptr, true, reverse_column_order});
    if (options_.kind == Kind::kRnn) {
      for_rows([&](float* row, int64_t at) { cell_.StepRnn(row, h + at); });
    } else if (options_.kind == Kind::kLstm) {
      const float* peepholes = Share(kPeepholes, 3 * hidden);
      for_rows([&](float* row, int64_t at) { cell_.StepLstm(row, peepholes, c + at, h + at); });
    } else {
      float* recurrence = c + batch * hidden;
      if (options_.linear_before_reset) {
        Project(*weights_.candidate,
                {h, batch, recurrence, hidden, candidate_bias_, false, reverse_column_order});
        for_rows(
            [&](float* row, int64_t at) { cell_.ResetGru(row, recurrence + at, recurrence + at); });
      } else {
        for_rows([&](float* row, int64_t at) { cell_.ResetGru(row, h + at, c + at); });
        Project(*weights_.candidate,
                {c, batch, recurrence, hidden, nullptr, false, reverse_column_order});
      }
      for_rows([&](float* row, int64_t at) { cell_.StepGru(row, recurrence + at, h + at); });
    }
  }

  const Options& options_;
  const Sizes& sizes_;
  const Weights& weights_;
  int64_t direction_;
  RunContext& run_;
  Scratch scratch_;
  simd::RecurrentCell cell_;
  const float* candidate_bias_ = nullptr;
};

// X may have any rank, since constants are bound before its rank is known. R has rank 3.
RecurrentLayer::Sizes RecurrentLayer::GetSizes(const NodeInfo& node) const {
  const Shape x = node.input(kX).rank() == 3 ? node.input(kX).shape : Shape(3, kUnknown);
  return {.steps = x[options_.batch_first ? 1 : 0],
          .batch = x[options_.batch_first ? 0 : 1],
          .inputs = x[2],
          .hidden = IsKnown(options_.hidden_size) ? options_.hidden_size
                                                  : node.input(kR).dim(options_.quantized ? 1 : 2),
          .gates = static_cast<int64_t>(options_.kind),
          .directions = std::ssize(options_.directions),
          .batch_first = options_.batch_first};
}

absl::Status RecurrentLayer::CheckWeights(const NodeInfo& node, const Sizes& sizes) const {
  const int64_t directions = sizes.directions;
  const int64_t width = sizes.width();
  const auto check = [&](Input input, std::string_view name, int64_t depth, Input scale,
                         Input zero) {
    if (!options_.quantized) {
      return CheckOperand(node, input, name, {DType::kFloat32}, Shape{directions, width, depth});
    }
    RETURN_IF_ERROR(CheckOperand(node, input, name, kInt8Types, Shape{directions, depth, width}));
    const Shape shape =
        node.input(scale).rank() == 2 ? Shape{directions, width} : Shape{directions};
    RETURN_IF_ERROR(CheckOperand(node, scale, "each scale", {DType::kFloat32}, shape));
    return CheckOperand(node, zero, "each zero point", {node.input(input).dtype}, shape);
  };
  RETURN_IF_ERROR(check(kW, "W", sizes.inputs, kWScale, kWZero));
  return check(kR, "R", sizes.hidden, kRScale, kRZero);
}

absl::Status RecurrentLayer::Infer(InferContext& ctx) const {
  constexpr DTypeSet kFloats = {DType::kFloat32};
  if (ctx.input(kX).rank() != 3 || ctx.input(kR).rank() != 3) {
    return Invalid("X and R must have rank 3, but have ranks %d and %d", ctx.input(kX).rank(),
                   ctx.input(kR).rank());
  }
  const Sizes sizes = GetSizes(ctx);
  RETURN_IF_ERROR(CheckWeights(ctx, sizes));
  RETURN_IF_ERROR(CheckOperand(ctx, kBias, "B", kFloats,
                               Shape{sizes.directions, MultiplySizes(2, sizes.width())}));
  RETURN_IF_ERROR(
      CheckOperand(ctx, kLengths, "sequence_lens", {DType::kInt32}, Shape{sizes.batch}));
  RETURN_IF_ERROR(CheckOperand(ctx, kInitialH, "initial_h", kFloats, sizes.state()));
  RETURN_IF_ERROR(CheckOperand(ctx, kInitialC, "initial_c", kFloats, sizes.state()));
  RETURN_IF_ERROR(CheckOperand(ctx, kPeepholes, "P", kFloats,
                               Shape{sizes.directions, MultiplySizes(3, sizes.hidden)}));
  Shape y = sizes.state();
  y.insert(y.begin() + (sizes.batch_first ? 1 : 0), sizes.steps);
  ctx.set_output_shape(kY, y);
  ctx.set_output_shape(kFinalH, sizes.state());
  ctx.set_output_shape(kFinalC, sizes.state());
  return absl::OkStatus();
}

absl::StatusOr<RecurrentLayer::AllWeights> RecurrentLayer::Pack(
    absl::FunctionRef<const Tensor&(Input)> input) const {
  AllWeights all(options_.directions.size());
  for (int64_t d = 0; d < std::ssize(all); ++d) {
    const auto share = [&](Input i) { return Slice(input(i), d); };
    const Tensor w = share(kW);
    const Tensor r = share(kR);
    if (options_.quantized) {
      ASSIGN_OR_RETURN(all[d].input, Projection::OfInt8(w, share(kWScale), share(kWZero)));
      ASSIGN_OR_RETURN(all[d].state, Projection::OfInt8(r, share(kRScale), share(kRZero)));
      continue;
    }
    const int64_t hidden = r.dim(1);
    const int64_t gated = options_.kind == Kind::kGru ? 2 * hidden : r.dim(0);
    ASSIGN_OR_RETURN(all[d].input, Projection::OfFloats(w.data<float>(), w.dim(0), w.dim(1)));
    ASSIGN_OR_RETURN(all[d].state, Projection::OfFloats(r.data<float>(), gated, hidden));
    if (options_.kind != Kind::kGru) continue;
    ASSIGN_OR_RETURN(all[d].candidate,
                     Projection::OfFloats(r.data<float>() + gated * hidden, hidden, hidden));
  }
  return all;
}

absl::Status RecurrentLayer::Run(const Sizes& sizes, RunContext& run) const {
  for (int64_t b = 0; b < sizes.batch && run.has_input(kLengths); ++b) {
    const int32_t length = run.input<int32_t>(kLengths)[b];
    if (length < 0 || length > sizes.steps) {
      return Invalid("sequence_lens must be in [0, %d], but element %d is %d", sizes.steps, b,
                     length);
    }
  }
  AllWeights unbound;
  if (weights_ == nullptr) {
    ASSIGN_OR_RETURN(unbound, Pack([&](Input i) -> const Tensor& { return run.input_tensor(i); }));
  }
  const AllWeights& weights = weights_ != nullptr ? *weights_ : unbound;
  for (int64_t d = 0; d < sizes.directions; ++d) {
    RETURN_IF_ERROR(Pass(options_, sizes, weights[d], d, run).Run());
  }
  return absl::OkStatus();
}

Kernel RecurrentLayer::Prepare(const PrepareContext& ctx) const {
  const Sizes sizes = GetSizes(ctx);
  return Kernel([this, sizes](RunContext& run) { return Run(sizes, run); })
      .WithScratch(Pass::Scratch(options_, sizes, ctx.workers(), nullptr).layout.bytes());
}

absl::StatusOr<Binding> RecurrentLayer::BindConstants(const NodeInfo& node) const {
  for (const Input input : {kW, kR, kWScale, kWZero, kRScale, kRZero}) {
    if (node.has_input(input) && node.constant(input) == nullptr) return Binding{};
  }
  if (node.input(kR).rank() != 3 || !CheckWeights(node, GetSizes(node)).ok()) return Binding{};
  ASSIGN_OR_RETURN(AllWeights weights,
                   Pack([&](Input i) -> const Tensor& { return *node.constant(i); }));
  auto bound = std::make_shared<RecurrentLayer>(options_);
  bound->weights_ = std::make_shared<AllWeights>(std::move(weights));
  return Binding{bound, {kW, kR}};
}

std::optional<int> RecurrentLayer::BatchAxis(const BatchContext& ctx, int output) const {
  if (options_.quantized) return std::nullopt;  // All samples share one scale.
  const int axis = options_.batch_first ? 0 : 1;
  for (int i = 0; i < ctx.num_inputs(); ++i) {
    const bool by_row = i == kX || i == kInitialH || i == kInitialC;
    const int expected = by_row ? axis : i == kLengths ? 0 : BatchContext::kNoBatchAxis;
    if (ctx.has_input(i) && ctx.batch_axis(i) != expected) return std::nullopt;
  }
  return output == kY ? 2 * axis : axis;
}

double RecurrentLayer::Flops(const NodeInfo& node) const {
  const Sizes sizes = GetSizes(node);
  return 2.0 * sizes.directions * sizes.steps * sizes.batch * sizes.width() *
         (sizes.inputs + sizes.hidden);
}

}  // namespace onnxd
