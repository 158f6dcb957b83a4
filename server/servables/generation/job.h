// A request as the batcher sees it: a series of passes through the decoder. Text is one pass, and
// speech one for each window of audio.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "server/servables/servable.h"

namespace onnxd {

struct Pass {
  // What the encoder takes, if the model has one. See Decoder::Start.
  Tensor source;
  // Whether to keep the last pass's encoded source instead, and only empty its cache.
  bool same_source = false;
  // The decoder's first tokens. With none, the job has only done a share of some long preparation,
  // and is asked for its pass again.
  std::vector<int32_t> prompt;
  // The most tokens that the cache may come to hold.
  int64_t max_length = 0;
};

// Called on workers, by one thread at a time. It borrows from its request, which outlives it.
class Job {
 public:
  virtual ~Job() = default;

  // Tokenizes the prompt, or decodes the next window of audio. nullopt once the job is done.
  virtual absl::StatusOr<std::optional<Pass>> NextPass(const RunControl& control) = 0;
  // Takes the last position's logits, which it may overwrite. Returns the tokens to feed next,
  // which stay valid until the next call. None ends the pass.
  virtual absl::StatusOr<std::span<const int32_t>> Advance(std::span<float> logits) = 0;

  // For a stream: the outputs that are new since the last call. Empty if there is nothing to send.
  virtual absl::StatusOr<std::vector<InferOutput>> TakePiece() = 0;
  // The outputs that TakePiece has not given, and the token counts.
  virtual absl::StatusOr<InferResult> Finish() = 0;
};

// Immutable and thread-safe.
class JobFactory {
 public:
  virtual ~JobFactory() = default;

  virtual const TaskInfo& info() const = 0;
  // Makes only the checks that take no time, since it runs on a network thread.
  virtual absl::StatusOr<std::unique_ptr<Job>> Start(const InferRequest& request) const = 0;
};

}  // namespace onnxd
