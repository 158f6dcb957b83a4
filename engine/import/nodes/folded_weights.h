// Exporters give each reader of a shared weight a Transpose of its own, and the importer gives each
// reader of a float16 weight an upcast. This lets all of those fold to one tensor.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <tuple>
#include <vector>

#include "engine/graph/graph.h"

namespace onnxd {

// For one import, across its subgraphs and function calls.
class FoldedWeights {
 public:
  // Both take a node that has been inferred, and do nothing unless it is a Transpose or an upcast
  // of a large constant. Find gives the result of an earlier node like it, or a null tensor.
  Tensor Find(const Graph& graph, const Node& node) const;
  // Call it once the node has been folded.
  void Remember(const Graph& graph, const Node& node);

  // The half-precision constant that `upcast` was folded from; null if there is none.
  Tensor SourceOfUpcast(const Tensor& upcast) const;

 private:
  // The input's address, type and shape, the output's type, and the permutation.
  using Key = std::tuple<const void*, DType, Shape, DType, std::vector<int64_t>>;

  struct Entry {
    // Held so that no other constant gets its address.
    Tensor input;
    Tensor result;
  };

  static std::optional<Key> KeyOf(const Graph& graph, const Node& node);

  std::map<Key, Entry> entries_;
  // By the address of an upcast's result.
  std::map<const void*, Tensor> upcast_sources_;
};

}  // namespace onnxd
