#include "engine/rewrite/graph_editor.h"

#include <algorithm>
#include <utility>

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
  has_half_values_ = std::ranges::any_of(graph.values, [](const ValueInfo& value) {
    return value.dtype == DType::kFloat16 || value.dtype == DType::kBFloat16;
  });
  uses_.reserve(2 * graph.nodes.size());
  for (int32_t i = 0; i < std::ssize(graph.nodes); ++i) Link(i);
  for (int32_t i = 0; i < std::ssize(graph.outputs); ++i) AddUse(graph.outputs[i], {kNone, i});
}

GraphEditor::~GraphEditor() {
  if (changed_) RestoreOrder();
}

// A depth-first search with an explicit stack, because a long chain would overflow the call stack.
void GraphEditor::RestoreOrder() {
  std::vector<Node> ordered;
  ordered.reserve(node_count() - removed_count_);
  std::vector<bool> seen(node_count());
  std::vector<Use> stack;
  const auto open = [&](int32_t index) {
    if (index == kNone || seen[index] || node(index) == nullptr) return;
    seen[index] = true;
    stack.push_back({index, 0});
  };
  const auto list = [&](int64_t index) {
    open(static_cast<int32_t>(index));
    while (!stack.empty()) {
      Node& top = At(stack.back().node);
      if (stack.back().input < std::ssize(top.inputs)) {
        open(links(top.inputs[stack.back().input++]).producer);
      } else {
        ordered.push_back(std::move(top));
        stack.pop_back();
      }
    }
  };
  const int64_t originals = std::ssize(graph_.nodes);
  int64_t next = 0;
  for (int64_t position = 0; position < originals; ++position) {
    list(position);
    while (next < std::ssize(inserted_) && inserted_[next].position <= position)
      list(originals + next++);
  }
  graph_.nodes = std::move(ordered);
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

Node& GraphEditor::At(int64_t index) {
  const int64_t originals = std::ssize(graph_.nodes);
  return index < originals ? graph_.nodes[index] : inserted_[index - originals].node;
}

const Node* GraphEditor::node(int64_t index) const {
  if (index == kNone) return nullptr;
  const Node& found = const_cast<GraphEditor*>(this)->At(index);
  return found.op != nullptr ? &found : nullptr;
}

const Node* GraphEditor::Producer(ValueId value) const { return node(links(value).producer); }

const Node* GraphEditor::Producer(ValueId value, std::string_view type) const {
  const Node* producer = Producer(value);
  return producer != nullptr && IsOp(*producer, type) ? producer : nullptr;
}

const Node* GraphEditor::SoleConsumer(ValueId value) const {
  return UseCount(value) == 1 ? node(AnyConsumer(value).value_or(kNone)) : nullptr;
}

std::optional<int64_t> GraphEditor::AnyConsumer(ValueId value) const {
  for (int32_t use = links(value).first_use; use != kNone; use = uses_[use].next) {
    if (node(uses_[use].node) != nullptr) return uses_[use].node;
  }
  return std::nullopt;
}

void GraphEditor::RecordRewrites(int64_t node, std::span<const std::string_view> rules) {
  std::vector<std::string_view>& recorded = At(node).rewrites;
  for (const std::string_view rule : rules) {
    if (std::ranges::count(recorded, rule) == 0) recorded.push_back(rule);
  }
}

int64_t GraphEditor::UseCount(ValueId value) const { return links(value).use_count; }

void GraphEditor::AddUse(ValueId value, Use use) {
  use.next = std::exchange(links_[value].first_use, static_cast<int32_t>(uses_.size()));
  uses_.push_back(use);
  ++links_[value].use_count;
}

void GraphEditor::Link(int32_t index) {
  const Node& linked = At(index);
  for (int32_t i = 0; i < std::ssize(linked.inputs); ++i) {
    if (linked.inputs[i] != kNoValue) AddUse(linked.inputs[i], {index, i});
  }
  for (const ValueId output : linked.outputs) {
    if (output != kNoValue) links_[output].producer = index;
  }
}

void GraphEditor::Insert(Node node, int64_t near) {
  changed_ = true;
  links_.resize(graph_.values.size());
  const int64_t originals = std::ssize(graph_.nodes);
  inserted_.push_back(
      {std::move(node), near < originals ? near : inserted_[near - originals].position});
  Link(static_cast<int32_t>(node_count() - 1));
}

void GraphEditor::Redirect(ValueId from, ValueId to) {
  if (from == to) return;
  changed_ = true;
  links_.resize(graph_.values.size());
  Links& source = links_[from];
  Links& target = links_[to];
  while (source.first_use != kNone) {
    Use& use = uses_[source.first_use];
    const int32_t moved = std::exchange(source.first_use, use.next);
    if (use.node != kNone && node(use.node) == nullptr) continue;
    (use.node == kNone ? graph_.outputs[use.input] : At(use.node).inputs[use.input]) = to;
    use.next = std::exchange(target.first_use, moved);
  }
  target.use_count += std::exchange(source.use_count, 0);
}

std::vector<std::string_view> GraphEditor::Release(ValueId value) {
  std::vector<std::string_view> rewrites;
  ValueIds pending = {value};
  const auto is_used = [this](ValueId id) { return UseCount(id) > 0; };
  while (!pending.empty()) {
    const ValueId next = pending.back();
    pending.pop_back();
    if (next == kNoValue || is_used(next)) continue;
    graph_.values[next].constant = Tensor();
    const Node* producer = Producer(next);
    if (producer == nullptr || std::ranges::any_of(producer->outputs, is_used)) continue;
    Node& removed = At(links(next).producer);
    for (const ValueId input : removed.inputs) {
      if (input == kNoValue) continue;
      --links_[input].use_count;
      pending.push_back(input);
    }
    rewrites.insert(rewrites.begin(), removed.rewrites.begin(), removed.rewrites.end());
    // An attribute may hold weights too.
    removed.op = nullptr;
    removed.attributes.clear();
    ++removed_count_;
    changed_ = true;
  }
  return rewrites;
}

}  // namespace onnxd
