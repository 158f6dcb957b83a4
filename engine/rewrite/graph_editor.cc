#include "engine/rewrite/graph_editor.h"

#include <algorithm>
#include <numeric>

namespace onnxd {

bool IsOp(const Node& node, std::string_view type) {
  if (!node.domain.empty()) {
    if (!type.starts_with(node.domain) || type.size() == node.domain.size()) return false;
    type.remove_prefix(node.domain.size() + 1);
  }
  if (type != node.op_type) return false;
  const auto* broadcast = FindAttribute<int64_t>(node.attributes, "broadcast");
  const bool aligns_by_axis = broadcast != nullptr && *broadcast != 0 &&
                              FindAttribute<int64_t>(node.attributes, "axis") != nullptr;
  return !aligns_by_axis;
}

GraphEditor::GraphEditor(Graph& graph) : graph_(graph), links_(graph.values.size()) {
  for (Node& node : graph.nodes) Link(std::move(node), node_count());
  graph.nodes.clear();
  for (int32_t i = 0; i < std::ssize(graph.outputs); ++i) {
    links_[graph.outputs[i]].outputs.push_back(i);
  }
}

GraphEditor::~GraphEditor() {
  std::vector<int32_t> order(entries_.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [this](int32_t i) { return entries_[i].position; });

  // Depth first, on a stack of our own, since a chain can be as long as the graph.
  std::vector<bool> seen(entries_.size());
  std::vector<Use> stack;
  const auto visit = [&](int32_t index) {
    if (index < 0 || seen[index] || entries_[index].removed) return;
    seen[index] = true;
    stack.push_back({index, 0});
  };
  for (const int32_t first : order) {
    visit(first);
    while (!stack.empty()) {
      Node& node = entries_[stack.back().node].node;
      if (stack.back().input < std::ssize(node.inputs)) {
        visit(links(node.inputs[stack.back().input++]).producer);
      } else {
        graph_.nodes.push_back(std::move(node));
        stack.pop_back();
      }
    }
  }
}

const ValueInfo& GraphEditor::info(ValueId value) const {
  static const ValueInfo nothing;
  return value == kNoValue ? nothing : graph_.values[value];
}

const Tensor* GraphEditor::constant(ValueId value) const {
  const Tensor& tensor = info(value).constant;
  return tensor ? &tensor : nullptr;
}

std::optional<double> GraphEditor::Scalar(ValueId value) const {
  using enum DType;
  constexpr DTypeSet kReadableFloats = {kFloat16, kBFloat16, kFloat32, kFloat64};
  const Tensor* tensor = constant(value);
  if (tensor == nullptr || tensor->size() != 1) return std::nullopt;
  if (!kReadableFloats.contains(tensor->dtype()) && !IsInteger(tensor->dtype()))
    return std::nullopt;
  return tensor->DoubleAt(0);
}

const GraphEditor::Links& GraphEditor::links(ValueId value) const {
  static const Links none;
  return value == kNoValue || value >= std::ssize(links_) ? none : links_[value];
}

const Node* GraphEditor::node(int64_t index) const {
  return index < 0 || entries_[index].removed ? nullptr : &entries_[index].node;
}

const Node* GraphEditor::Producer(ValueId value) const { return node(links(value).producer); }

const Node* GraphEditor::Producer(ValueId value, std::string_view type) const {
  const Node* producer = Producer(value);
  return producer != nullptr && IsOp(*producer, type) ? producer : nullptr;
}

std::vector<const Node*> GraphEditor::Consumers(ValueId value) const {
  std::vector<const Node*> consumers;
  for (const Use use : links(value).uses) {
    if (const Node* consumer = node(use.node)) consumers.push_back(consumer);
  }
  return consumers;
}

const Node* GraphEditor::SoleConsumer(ValueId value) const {
  return links(value).readers == 1 && !IsGraphOutput(value) ? Consumers(value).front() : nullptr;
}

const Node* GraphEditor::SoleConsumer(ValueId value, std::string_view type) const {
  const Node* consumer = SoleConsumer(value);
  return consumer != nullptr && IsOp(*consumer, type) ? consumer : nullptr;
}

int64_t GraphEditor::UseCount(ValueId value) const {
  return links(value).readers + std::ssize(links(value).outputs);
}

bool GraphEditor::IsGraphOutput(ValueId value) const { return !links(value).outputs.empty(); }

void GraphEditor::Link(Node node, int64_t position) {
  links_.resize(graph_.values.size());
  const auto index = static_cast<int32_t>(entries_.size());
  for (int32_t i = 0; i < std::ssize(node.inputs); ++i) {
    if (node.inputs[i] == kNoValue) continue;
    links_[node.inputs[i]].uses.push_back({index, i});
    ++links_[node.inputs[i]].readers;
  }
  for (const ValueId output : node.outputs) {
    if (output != kNoValue) links_[output].producer = index;
  }
  entries_.push_back({std::move(node), position});
}

void GraphEditor::Insert(Node node, int64_t near) {
  Link(std::move(node), entries_[near].position);
}

void GraphEditor::Redirect(ValueId from, ValueId to) {
  if (from == to) return;
  links_.resize(graph_.values.size());
  Links& source = links_[from];
  Links& target = links_[to];
  for (const Use use : std::exchange(source.uses, {})) {
    if (entries_[use.node].removed) continue;
    entries_[use.node].node.inputs[use.input] = to;
    target.uses.push_back(use);
  }
  target.readers += std::exchange(source.readers, 0);
  for (const int32_t place : std::exchange(source.outputs, {})) {
    graph_.outputs[place] = to;
    target.outputs.push_back(place);
  }
}

void GraphEditor::DropReader(ValueId value) {
  Links& read = links_[value];
  if (std::ssize(read.uses) > 2 * int64_t{--read.readers}) {
    std::erase_if(read.uses, [this](Use use) { return entries_[use.node].removed; });
  }
}

void GraphEditor::Release(ValueId value) {
  std::vector<ValueId> pending = {value};
  const auto is_used = [this](ValueId id) { return UseCount(id) > 0; };
  while (!pending.empty()) {
    const ValueId next = pending.back();
    pending.pop_back();
    if (next == kNoValue || is_used(next)) continue;
    graph_.values[next].constant = Tensor();
    const Node* producer = Producer(next);
    if (producer == nullptr || std::ranges::any_of(producer->outputs, is_used)) continue;
    Entry& entry = entries_[links(next).producer];
    entry.removed = true;
    for (const ValueId input : entry.node.inputs) {
      if (input == kNoValue) continue;
      DropReader(input);
      pending.push_back(input);
    }
    // An operator or an attribute may hold weights.
    entry.node.op = nullptr;
    entry.node.attributes.clear();
  }
}

}  // namespace onnxd
