// The result of reading a model: the verdict, the findings, and what the model is.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "engine/graph/finding.h"
#include "engine/tensor/value.h"

namespace onnxd {

// An input or output, as a client sees it.
struct ValueSpec {
  std::string name;
  ValueKind kind = ValueKind::kTensor;
  // True for an input that may be omitted (one of an optional type, or an overridable initializer),
  // and for an output that may have no value.
  bool optional = false;
  // An initializer that the graph also lists as an input.
  bool has_default = false;
  DType dtype = DType::kUndefined;
  bool has_rank = false;
  // -1 for a dynamic dimension.
  Shape shape;
  // One for each axis; empty where the file gives no name.
  std::vector<std::string> dim_names;
  // For a ZipMap output, which is served as its probabilities: the string or int64 label of each
  // column. Otherwise null.
  Tensor class_labels;

  // "float32[batch,3,224,224]".
  std::string TypeString() const;
};

// Whether requests can be concatenated along their first axis, with each getting the answer that it
// would get alone. It holds when all inputs of a request agree on that axis, the batched requests
// agree on every other axis, and no default is overridden. Each output then splits along its first
// axis, in proportion to the requests' batch sizes.
struct Batching {
  bool rows_independent = false;
  // If batching is not possible: the input, output or node that prevents it.
  std::string obstacle;
  // Whether Model::RunTogether packs the tokens of requests of different lengths into one run.
  bool packs_tokens = false;
};

// Filled as far as the file could be read.
struct ModelSummary {
  std::string producer;
  int64_t ir_version = 0;
  // Opset versions by domain. The default domain is "ai.onnx".
  std::map<std::string, int64_t> opsets;
  std::vector<ValueSpec> inputs;
  std::vector<ValueSpec> outputs;
  // The node count for each operator type, as in the file, subgraphs included.
  std::map<std::string, int64_t> operators;
  // The total element count of all constants, and their size in bytes once decoded.
  int64_t parameters = 0;
  int64_t parameter_bytes = 0;
  // Estimates for one run with every dynamic dimension at 1; 0 if unknown.
  double flops = 0;
  int64_t activation_bytes = 0;
  Batching batching;
};

enum class Verdict : uint8_t { kRuns, kRunsWithWarning, kRejected };

// "runs", "runs_with_warning", "rejected".
std::string_view VerdictName(Verdict verdict);

// What a model's folder says about its use, such as embedding texts. The server fills this in.
struct TaskSummary {
  // Empty if the model has no task.
  std::string name;
  // The files that the task was read from.
  std::vector<std::string> files;
  // If the graph looks like it has a task and none was found: what the folder lacks.
  std::string missing;
};

struct Report {
  std::vector<Finding> findings;
  ModelSummary summary;
  TaskSummary task;

  Verdict verdict() const;
};

}  // namespace onnxd
