// What the two kinds of decoder share: the threads, the encoder, and the checks of arguments.
#pragma once

#include <memory>

#include "engine/decoder.h"
#include "engine/generation/compiled_graph.h"

namespace onnxd {

// Calls `work` with the threads that it is granted, and turns exceptions into a status.
absl::Status RunWithThreads(ThreadPool* pool, const RunControl& control, int threads,
                            absl::FunctionRef<absl::Status(const RunEnvironment&)> work);

// INVALID_ARGUMENT unless a cache that holds `length` tokens can be forked at `wanted`.
absl::Status CheckForkLength(int64_t wanted, int64_t length);

class DecoderBase : public Decoder {
 public:
  struct Parts {
    DecoderInfo info;
    std::shared_ptr<ThreadPool> threads;
    // Null if there is none.
    std::unique_ptr<const CompiledGraph> encoder;
    // As in DecoderGraphs.
    int64_t fixed_source_length = 0;
  };

  const DecoderInfo& info() const final { return parts_.info; }
  absl::StatusOr<std::unique_ptr<SequenceCache>> Start(const Tensor& source,
                                                       const RunOptions& options) const final;
  absl::Status Step(std::span<const SequenceStep> sequences, const RunOptions& options) const final;

 protected:
  explicit DecoderBase(Parts parts) : parts_(std::move(parts)) {}

  // `encoded` is the encoder's output, [1,length,width], or null if there is no encoder.
  virtual absl::StatusOr<std::unique_ptr<SequenceCache>> NewCache(const Tensor& encoded,
                                                                  const RunEnvironment& environment,
                                                                  Profile* profile) const = 0;
  virtual bool Owns(const SequenceCache& cache) const = 0;
  // The sequences have passed all the checks.
  virtual absl::Status Advance(std::span<const SequenceStep> sequences,
                               const RunEnvironment& environment, Profile* profile) const = 0;

 private:
  absl::StatusOr<Tensor> Encode(const Tensor& source, const RunEnvironment& environment,
                                Profile* profile) const;
  absl::Status Check(const SequenceStep& sequence) const;

  Parts parts_;
};

}  // namespace onnxd
