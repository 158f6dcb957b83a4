#include "engine/import/nodes/node_order.h"

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "engine/base/text.h"

namespace onnxd {
namespace {

// The names that a node takes from the graph that contains it, or from those around it.
void CollectReads(const onnx::NodeProto& node, std::vector<std::string_view>& reads) {
  reads.insert(reads.end(), node.input().begin(), node.input().end());
  for (const onnx::AttributeProto& attribute : node.attribute()) {
    if (!attribute.has_g()) continue;
    const onnx::GraphProto& graph = attribute.g();
    absl::flat_hash_set<std::string_view> own;
    std::vector<std::string_view> inner;
    for (const auto& input : graph.input()) own.insert(input.name());
    for (const auto& tensor : graph.initializer()) own.insert(tensor.name());
    for (const auto& tensor : graph.sparse_initializer()) own.insert(tensor.values().name());
    for (const auto& output : graph.output()) inner.push_back(output.name());
    for (const onnx::NodeProto& inner_node : graph.node()) {
      own.insert(inner_node.output().begin(), inner_node.output().end());
      CollectReads(inner_node, inner);
    }
    for (const std::string_view name : inner) {
      if (own.insert(name).second) reads.push_back(name);
    }
  }
}

}  // namespace

std::vector<int> OrderNodes(const NodeList& nodes, const std::function<Place(int)>& place_of,
                            FindingLog& log, std::vector<std::string>& cut_values) {
  absl::flat_hash_map<std::string_view, int> producers;
  producers.reserve(nodes.size());
  for (int index = 0; index < nodes.size(); ++index) {
    for (const std::string& name : nodes[index].output()) {
      if (!name.empty()) producers.try_emplace(name, index);
    }
  }

  // Depth first, on a stack of our own, since a chain may be a million nodes long.
  enum class State : uint8_t { kNew, kOpen, kListed };
  struct Visit {
    int index;
    std::vector<std::string_view> reads;
  };
  std::vector<State> states(nodes.size());
  std::vector<Visit> stack;
  std::vector<int> order;
  const auto open = [&](int index) {
    states[index] = State::kOpen;
    stack.push_back({index, {}});
    CollectReads(nodes[index], stack.back().reads);
    std::ranges::reverse(stack.back().reads);
  };
  std::optional<std::pair<int, std::string_view>> first_early_read;
  for (int start = 0; start < nodes.size(); ++start) {
    if (states[start] == State::kNew) open(start);
    while (!stack.empty()) {
      Visit& visit = stack.back();
      if (visit.reads.empty()) {
        states[visit.index] = State::kListed;
        order.push_back(visit.index);
        stack.pop_back();
        continue;
      }
      const std::string_view name = visit.reads.back();
      visit.reads.pop_back();
      const auto producer = producers.find(name);
      if (producer == producers.end() || states[producer->second] == State::kListed) continue;
      if (states[producer->second] == State::kOpen) {
        log.Error("graph-cycle", place_of(visit.index),
                  absl::StrCat("it reads ", Quoted(name), ", which depends on its own result"));
        cut_values.emplace_back(name);
        continue;
      }
      if (!first_early_read) first_early_read = {visit.index, name};
      open(producer->second);
    }
  }
  if (first_early_read && cut_values.empty()) {
    log.Warn("nodes-unsorted", place_of(first_early_read->first),
             absl::StrCat("it reads ", Quoted(first_early_read->second),
                          ", which a later node computes"),
             "The nodes are put in order");
  }
  return order;
}

}  // namespace onnxd
