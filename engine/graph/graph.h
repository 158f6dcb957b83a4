// The graph IR: the importer builds it, the rewrites change it and the runtime plans it.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "engine/graph/attributes.h"
#include "engine/graph/operator.h"

namespace onnxd {

class Subgraph;

using ValueId = int32_t;
// An optional input or output that is left out.
inline constexpr ValueId kNoValue = -1;
// Kept inside the node, so that a pass over a large graph reads memory in order.
using ValueIds = absl::InlinedVector<ValueId, 4>;

struct Node {
  // The ONNX type, or a name of its own for a node that a rewrite made.
  std::string op_type;
  std::string domain;
  int version = 0;
  // Names the node in messages and profiles: `node 41 "head/prob" (Softmax, opset 13)`. A node that
  // replaces others inherits the `place` of one of them.
  std::string place;
  ValueIds inputs;
  ValueIds outputs;
  OperatorPtr op;
  // The attributes as the factory saw them, defaults included, for rewrites to read. Dropped after
  // the rewrites.
  Attributes attributes;
  std::vector<std::shared_ptr<Subgraph>> subgraphs;
  // The names of the rewrite rules that shaped the node, for profiles. They are string literals.
  std::vector<std::string_view> rewrites;

  // The operator downcast to T; null if it is not a T.
  template <typename T>
  const T* As() const {
    return dynamic_cast<const T*>(op.get());
  }
};

// Each value is a graph input, a constant (its info holds the content, and no node computes it), or
// the output of exactly one node. A value may be a graph output several times, and graph outputs
// are known by position, so a rewrite may put another value in the place of one.
struct Graph {
  // References stay valid as values are added.
  std::deque<ValueInfo> values;
  // In topological order.
  std::vector<Node> nodes;
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;
  // The next unused dimension symbol. Symbols count down, and each subgraph has its own.
  int64_t next_symbol = kUnknown - 1;

  ValueId AddValue(ValueInfo info = {});
  ValueId AddConstant(const Tensor& tensor);

  // Sets the infos of the node's outputs from those of its inputs. Sizes that remain unknown get
  // new symbols, so that later nodes can tell when they are equal.
  absl::Status Infer(const Node& node);

  // Indexed by ValueId: the number of node inputs and graph outputs that read the value.
  std::vector<int32_t> CountReaders() const;
  // Indexed by ValueId: whether a graph output depends on the value.
  std::vector<bool> NeededValues() const;

  // Drops the nodes that no graph output needs, and frees the constants that nothing reads.
  void RemoveUnused();
};

// The infos of a node's inputs and outputs, gathered from a table that is indexed by ValueId.
class NodeOperands {
 public:
  NodeOperands() = default;
  template <typename Table>
  NodeOperands(const Node& node, Table& table) {
    for (const ValueId id : node.inputs) inputs.push_back(id == kNoValue ? nullptr : &table[id]);
    for (const ValueId id : node.outputs) outputs.push_back(id == kNoValue ? nullptr : &table[id]);
  }

  NodeInfo info() const { return {inputs, outputs}; }

  // Absent operands are ignored.
  bool inputs_are_constant() const;
  bool outputs_are_constant() const;
  bool outputs_are_static() const;
  bool all_are_static() const;

  absl::InlinedVector<const ValueInfo*, 6> inputs;
  absl::InlinedVector<ValueInfo*, 2> outputs;
};

// Adds the node's place, and the types of its inputs, to an error from its Infer.
absl::Status AtNode(const Node& node, const NodeInfo& operands, const absl::Status& fault);
// "; the inputs are float32[2,3] and int64[1]", or an empty string for a node without inputs.
std::string DescribeInputs(const NodeInfo& operands);

// Gives each unknown size of a tensor a new symbol, counting `next_symbol` down.
void NameUnknownSizes(ValueInfo& info, int64_t& next_symbol);

// True if the two can never have the same shape.
bool ShapesContradict(const ValueInfo& a, const ValueInfo& b);

}  // namespace onnxd
