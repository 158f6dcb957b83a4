#include "engine/ops/matmul/mixture_of_experts.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "engine/kernels/common/scratch.h"
#include "engine/ops/common/input_shapes.h"
#include "engine/ops/common/input_types.h"
#include "engine/ops/common/numbers.h"
#include "engine/ops/common/operands.h"
#include "engine/ops/matmul/dequantizing_matmul.h"

namespace onnxd {
namespace {

using Layer = MixtureOfExperts::Layer;
using enum MixtureOfExperts::Fusion;
using enum DType;

// An expert takes its tokens in chunks of this many, which bounds the scratch memory.
constexpr int64_t kChunkTokens = 256;

int64_t ValuesPerElement(const Layer& layer) { return layer.bits == 0 ? 1 : 8 / layer.bits; }

// Needs the hidden size and fc2's shape to be known, and not 0.
struct Sizes {
  Sizes(const MixtureOfExperts::Options& options, const NodeInfo& node)
      : tokens(ElementCount(Dims(node.input(0).shape).first(node.input(0).rank() - 1))),
        experts(node.input(options.fc2.weights).dim(0)),
        hidden(node.input(0).dim(-1)),
        inner(node.input(options.fc2.weights).size() / experts * ValuesPerElement(options.fc2) /
              hidden),
        fc1_outputs(options.fusion == kNone ? inner : 2 * inner) {}

  int64_t tokens;
  int64_t experts;
  int64_t hidden;
  int64_t inner;
  int64_t fc1_outputs;
};

absl::Status CheckLayer(const NodeInfo& node, const Layer& layer, int64_t block_size,
                        int64_t experts, int64_t n, int64_t k) {
  if (!node.has_input(layer.weights)) return absl::OkStatus();
  const int64_t packing = ValuesPerElement(layer);
  RETURN_IF_ERROR(
      CheckInputType(node, layer.weights, "the weights", {layer.bits == 0 ? kFloat32 : kUint8}));
  if (k == 0 || k % packing != 0 || (block_size != 0 && k % block_size != 0)) {
    return Invalid("K is %d, which does not make whole bytes and blocks of weights", k);
  }
  // Older exports give the same bytes the shape [experts, K, N].
  if (n % packing != 0 || node.input(layer.weights).shape != Shape{experts, k, n / packing}) {
    RETURN_IF_ERROR(
        CheckInputShape(node, layer.weights, "the weights", Shape{experts, n, k / packing}));
  }
  RETURN_IF_ERROR(CheckInputType(node, layer.bias, "the bias", {kFloat32}));
  RETURN_IF_ERROR(CheckInputShape(node, layer.bias, "the bias", Shape{experts, n}));
  if (layer.bits == 0) return absl::OkStatus();

  if (!node.has_input(layer.scales)) return Invalid("the scales are required, but are missing");
  RETURN_IF_ERROR(CheckInputType(node, layer.scales, "the scales", {kFloat32}));
  RETURN_IF_ERROR(CheckInputType(node, layer.zeros, "the zero points", {kUint8}));
  Shape shape = {experts, n};
  if (block_size != 0) shape.push_back(k / block_size);
  RETURN_IF_ERROR(CheckInputShape(node, layer.scales, "the scales", shape));
  shape.back() = CeilDiv(shape.back(), packing);
  return CheckInputShape(node, layer.zeros, "the zero points", shape);
}

// The assignment of one token to one expert.
struct Route {
  int64_t expert;
  int64_t token;
  float weight;
};

struct ExpertScratch {
  ExpertScratch(const MixtureOfExperts::Options& options, const Sizes& sizes, int workers,
                std::byte* memory)
      : layout(memory),
        chunk(std::min(sizes.tokens, kChunkTokens)),
        routes(layout.Take<Route>(sizes.tokens * options.k)),
        ranking(layout.Take<int64_t>(sizes.experts)),
        tokens(layout.Take<float>(chunk * sizes.hidden)),
        projected(layout.Take<float>(chunk * sizes.fc1_outputs)),
        gate(layout.Take<float>(chunk * sizes.inner)),
        up(layout.Take<float>(chunk * sizes.inner)),
        matmul(layout.Take<std::byte>(
            DequantizingMatMul{std::max(sizes.hidden, sizes.inner), 1}.ScratchBytes(workers))) {}

  simd::ScratchLayout layout;
  int64_t chunk;
  Route* routes;
  int64_t* ranking;
  // An expert's inputs, and later its results.
  float* tokens;
  float* projected;
  float* gate;
  float* up;
  std::byte* matmul;
};

// One run of the layer.
class Forward {
 public:
  Forward(const MixtureOfExperts::Options& options, const Sizes& sizes, RunContext& run)
      : options_(options),
        sizes_(sizes),
        run_(run),
        scratch_(options, sizes, run.parallel().workers(), run.scratch()) {}

  absl::Status Run() {
    const std::span<Route> routes(scratch_.routes, sizes_.tokens * options_.k);
    for (int64_t token = 0; token < sizes_.tokens; ++token) {
      ChooseExperts(token, routes.subspan(token * options_.k, options_.k));
    }
    // Each token then adds its results in the order of the experts, whatever the batch holds.
    std::ranges::sort(routes, {}, [](const Route& r) { return std::pair(r.expert, r.token); });
    std::ranges::fill(run_.output_tensor(0).mutable_values<float>(), 0.0f);
    for (auto first = routes.begin(); first != routes.end();) {
      const auto limit = first + std::min<int64_t>(scratch_.chunk, routes.end() - first);
      const auto end = std::ranges::upper_bound(first, limit, first->expert, {}, &Route::expert);
      RunExpert({first, end});
      RETURN_IF_ERROR(run_.CheckInterrupt());
      first = end;
    }
    return absl::OkStatus();
  }

 private:
  void ChooseExperts(int64_t token, std::span<Route> routes) const {
    const float* logits = run_.input<float>(1) + token * sizes_.experts;
    const std::span<int64_t> ranking(scratch_.ranking, sizes_.experts);
    std::iota(ranking.begin(), ranking.end(), 0);
    // NaN ranks first, so that it reaches the output. Of equal logits the later expert wins, as in
    // ONNX Runtime.
    std::ranges::partial_sort(
        ranking, ranking.begin() + options_.k, std::greater(),
        [&](int64_t e) { return std::pair(std::isnan(logits[e]) ? kTop<float> : logits[e], e); });
    const float* given = run_.input<float>(options_.routing_weights);
    const auto weight = [&](int64_t expert) {
      return given != nullptr ? given[token * sizes_.experts + expert]
                              : std::exp(logits[expert] - logits[ranking[0]]);
    };
    float total = 1;
    if (options_.normalizes || given == nullptr) {
      const auto summed = options_.normalizes ? ranking.first(options_.k) : ranking;
      total = 0;
      for (const int64_t expert : summed) total += weight(expert);
    }
    for (int64_t i = 0; i < options_.k; ++i) {
      routes[i] = {ranking[i], token, total != 0 ? weight(ranking[i]) / total : 0};
    }
  }

  // All of `routes` must be for the same expert.
  void RunExpert(std::span<const Route> routes) {
    const int64_t expert = routes[0].expert;
    const int64_t rows = std::ssize(routes);
    const int64_t hidden = sizes_.hidden;
    for (int64_t row = 0; row < rows; ++row) {
      std::copy_n(run_.input<float>(0) + routes[row].token * hidden, hidden,
                  scratch_.tokens + row * hidden);
    }
    const bool fused = options_.fusion != kNone;
    Linear(options_.fc1, expert, {hidden, sizes_.fc1_outputs}, scratch_.tokens, rows,
           fused ? scratch_.projected : scratch_.gate);
    if (fused) SplitGateAndUp(rows);
    const bool has_fc3 = run_.has_input(options_.fc3.weights);
    if (has_fc3) {
      Linear(options_.fc3, expert, {hidden, sizes_.inner}, scratch_.tokens, rows, scratch_.up);
    }
    Activate(rows * sizes_.inner, fused || has_fc3);
    Linear(options_.fc2, expert, {sizes_.inner, hidden}, scratch_.gate, rows, scratch_.tokens);
    for (int64_t row = 0; row < rows; ++row) {
      float* out = run_.output<float>(0) + routes[row].token * hidden;
      const float* result = scratch_.tokens + row * hidden;
      for (int64_t i = 0; i < hidden; ++i) out[i] += routes[row].weight * result[i];
    }
  }

  void SplitGateAndUp(int64_t rows) const {
    const int64_t inner = sizes_.inner;
    const int64_t step = options_.fusion == kInterleaved ? 2 : 1;
    const int64_t up_start = options_.fusion == kInterleaved ? 1 : inner;
    for (int64_t row = 0; row < rows; ++row) {
      const float* both = scratch_.projected + row * 2 * inner;
      for (int64_t i = 0; i < inner; ++i) {
        scratch_.gate[row * inner + i] = both[i * step];
        scratch_.up[row * inner + i] = both[up_start + i * step];
      }
    }
  }

  // Leaves fc2's input in `gate`.
  void Activate(int64_t count, bool gated) const {
    float* gate = scratch_.gate;
    const float limit = options_.limit;
    for (int64_t i = 0; gated && i < count; ++i) gate[i] = Smaller(gate[i], limit);
    simd::Activate(options_.activation, gate, count, gate);
    for (int64_t i = 0; gated && i < count; ++i) {
      gate[i] *= Smaller(Larger(scratch_.up[i], -limit), limit) + options_.up_offset;
    }
  }

  void Linear(const Layer& layer, int64_t expert, const DequantizingMatMul& matmul, const float* in,
              int64_t rows, float* out) const {
    const auto weights = [&](int64_t channel, float* to) {
      if (layer.bits != 0) return Channel(layer, expert, channel, matmul).Dequantize(matmul.k, to);
      std::copy_n(run_.input<float>(layer.weights) + (expert * matmul.n + channel) * matmul.k,
                  matmul.k, to);
    };
    const float* bias = run_.input<float>(layer.bias);
    matmul.Run(in, rows, weights, bias != nullptr ? bias + expert * matmul.n : nullptr, out,
               scratch_.matmul, run_.parallel());
  }

  QuantizedChannel Channel(const Layer& layer, int64_t expert, int64_t channel,
                           const DequantizingMatMul& matmul) const {
    const int64_t packing = ValuesPerElement(layer);
    const int64_t block_size = options_.block_size != 0 ? options_.block_size : matmul.k;
    const int64_t blocks = matmul.k / block_size;
    const int64_t row = expert * matmul.n + channel;
    return {.bits = layer.bits,
            .block_size = block_size,
            .values = run_.input<uint8_t>(layer.weights) + row * (matmul.k / packing),
            .scales = run_.input<float>(layer.scales) + row * blocks,
            .packed_zeros = run_.input<uint8_t>(layer.zeros),
            // Zero points are packed along their last axis: the blocks, or else the channels.
            .first_packed_zero = options_.block_size != 0
                                     ? row * RoundUp(blocks, packing)
                                     : expert * RoundUp(matmul.n, packing) + channel};
  }

  const MixtureOfExperts::Options& options_;
  const Sizes& sizes_;
  RunContext& run_;
  ExpertScratch scratch_;
};

}  // namespace

absl::Status MixtureOfExperts::Infer(InferContext& ctx) const {
  const ValueInfo& x = ctx.input(0);
  const ValueInfo& fc2 = ctx.input(options_.fc2.weights);
  RETURN_IF_ERROR(CheckRank(x, "the input", 2, 3));
  RETURN_IF_ERROR(CheckRank(fc2, "fc2's weights", 3, 3));
  ctx.set_output_shape(0, x.shape);
  if (!IsKnown(x.dim(-1)) || !fc2.is_static()) return absl::OkStatus();
  if (x.dim(-1) == 0 || fc2.size() == 0) return Invalid("the experts must have weights");

  const Sizes sizes(options_, ctx);
  if (options_.k > sizes.experts) {
    return Invalid("k is %d, but there are only %d experts", options_.k, sizes.experts);
  }
  for (const int input : {1, options_.routing_weights}) {
    const std::string_view name = input == 1 ? "router_probs" : "router_weights";
    RETURN_IF_ERROR(CheckInputType(ctx, input, name, {kFloat32}));
    RETURN_IF_ERROR(CheckInputShape(ctx, input, name, Shape{sizes.tokens, sizes.experts}));
  }
  const auto check = [&](std::string_view name, const Layer& layer, int64_t n, int64_t k) {
    return At(name, CheckLayer(ctx, layer, options_.block_size, sizes.experts, n, k));
  };
  RETURN_IF_ERROR(check("fc2", options_.fc2, sizes.hidden, sizes.inner));
  RETURN_IF_ERROR(check("fc1", options_.fc1, sizes.fc1_outputs, sizes.hidden));
  return check("fc3", options_.fc3, sizes.inner, sizes.hidden);
}

Kernel MixtureOfExperts::Prepare(const PrepareContext& ctx) const {
  const Sizes sizes(options_, ctx);
  return Kernel([this, sizes](RunContext& run) { return Forward(options_, sizes, run).Run(); })
      .WithScratch(ExpertScratch(options_, sizes, ctx.workers(), nullptr).layout.bytes());
}

std::optional<int> MixtureOfExperts::BatchAxis(const BatchContext& ctx, int /*output*/) const {
  for (int i = 0; i < ctx.num_inputs(); ++i) {
    const bool per_token = i <= 1 || i == options_.routing_weights;
    if (ctx.has_input(i) && ctx.batch_axis(i) != (per_token ? 0 : BatchContext::kNoBatchAxis)) {
      return std::nullopt;
    }
  }
  return 0;
}

double MixtureOfExperts::Flops(const NodeInfo& node) const {
  const Sizes sizes(options_, node);
  const int64_t fc3_outputs = node.has_input(options_.fc3.weights) ? sizes.inner : 0;
  return 2.0 * node.input(0).size() * options_.k * (sizes.fc1_outputs + fc3_outputs + sizes.inner);
}

}  // namespace onnxd
