// A graph that is being rewritten: who computes and who reads each value, kept true as it changes.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string_view>
#include <vector>

#include "engine/graph/graph.h"

namespace onnxd {

// True for a node of that type. A type of another domain is spelled "com.microsoft.Gelu". The nodes
// of old opsets that align their operands by an `axis` attribute are of no type, so that a rule
// may take "Add" to mean NumPy's broadcasting.
bool IsOp(const Node& node, std::string_view type);

// Holds the graph's nodes while it lives, and then puts them back in order. Node pointers stay
// valid until then. Every change costs time in proportion to what it touches. Queries accept
// kNoValue.
class GraphEditor {
 public:
  explicit GraphEditor(Graph& graph);
  GraphEditor(const GraphEditor&) = delete;
  GraphEditor& operator=(const GraphEditor&) = delete;
  ~GraphEditor();

  // For its values. Its nodes and outputs are not current.
  Graph& graph() { return graph_; }

  const ValueInfo& info(ValueId value) const;
  // Null unless the value is a constant.
  const Tensor* constant(ValueId value) const;
  // The number in a constant of one element, of any rank.
  std::optional<double> Scalar(ValueId value) const;

  // Null for a graph input or a constant, or if the node is not of the given type.
  const Node* Producer(ValueId value) const;
  const Node* Producer(ValueId value, std::string_view type) const;
  // A node appears once for each of its inputs that is this value.
  std::vector<const Node*> Consumers(ValueId value) const;
  // Null unless exactly one input of one node reads the value, and it is no graph output.
  const Node* SoleConsumer(ValueId value) const;
  const Node* SoleConsumer(ValueId value, std::string_view type) const;
  // Node inputs and graph outputs.
  int64_t UseCount(ValueId value) const;
  bool IsGraphOutput(ValueId value) const;

  // Nodes are numbered in the graph's order, and then in the order in which they were inserted.
  int64_t node_count() const { return std::ssize(entries_); }
  // Null once the node has been removed.
  const Node* node(int64_t index) const;

  // Rules make these changes through a GraphPatch.

  // The node will run where node `near` would, or sooner if its outputs are needed sooner.
  void Insert(Node node, int64_t near);
  // Whatever reads `from` reads `to` instead. `to` must not depend on `from`.
  void Redirect(ValueId from, ValueId to);
  // If nothing reads the value: frees its constant or removes its node, and so on upwards.
  void Release(ValueId value);

 private:
  struct Entry {
    Node node;
    int64_t position;
    bool removed = false;
  };
  struct Use {
    int32_t node;
    int32_t input;
  };
  struct Links {
    int32_t producer = -1;
    int32_t readers = 0;
    // Places in the graph's outputs.
    std::vector<int32_t> outputs;
    // Those of removed nodes linger, but never outnumber the others.
    std::vector<Use> uses;
  };

  const Links& links(ValueId value) const;
  void Link(Node node, int64_t position);
  void DropReader(ValueId value);

  Graph& graph_;
  std::deque<Entry> entries_;
  std::vector<Links> links_;
};

}  // namespace onnxd
