#pragma once

#include <memory>
#include <span>
#include <vector>

#include "engine/generation/decoder_graphs.h"
#include "engine/model.h"
#include "engine/runtime/executor.h"

namespace onnxd {

// One of a generator's graphs, ready to run. Immutable and thread-safe.
class CompiledGraph {
 public:
  static absl::StatusOr<std::unique_ptr<const CompiledGraph>> Make(DecoderGraph source,
                                                                   const LoadOptions& options,
                                                                   const RunEnvironment& load);

  const DecoderGraph& source() const { return source_; }

  // `wanted` is as for Program::Lease.
  absl::StatusOr<std::vector<Value>> Run(std::span<const Value> inputs,
                                         const RunEnvironment& environment, Profile* profile,
                                         std::span<const bool> wanted = {}) const {
    return Program::Lease(program_, environment, wanted, profile).Run(inputs);
  }

 private:
  CompiledGraph(DecoderGraph source, Reservation bookkeeping)
      : source_(std::move(source)), bookkeeping_(std::move(bookkeeping)), program_(source_.graph) {}

  DecoderGraph source_;
  Reservation bookkeeping_;
  Program program_;
};

}  // namespace onnxd
