#include "engine/import/places.h"

#include "absl/strings/str_cat.h"
#include "engine/base/text.h"

namespace onnxd {

Place ValuePlace(const Place& graph, std::string_view field, std::string_view name, int index) {
  const std::string_view noun = field == "sparse_initializer" ? "sparse initializer" : field;
  return graph.Part(absl::StrCat(noun, " ", Quoted(name)), field, index);
}

Place FunctionPlace(const onnx::FunctionProto& function, int index) {
  return Place().Part("function " + Quoted(function.name()), "functions", index);
}

Place NodePlace(const Place& owner, const onnx::NodeProto& node, int index, const Opsets& opsets) {
  std::string text = absl::StrCat("node ", index);
  if (!node.name().empty()) absl::StrAppend(&text, " ", Quoted(node.name()));
  const std::string_view domain = CanonicalDomain(node.domain());
  absl::StrAppend(&text, " (", Printable(domain.substr(0, 100)), domain.empty() ? "" : ".",
                  Printable(node.op_type().substr(0, 100)));
  if (const auto opset = opsets.find(domain); opset != opsets.end()) {
    absl::StrAppend(&text, ", opset ", opset->second);
  }
  // Without a name of its own, a node is best known by what it computes.
  if (node.name().empty() && node.output_size() > 0) {
    absl::StrAppend(&text, ", output ", Quoted(node.output(0)));
  }
  return owner.Part(text + ")", "node", index);
}

Place AttributePlace(const Place& node_place, const onnx::NodeProto& node, int index) {
  return node_place.Part("attribute " + Quoted(node.attribute(index).name()), "attribute", index);
}

Place SubgraphPlace(const Place& node_place, const onnx::NodeProto& node, int index) {
  // Every node in the subgraph keeps a copy of the text, which for a million deeply nested nodes
  // would take tens of GB.
  constexpr size_t kLongest = 800;
  Place place =
      node_place.Part(node.attribute(index).name(), absl::StrCat("attribute[", index, "].g"));
  if (place.text.size() > kLongest) {
    place.text.replace(0, place.text.find(", ", place.text.size() - kLongest), "...");
  }
  return place;
}

}  // namespace onnxd
