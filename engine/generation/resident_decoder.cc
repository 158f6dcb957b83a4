#include "engine/generation/resident_decoder.h"

#include "engine/generation/paged_cache.h"

namespace onnxd {
namespace {

using simd::kPageTokens;

class ResidentDecoder final : public DecoderBase {
 public:
  ResidentDecoder(Parts parts, ResidentGraphs& graphs, std::unique_ptr<const CompiledGraph> tokens,
                  std::unique_ptr<const CompiledGraph> source)
      : DecoderBase(std::move(parts)),
        tokens_(std::move(tokens)),
        positions_(std::move(graphs.positions)),
        source_(std::move(source)),
        source_heads_(std::move(graphs.source_heads)),
        source_page_floats_(graphs.source_page_floats) {}

 private:
  absl::StatusOr<std::unique_ptr<SequenceCache>> NewCache(const Tensor& encoded,
                                                          const RunEnvironment& environment,
                                                          Profile* profile) const override {
    std::shared_ptr<SourcePages> source;
    if (encoded) source = std::make_shared<SourcePages>(SourcePages{.length = encoded.dim(1)});
    if (source_ != nullptr) RETURN_IF_ERROR(FillSource(encoded, *source, environment, profile));
    return std::make_unique<PagedCache>(*this, std::move(source));
  }

  absl::Status FillSource(const Tensor& encoded, SourcePages& source,
                          const RunEnvironment& environment, Profile* profile) const {
    const DecoderGraph& graph = source_->source();
    std::vector<Value> inputs(graph.ports.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      ASSIGN_OR_RETURN(inputs[i], graph.ports[i].is_positional()
                                      ? graph.PositionalInput(i, {.source = source.length})
                                      : graph.ConvertedInput(i, encoded));
      RETURN_IF_ERROR(graph.CheckInput(i, inputs[i].tensor()));
    }
    ASSIGN_OR_RETURN(const std::vector<Value> outputs, source_->Run(inputs, environment, profile));

    const int64_t pages = CeilDiv(source.length, kPageTokens);
    ASSIGN_OR_RETURN(source.memory,
                     Buffer::Allocate(MultiplySizes(pages, source_page_floats_ * sizeof(float))));
    for (int64_t page = 0; page < pages; ++page) {
      source.pages.push_back(source.memory.data<float>() + page * source_page_floats_);
    }
    for (const auto& [heads, key_output, value_output] : source_heads_) {
      const Tensor& keys = outputs[key_output].tensor();
      const Tensor& values = outputs[value_output].tensor();
      if (keys.shape() != Shape{1, heads.heads, source.length, heads.key_size} ||
          values.shape() != Shape{1, heads.heads, source.length, heads.value_size}) {
        return Invalid("keys of %s and values of %s do not fit the encoder's %d tokens",
                       keys.TypeString(), values.TypeString(), source.length);
      }
      simd::FillPages(heads, keys.data<float>(), values.data<float>(), source.length,
                      source.pages.data(), environment.parallel);
    }
    return environment.control.Check();
  }

  bool Owns(const SequenceCache& cache) const override {
    const auto* paged = dynamic_cast<const PagedCache*>(&cache);
    return paged != nullptr && &paged->decoder() == this;
  }

  absl::Status Advance(std::span<const SequenceStep> sequences, const RunEnvironment& environment,
                       Profile* profile) const override {
    int64_t count = 0;
    for (const SequenceStep& sequence : sequences) count += std::ssize(sequence.tokens);
    ASSIGN_OR_RETURN(Tensor ids, Tensor::Allocate(DType::kInt32, Shape{count, 1}));
    ASSIGN_OR_RETURN(Tensor place_bytes,
                     Tensor::Allocate(DType::kUint8, Shape{count, sizeof(TokenPlace)}));
    const std::span places(place_bytes.mutable_data<TokenPlace>(), count);
    Shape wanted;
    int64_t token = 0;
    for (const SequenceStep& sequence : sequences) {
      auto& cache = static_cast<PagedCache&>(*sequence.cache);
      RETURN_IF_ERROR(cache.Reserve(cache.length() + std::ssize(sequence.tokens)));
      const SourcePages* source = cache.source();
      for (int64_t i = 0; i < std::ssize(sequence.tokens); ++i, ++token) {
        ids.mutable_data<int32_t>()[token] = sequence.tokens[i];
        places[token] = {cache.pages(), cache.length() + i, source ? source->pages.data() : nullptr,
                         source ? source->length : 0, nullptr};
      }
      if (!sequence.logits.empty()) wanted.push_back(token - 1);
    }
    ASSIGN_OR_RETURN(const PositionTable::Rows rows, positions_->Find(places, environment));
    for (int64_t i = 0; i < count; ++i) places[i].masks = rows[i]->masks.data();

    std::vector<Value> inputs(ResidentGraphs::kFirstFeature);
    ASSIGN_OR_RETURN(inputs[ResidentGraphs::kIds],
                     tokens_->source().ConvertedInput(ResidentGraphs::kIds, ids));
    inputs[ResidentGraphs::kPlaces] = place_bytes;
    ASSIGN_OR_RETURN(inputs[ResidentGraphs::kWanted], Tensor::Vector<int64_t>(wanted));
    RETURN_IF_ERROR(StackFeatures(rows, inputs));
    ASSIGN_OR_RETURN(const std::vector<Value> outputs, tokens_->Run(inputs, environment, profile));

    const Tensor& logits = outputs[0].tensor();
    if (logits.size() != std::ssize(wanted) * info().vocabulary_size) {
      return Invalid("the logits of %d tokens came out as %s", wanted.size(), logits.TypeString());
    }
    const auto* next = logits.data<float>();
    for (const SequenceStep& sequence : sequences) {
      std::copy_n(next, sequence.logits.size(), sequence.logits.begin());
      next += sequence.logits.size();
      static_cast<PagedCache&>(*sequence.cache).Extend(std::ssize(sequence.tokens));
    }
    return absl::OkStatus();
  }

  // Appends an input for each feature, with a row for each token.
  absl::Status StackFeatures(const PositionTable::Rows& rows, std::vector<Value>& inputs) const {
    int64_t offset = 0;
    for (const ValueInfo& feature : positions_->features()) {
      Shape shape = feature.shape;
      shape[0] = std::ssize(rows);
      ASSIGN_OR_RETURN(Tensor stacked, Tensor::Allocate(feature.dtype, shape));
      const int64_t bytes = feature.size() * ElementSize(feature.dtype);
      std::byte* next = stacked.mutable_data();
      for (const auto& row : rows) next = std::copy_n(row->features.data() + offset, bytes, next);
      offset += bytes;
      inputs.emplace_back(std::move(stacked));
    }
    return absl::OkStatus();
  }

  std::unique_ptr<const CompiledGraph> tokens_;
  std::unique_ptr<PositionTable> positions_;
  // Null if no attention reads an encoder's output.
  std::unique_ptr<const CompiledGraph> source_;
  std::vector<SourceHeads> source_heads_;
  int64_t source_page_floats_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<const Decoder>> MakeResidentDecoder(ResidentGraphs graphs,
                                                                   DecoderBase::Parts parts,
                                                                   const LoadOptions& options,
                                                                   const RunEnvironment& load) {
  parts.info.cache_bytes_per_token = graphs.page_floats / kPageTokens * int64_t{sizeof(float)};
  ASSIGN_OR_RETURN(std::unique_ptr<const CompiledGraph> tokens,
                   CompiledGraph::Make(std::move(graphs.tokens), options, load));
  std::unique_ptr<const CompiledGraph> source;
  if (graphs.source) {
    ASSIGN_OR_RETURN(source, CompiledGraph::Make(std::move(*graphs.source), options, load));
  }
  return std::make_shared<ResidentDecoder>(std::move(parts), graphs, std::move(tokens),
                                           std::move(source));
}

}  // namespace onnxd
