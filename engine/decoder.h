// Runs a language model's decoder on caches that stay resident between steps.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/model.h"

namespace onnxd {

struct ImportedModel;

// The graphs of one generator. All paths but `decoder` may be empty.
struct DecoderFiles {
  // A decoder with past inputs, a merged one, or the first-step graph of a pair.
  std::string decoder;
  std::string decoder_with_past;
  std::string encoder;

  // The tensors' names, where they are not Optimum's. %d stands for the layer.
  struct Names {
    std::string input_ids, attention_mask, position_ids, logits;
    std::string past_key, past_value, present_key, present_value;
  } names;
  // For a graph that leaves it symbolic. 0 if no file gives it.
  int64_t head_size = 0;
  // If set, it is the graph of `decoder`, which is then not read again. LoadDecoder empties it.
  std::shared_ptr<ImportedModel> imported;
};

// The keys and values of one sequence. They count against the memory budget as they grow. It must
// not outlive its Decoder, and is for one thread at a time.
class SequenceCache {
 public:
  virtual ~SequenceCache() = default;

  // The number of tokens that it holds.
  virtual int64_t length() const = 0;
  virtual int64_t bytes() const = 0;
  // Makes room for `length` tokens in all, or fails with RESOURCE_EXHAUSTED and changes nothing.
  virtual absl::Status Reserve(int64_t length) = 0;
  // Forgets all but the first `length` tokens.
  virtual void Truncate(int64_t length) = 0;
  // An independent cache of the first `length` tokens, for the same encoder input.
  virtual absl::StatusOr<std::unique_ptr<SequenceCache>> Fork(int64_t length) const = 0;
};

// One sequence's part of a step.
struct SequenceStep {
  SequenceCache* cache = nullptr;
  // The tokens to append: a chunk of a prompt, or the last one that was chosen. Not empty.
  std::span<const int32_t> tokens;
  // Receives the last token's logits. It has vocabulary_size elements, or none to skip them.
  std::span<float> logits;
};

struct DecoderInfo {
  enum class Source : uint8_t { kNone, kTokens, kAudioFeatures };

  // What the encoder takes.
  Source source = Source::kNone;
  int64_t vocabulary_size = 0;
  // The most tokens that the graph's position tables allow. 0 if it has no such limit.
  int64_t max_length = 0;
  int64_t weight_bytes = 0;
  int64_t cache_bytes_per_token = 0;
  // The arithmetic for one token of a prompt, by which to size chunks.
  double flops_per_token = 0;
  // Empty if the cache grows in place, and the sequences of a step share its matmuls. Otherwise
  // each sequence runs alone and copies its cache, and this names what in the graph makes it so.
  std::string obstacle;
};

// Immutable and thread-safe.
class Decoder {
 public:
  virtual ~Decoder() = default;

  virtual const DecoderInfo& info() const = 0;

  // An empty cache. If there is an encoder, runs it on `source`: int64 ids [1,N], or float32
  // features [1,bands,frames].
  virtual absl::StatusOr<std::unique_ptr<SequenceCache>> Start(const Tensor& source,
                                                               const RunOptions& options) const = 0;

  // Advances the sequences together, reading the weights once. Their caches are distinct, and their
  // lengths may differ. After a failure each cache has the length that it had before.
  virtual absl::Status Step(std::span<const SequenceStep> sequences,
                            const RunOptions& options) const = 0;
};

struct DecoderLoadResult {
  // Null exactly when the verdict is kRejected.
  std::shared_ptr<const Decoder> decoder;
  // The findings of all the graphs, and the decoder's summary.
  Report report;
};

DecoderLoadResult LoadDecoder(const DecoderFiles& files, const LoadOptions& options = {});

}  // namespace onnxd
