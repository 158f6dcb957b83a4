// A graph that is being rewritten, with an index of each value's producer and consumers.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "engine/graph/graph.h"

namespace onnxd {

// True for a node of that type. A type of another domain is spelled "com.microsoft.Gelu". The nodes
// of old opsets that align their operands by an `axis` attribute match no type, so that a rule
// may take "Add" to mean NumPy's broadcasting.
bool IsOp(const Node& node, std::string_view type);

// The editor owns the graph's nodes while it lives, and its destructor puts them back in
// topological order. Node pointers stay valid until then. A change costs time in proportion to what
// it touches. Queries accept kNoValue.
class GraphEditor {
 public:
  explicit GraphEditor(Graph& graph);
  GraphEditor(const GraphEditor&) = delete;
  GraphEditor& operator=(const GraphEditor&) = delete;
  ~GraphEditor();

  // Use only the graph's values: its node list is out of date until the editor is destroyed.
  Graph& graph() { return graph_; }
  const Graph& graph() const { return graph_; }

  // Whether the graph had float16 or bfloat16 values, even if they have since been upcast.
  bool has_half_values() const { return has_half_values_; }

  const ValueInfo& info(ValueId value) const;
  // Null unless the value is a constant.
  const Tensor* constant(ValueId value) const;
  // The number in a constant of one element, of any rank.
  std::optional<double> Scalar(ValueId value) const;

  // Null for a graph input or a constant, or if the node is not of the given type.
  const Node* Producer(ValueId value) const;
  const Node* Producer(ValueId value, std::string_view type) const;
  // Null unless exactly one input of one node reads the value, and the value is not a graph output.
  const Node* SoleConsumer(ValueId value) const;
  // The number of node inputs and graph outputs that read the value.
  int64_t UseCount(ValueId value) const;

  // Nodes are numbered in the graph's order, and then in the order in which they were inserted.
  int64_t node_count() const { return std::ssize(graph_.nodes) + std::ssize(inserted_); }
  // Null once the node has been removed.
  const Node* node(int64_t index) const;

  // Rules make these changes through a GraphPatch.

  // The node will run where node `near` would, or sooner if its outputs are needed sooner.
  void Insert(Node node, int64_t near);
  // Whatever reads `from` reads `to` instead. `to` must not depend on `from`.
  void Redirect(ValueId from, ValueId to);
  // If nothing reads the value, frees its constant or removes its node, and then releases that
  // node's inputs. Returns the Node::rewrites of the removed nodes.
  std::vector<std::string_view> Release(ValueId value);
  // Adds to Node::rewrites, leaving out the rules that it already lists.
  void RecordRewrites(int64_t node, std::span<const std::string_view> rules);
  // The number of a node that reads the value, if there is one.
  std::optional<int64_t> AnyConsumer(ValueId value) const;

 private:
  static constexpr int32_t kNone = -1;

  struct Inserted {
    Node node;
    // The index of the original node that this node follows.
    int64_t position;
  };
  // An input of a node or, if `node` is kNone, an index into the graph's outputs.
  struct Use {
    int32_t node;
    int32_t input;
    int32_t next = kNone;
  };
  struct Links {
    int32_t producer = kNone;
    int32_t use_count = 0;
    // The head of a linked list in `uses_`. Uses by removed nodes stay in it, but are not counted.
    int32_t first_use = kNone;
  };

  const Links& links(ValueId value) const;
  // A removed node has no operator.
  Node& At(int64_t index);
  void Link(int32_t index);
  void AddUse(ValueId value, Use use);
  void RestoreOrder();

  Graph& graph_;
  std::deque<Inserted> inserted_;
  std::vector<Links> links_;
  std::vector<Use> uses_;
  int64_t removed_count_ = 0;
  bool changed_ = false;
  bool has_half_values_ = false;
};

}  // namespace onnxd
