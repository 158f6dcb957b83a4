// The modules of a sentence-transformers model that follow its transformer.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/servables/task/task_folder.h"

namespace onnxd {

struct DenseModule {
  // float32 [out,in].
  Tensor weight;
  // float32 [out], or null.
  Tensor bias;
  float (*activation)(float) = nullptr;
  // Whether a Normalize module comes just before it.
  bool normalizes_input = false;
};

struct SentenceModules {
  std::vector<Pooling> pooling;
  bool include_prompt = true;
  // The length of a token's vector, or kUnknown.
  int64_t token_size = kUnknown;
  std::vector<DenseModule> dense;
  // Whether the last module is Normalize.
  bool normalize = false;
};

// Whether modules.json lists a Pooling module.
bool HasPoolingModule(TaskFolder& folder);

// With `pooling_only`, the modules after Pooling are not read, for a graph that includes them.
SentenceModules ReadSentenceModules(TaskFolder& folder, bool pooling_only);

}  // namespace onnxd
