// Makes a Concat onto a loop-carried tensor cost only what it adds.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "absl/container/flat_hash_map.h"
#include "engine/graph/graph.h"

namespace onnxd {

// A Concat that is given its own last output gets a block with spare capacity, and later runs write
// only the new elements. The earlier ones do not change, so other tensors may still share them.
// It keeps no block alive. Not thread-safe.
class GrowingTensors {
 public:
  // The output of the Concat `node`, or a null tensor if the node must be run as usual.
  Tensor Append(const Node& node, std::span<const Value* const> inputs);

 private:
  struct Growth {
    // The size of the node's last output, and the block that holds it, if Append made that output.
    int64_t bytes = 0;
    std::weak_ptr<void> block;
    int64_t capacity = 0;
  };

  absl::flat_hash_map<const Node*, Growth> growths_;
};

}  // namespace onnxd
