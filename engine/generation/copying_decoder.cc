#include "engine/generation/copying_decoder.h"

#include "absl/cleanup/cleanup.h"
#include "engine/base/text.h"
#include "engine/generation/graph_tools.h"

namespace onnxd {
namespace {

// Tensors are never written once a run has returned them, so forks share them.
struct State {
  int64_t length = 0;
  Tensor encoded;
  // One for each CacheEntry, and null before the first run. After Truncate they hold more than
  // `length` tokens.
  std::vector<Tensor> entries;
};

class CopiedCache final : public SequenceCache {
 public:
  CopiedCache(const Decoder& decoder, State state) : decoder_(decoder), state_(std::move(state)) {}

  int64_t length() const override { return state_.length; }

  int64_t bytes() const override {
    int64_t bytes = state_.encoded.byte_size() + spare_.bytes();
    for (const Tensor& entry : state_.entries) bytes += entry.byte_size();
    return bytes;
  }

  absl::Status Reserve(int64_t length) override {
    if (length <= std::max(reserved_length_, state_.length)) return absl::OkStatus();
    const int64_t bytes = SpareBytes(length);
    // The budget is asked only for the difference, before the old reservation is given up.
    RETURN_IF_ERROR(Reservation::Make(bytes - std::min(bytes, spare_.bytes())).status());
    spare_ = Reservation();
    ASSIGN_OR_RETURN(spare_, Reservation::Make(bytes));
    reserved_length_ = length;
    return absl::OkStatus();
  }

  void Truncate(int64_t length) override {
    state_.length = std::clamp<int64_t>(length, 0, state_.length);
    reserved_length_ = 0;
    spare_ = Reservation();
  }

  absl::StatusOr<std::unique_ptr<SequenceCache>> Fork(int64_t length) const override {
    RETURN_IF_ERROR(CheckForkLength(length, state_.length));
    auto fork = std::make_unique<CopiedCache>(decoder_, state_);
    fork->Truncate(length);
    return fork;
  }

  const Decoder& decoder() const { return decoder_; }
  const State& state() const { return state_; }

  void Commit(State state) {
    state_ = std::move(state);
    spare_ = Reservation();
    spare_ = Reservation::Make(SpareBytes(reserved_length_)).value_or(Reservation());
    if (spare_.bytes() == 0) reserved_length_ = 0;
  }

 private:
  int64_t SpareBytes(int64_t length) const {
    return MultiplySizes(std::max<int64_t>(length - state_.length, 0),
                         decoder_.info().cache_bytes_per_token);
  }

  const Decoder& decoder_;
  State state_;
  // For the tokens from the state's length to `reserved_length_`.
  Reservation spare_;
  int64_t reserved_length_ = 0;
};

// The first `length` tokens of `held`, which may be null if that is 0.
absl::StatusOr<Tensor> Prefix(const CacheEntry& entry, const Tensor& held, int64_t length) {
  if (held && held.dim(entry.axis) == length) return held;
  ASSIGN_OR_RETURN(Tensor prefix, Tensor::Allocate(entry.dtype, entry.ShapeFor(length)));
  if (length == 0) return prefix;
  const auto [outer, size, inner] = SplitAt(held.shape(), entry.axis);
  const int64_t token_bytes = inner * ElementSize(entry.dtype);
  for (int64_t i = 0; i < outer; ++i) {
    std::copy_n(held.data() + i * size * token_bytes, length * token_bytes,
                prefix.mutable_data() + i * length * token_bytes);
  }
  return prefix;
}

// Makes output 0 the last token's logits, in float32. The rewrites then move that selection above
// the head's matmul.
absl::Status KeepLastLogits(Graph& graph) {
  ValueId& logits = graph.outputs[0];
  if (graph.values[logits].rank() == 3) {
    ASSIGN_OR_RETURN(const ValueId last, AddInts(graph, Shape{-1}));
    ASSIGN_OR_RETURN(logits, AppendNode(graph, {.op_type = "Gather",
                                                .place = "the logits",
                                                .inputs = {logits, last},
                                                .attributes = {{"axis", int64_t{1}}}}));
  }
  ASSIGN_OR_RETURN(logits, AppendCast(graph, logits, DType::kFloat32, "the logits"));
  return absl::OkStatus();
}

class CopyingDecoder final : public DecoderBase {
 public:
  CopyingDecoder(Parts parts, const DecoderGraphs& graphs,
                 std::unique_ptr<const CompiledGraph> first,
                 std::unique_ptr<const CompiledGraph> next)
      : DecoderBase(std::move(parts)),
        entries_(graphs.entries),
        next_takes_chunks_(graphs.next_takes_chunks),
        first_(std::move(first)),
        next_(std::move(next)) {}

 private:
  absl::StatusOr<std::unique_ptr<SequenceCache>> NewCache(const Tensor& encoded,
                                                          const RunEnvironment& /*environment*/,
                                                          Profile* /*profile*/) const override {
    return std::make_unique<CopiedCache>(
        *this, State{.encoded = encoded, .entries = std::vector<Tensor>(entries_.size())});
  }

  bool Owns(const SequenceCache& cache) const override {
    const auto* copied = dynamic_cast<const CopiedCache*>(&cache);
    return copied != nullptr && &copied->decoder() == this;
  }

  // Each sequence's copy is kept as soon as it is made, so that only one past is held twice.
  absl::Status Advance(std::span<const SequenceStep> sequences, const RunEnvironment& environment,
                       Profile* profile) const override {
    size_t done = 0;
    absl::Cleanup undo = [&] {
      for (const SequenceStep& sequence : sequences.first(done)) {
        sequence.cache->Truncate(sequence.cache->length() - std::ssize(sequence.tokens));
      }
    };
    for (const SequenceStep& sequence : sequences) {
      auto& cache = static_cast<CopiedCache&>(*sequence.cache);
      State state = cache.state();
      for (std::span<const int32_t> left = sequence.tokens; !left.empty();) {
        const bool is_first = state.length == 0 && first_ != nullptr;
        const std::span<const int32_t> tokens =
            is_first || next_takes_chunks_ ? left : left.first(1);
        left = left.subspan(tokens.size());
        RETURN_IF_ERROR(Run(is_first ? *first_ : *next_, tokens,
                            left.empty() ? sequence.logits : std::span<float>(), state, environment,
                            profile));
      }
      cache.Commit(std::move(state));
      ++done;
    }
    std::move(undo).Cancel();
    return absl::OkStatus();
  }

  absl::StatusOr<Tensor> Input(const DecoderGraph& graph, size_t input,
                               std::span<const int32_t> tokens, const State& state,
                               const Lengths& lengths) const {
    const Port& port = graph.ports[input];
    if (port.is_positional()) return graph.PositionalInput(input, lengths);
    if (port.role == PortRole::kSource) return graph.ConvertedInput(input, state.encoded);
    if (port.role == PortRole::kTokens) {
      return graph.ConvertedInput(
          input, Tensor::Borrow(DType::kInt32, Shape{1, lengths.added}, tokens.data()));
    }
    const CacheEntry& entry = entries_[port.entry];
    return Prefix(entry, state.entries[port.entry], entry.grows ? lengths.past : lengths.source);
  }

  absl::Status Run(const CompiledGraph& compiled, std::span<const int32_t> tokens,
                   std::span<float> logits, State& state, const RunEnvironment& environment,
                   Profile* profile) const {
    const DecoderGraph& graph = compiled.source();
    const Lengths lengths = {state.length, std::ssize(tokens),
                             state.encoded ? state.encoded.dim(1) : 0};
    std::vector<Value> inputs(graph.ports.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      ASSIGN_OR_RETURN(inputs[i], Input(graph, i, tokens, state, lengths));
      RETURN_IF_ERROR(graph.CheckInput(i, inputs[i].tensor()));
    }
    absl::InlinedVector<bool, 64> wanted(graph.graph.outputs.size(), true);
    wanted[0] = !logits.empty();
    ASSIGN_OR_RETURN(const std::vector<Value> outputs,
                     compiled.Run(inputs, environment, profile, wanted));

    state.length += lengths.added;
    for (size_t i = 0; i < graph.presents.size(); ++i) {
      const CacheEntry& entry = entries_[graph.presents[i]];
      const Tensor& present = state.entries[graph.presents[i]] = outputs[1 + i].tensor();
      const Shape expected = entry.ShapeFor(entry.grows ? state.length : lengths.source);
      if (present.shape() == expected) continue;
      return Invalid("the present of %s must have the shape %s, but is %s", Quoted(entry.name),
                     ShapeString(expected), present.TypeString());
    }
    if (logits.empty()) return absl::OkStatus();
    const Tensor& all = outputs[0].tensor();
    if (all.rank() == 0 || all.size() == 0 || all.dim(-1) != std::ssize(logits)) {
      return Invalid("the logits must have %d columns, but are %s", logits.size(),
                     all.TypeString());
    }
    std::ranges::copy(all.values<float>().last(logits.size()), logits.begin());
    return absl::OkStatus();
  }

  std::vector<CacheEntry> entries_;
  bool next_takes_chunks_;
  // Null if `next_` also takes an empty past.
  std::unique_ptr<const CompiledGraph> first_;
  std::unique_ptr<const CompiledGraph> next_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<const Decoder>> MakeCopyingDecoder(DecoderGraphs graphs,
                                                                  DecoderBase::Parts parts,
                                                                  const LoadOptions& options,
                                                                  const RunEnvironment& load) {
  const auto compile =
      [&](DecoderGraph& graph) -> absl::StatusOr<std::unique_ptr<const CompiledGraph>> {
    RETURN_IF_ERROR(KeepLastLogits(graph.graph));
    return CompiledGraph::Make(std::move(graph), options, load);
  };
  std::unique_ptr<const CompiledGraph> first;
  if (graphs.first) {
    ASSIGN_OR_RETURN(first, compile(*graphs.first));
  }
  ASSIGN_OR_RETURN(std::unique_ptr<const CompiledGraph> next, compile(graphs.next));
  return std::make_shared<CopyingDecoder>(std::move(parts), graphs, std::move(first),
                                          std::move(next));
}

}  // namespace onnxd
