// Exporters give each reader of a shared weight a Transpose of its own, and the importer gives each
// reader of a float16 weight an upcast. This lets all of those fold to one tensor.
#pragma once

#include <cstdint>
#include <map>
#include <tuple>
#include <vector>

#include "engine/graph/graph.h"

namespace onnxd {

// For one import, across its subgraphs and function calls.
class FoldedWeights {
 public:
  // Where the result of the node is kept, once it has been inferred: a null tensor until a node
  // like it has been folded. Null unless the node is a Transpose or an upcast of a large constant.
  Tensor* ResultOf(const Graph& graph, const Node& node);

 private:
  // The input's address, type and shape, the output's type, and the permutation.
  using Key = std::tuple<const void*, DType, Shape, DType, std::vector<int64_t>>;

  struct Entry {
    // Held so that no other constant gets its address.
    Tensor input;
    Tensor result;
  };

  std::map<Key, Entry> entries_;
};

}  // namespace onnxd
