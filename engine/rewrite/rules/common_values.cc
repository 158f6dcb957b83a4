#include "engine/rewrite/rules/passes.h"

#include <algorithm>
#include <memory_resource>
#include <optional>
#include <string>

#include "absl/container/flat_hash_map.h"

namespace onnxd {
namespace {

// A serialized form that is equal only for equal contents. Each list is preceded by its length.
class Key {
 public:
  template <typename T>
    requires std::is_arithmetic_v<T> || std::is_enum_v<T>
  void Add(T number) {
    bytes_.append(reinterpret_cast<const char*>(&number), sizeof(number));
  }
  template <std::ranges::sized_range Range>
  void Add(const Range& items) {
    Add(std::ranges::size(items));
    for (const auto& item : items) Add(item);
  }
  void Add(const Tensor& tensor) {
    if (tensor.dtype() == DType::kString || tensor.size() > ValueInfo::kMaxSizes) {
      comparable_ = false;
      return;
    }
    Add(tensor.dtype());
    Add(tensor.shape());
    bytes_.append(tensor.data<char>(), tensor.byte_size());
  }
  void Add(const ValueInfo& /*type*/) { comparable_ = false; }

  std::optional<std::string> Take() {
    return comparable_ ? std::optional(std::move(bytes_)) : std::nullopt;
  }

 private:
  std::string bytes_;
  bool comparable_ = true;
};

std::optional<std::string> ConstantKey(const ValueInfo& info) {
  if (!info.constant) return std::nullopt;
  Key key;
  key.Add(info.constant);
  return key.Take();
}

std::optional<std::string> ShapeKey(const ValueInfo& info) {
  if (!info.is_tensor() || !info.has_rank || std::ranges::count(info.shape, kUnknown) > 0) {
    return std::nullopt;
  }
  Key key;
  key.Add(info.shape);
  return key.Take();
}

std::optional<std::string> SizesKey(const ValueInfo& info) {
  if (!info.elements) return std::nullopt;
  Key key;
  key.Add(info.dtype);
  key.Add(info.shape);
  for (const ValueInfo::Element& element : *info.elements) {
    if (!element.known && element.value == kUnknown) return std::nullopt;
    key.Add(element.value);
    key.Add(element.known);
  }
  return key.Take();
}

std::optional<std::string> NodeKey(const Node& node, const Graph& graph) {
  // Operators of other domains, such as tree ensembles, have attributes too large to compare.
  if (!node.domain.empty() || !node.subgraphs.empty() || node.op->folding() == Folding::kNever) {
    return std::nullopt;
  }
  Key key;
  key.Add(node.op_type);
  key.Add(node.version);
  key.Add(node.inputs);
  key.Add(node.outputs.size());
  for (const ValueId output : node.outputs) {
    key.Add(output == kNoValue ? DType::kUndefined : graph.values[output].dtype);
  }
  for (const auto& [name, attribute] : node.attributes) {
    key.Add(name);
    key.Add(attribute.index());
    std::visit([&key](const auto& content) { key.Add(content); }, attribute);
  }
  return key.Take();
}

// Maps each key to the first value or node that had it.
class FirstByKey {
 public:
  explicit FirstByKey(size_t expected = 0) { firsts_.reserve(expected); }

  int32_t Of(const std::optional<std::string>& key, int32_t number) {
    if (!key) return number;
    if (const auto found = firsts_.find(*key); found != firsts_.end()) return found->second;
    auto* const kept = static_cast<char*>(keys_.allocate(key->size(), 1));
    firsts_.emplace(std::string_view(kept, key->copy(kept, key->size())), number);
    return number;
  }

 private:
  // Allocated in a few blocks: a string for each node of a large graph would fragment the heap.
  std::pmr::monotonic_buffer_resource keys_;
  absl::flat_hash_map<std::string_view, int32_t> firsts_;
};

}  // namespace

void MergeCommonValues(Graph& graph, std::span<const std::string_view> only_types) {
  FirstByKey constants;
  FirstByKey shapes;
  FirstByKey sizes;
  FirstByKey nodes(graph.nodes.size());
  std::vector<ValueId> merged(graph.values.size());
  for (ValueId id = 0; id < std::ssize(merged); ++id) {
    merged[id] = constants.Of(ConstantKey(graph.values[id]), id);
  }
  const auto first_of_shape = [&](ValueId id) { return shapes.Of(ShapeKey(graph.values[id]), id); };
  for (const ValueId input : graph.inputs) first_of_shape(input);

  for (int32_t index = 0; index < std::ssize(graph.nodes); ++index) {
    Node& node = graph.nodes[index];
    for (ValueId& input : node.inputs) {
      if (input != kNoValue) input = merged[input];
    }
    if (node.op_type == "Shape" && node.domain.empty()) {
      node.inputs[0] = first_of_shape(node.inputs[0]);
    }
    const bool comparable = only_types.empty() || std::ranges::count(only_types, node.op_type) > 0;
    const Node& first = comparable ? graph.nodes[nodes.Of(NodeKey(node, graph), index)] : node;
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      const ValueId output = node.outputs[i];
      if (output == kNoValue) continue;
      merged[output] = &first != &node ? merged[first.outputs[i]]
                                       : sizes.Of(SizesKey(graph.values[output]), output);
      if (merged[output] == output) first_of_shape(output);
    }
  }
  for (ValueId& output : graph.outputs) output = merged[output];
  graph.RemoveUnused();
}

}  // namespace onnxd
