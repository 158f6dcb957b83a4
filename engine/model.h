// The engine's public API: Check a model, Load it, Run it.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/base/limits.h"
#include "engine/base/precision.h"
#include "engine/graph/report.h"
#include "engine/graph/run_context.h"
#include "engine/import/value_protos.h"
#include "engine/runtime/profile.h"
#include "engine/runtime/thread_pool.h"
#include "engine/tensor/value.h"

namespace onnxd {

struct LoadOptions {
  // The thread pool, shared by all the models that should stay within one thread budget. If null, a
  // run stays on the calling thread.
  std::shared_ptr<ThreadPool> threads;
  ModelLimits limits;
  // If false, the graph runs node for node as in the file. That is slower, and serves as the
  // reference for testing the rewrites.
  bool rewrites = true;
  // Stops the load early, with the one finding "load-cancelled". The model does not keep it.
  RunControl control;
  // The model stays in float32 unless CpuSupports(precision).
  Precision precision = Precision::kFloat32;
};

// Whether this CPU has instructions that make `precision` worth using. For bfloat16 those are
// AVX512-BF16 on AMD's CPUs; Intel's run them no faster than float32.
bool CpuSupports(Precision precision);

struct RunOptions {
  // The outputs to return, in this order. Empty means all, in the model's order. Nodes that only
  // other outputs need do not run.
  std::vector<std::string> outputs;
  RunControl control;
  // If set, receives the time of each step of this run.
  Profile* profile = nullptr;
  // The most threads to use, this one included. 0 means an even share of the pool. See
  // ThreadPool::Execute.
  int threads = 0;
};

// A model that is checked, decoded and compiled. It is immutable and thread-safe. Only the first
// request that overrides an initializer reads its files again, and that request fails unless they
// still hold the bytes that were checked.
class Model {
 public:
  virtual ~Model() = default;

  virtual const Report& report() const = 0;
  const std::vector<ValueSpec>& inputs() const { return report().summary.inputs; }
  const std::vector<ValueSpec>& outputs() const { return report().summary.outputs; }

  // The checks that Run starts with, for callers that queue requests: INVALID_ARGUMENT for an
  // unknown, repeated or missing name, or a wrong type, rank or size.
  virtual absl::Status Validate(std::span<const NamedValue> inputs,
                                std::span<const std::string> outputs = {}) const = 0;

  // Blocks until the run ends. Inputs come in any order, may be borrowed, and are never written.
  // Outputs own their memory. Values that a node cannot take, such as an index out of range, are
  // INVALID_ARGUMENT, and a run that would break the memory budget is RESOURCE_EXHAUSTED.
  virtual absl::StatusOr<std::vector<NamedValue>> Run(std::span<const NamedValue> inputs,
                                                      const RunOptions& options = {}) const = 0;

  // Gives each request the outputs that Run would give it. The requests may differ in any dynamic
  // dimension. With Batching::packs_tokens they share their matmuls, without padding; otherwise
  // they run in turn. Any one of them may fail the whole call.
  virtual absl::StatusOr<std::vector<std::vector<NamedValue>>> RunTogether(
      std::span<const std::span<const NamedValue>> requests, const RunOptions& options = {}) const;
};

struct LoadResult {
  // Null exactly when the verdict is kRejected.
  std::shared_ptr<const Model> model;
  Report report;
};

// Reads the model at `path`, with the external data in its folder. Every failure is reported as a
// finding, including an unreadable file. Check reports the same findings as Load, except for
// running out of memory while packing weights, and does not keep the model.
Report Check(const std::string& path, const LoadOptions& options = {});
LoadResult Load(const std::string& path, const LoadOptions& options = {});

// Loads a serialized model that has no external data.
LoadResult LoadBytes(std::string bytes, const LoadOptions& options = {});

// The external-data files that the model names, relative to its folder, each once. Names that
// would leave the folder are left out. The list is empty if the file is not a model.
std::vector<std::string> ExternalFiles(const std::string& path);

}  // namespace onnxd
