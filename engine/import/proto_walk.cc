#include "engine/import/proto_walk.h"

#include "absl/strings/str_cat.h"
#include "engine/base/text.h"
#include "engine/import/nodes/node_order.h"
#include "engine/import/places.h"

namespace onnxd {
namespace {

void WalkGraph(onnx::GraphProto& graph, const Place& place, const ProtoVisitor& visitor);

void WalkAttribute(onnx::AttributeProto& attribute, const std::string& name, const Place& place,
                   const ProtoVisitor& visitor) {
  if (attribute.has_g()) WalkGraph(*attribute.mutable_g(), place.Part("", "g"), visitor);
  if (attribute.has_t() && visitor.tensor) {
    visitor.tensor(name, *attribute.mutable_t(), place.Part("", "t"));
  }
  if (attribute.has_sparse_tensor() && visitor.sparse_tensor) {
    visitor.sparse_tensor(name, *attribute.mutable_sparse_tensor(),
                          place.Part("", "sparse_tensor"));
  }
}

void WalkNodes(NodeList& nodes, const Place& owner, const ProtoVisitor& visitor) {
  for (int index = 0; index < nodes.size(); ++index) {
    onnx::NodeProto& node = nodes[index];
    if (visitor.node) visitor.node(node);
    const bool is_constant = node.op_type() == "Constant" && node.output_size() > 0;
    for (int i = 0; i < node.attribute_size(); ++i) {
      onnx::AttributeProto& attribute = *node.mutable_attribute(i);
      const bool is_literal = is_constant && attribute.name().starts_with("value_") &&
                              attribute.ref_attr_name().empty() && visitor.literal;
      if (!is_literal && !attribute.has_g() && !attribute.has_t() &&
          !attribute.has_sparse_tensor()) {
        continue;
      }
      const std::string& label =
          node.name().empty() && node.output_size() > 0 ? node.output(0) : node.name();
      // A long label is not copied whole for each of what may be many attributes.
      constexpr size_t kLongestLabel = 1024;
      const std::string member = label.substr(0, kLongestLabel) + "." + attribute.name();
      const std::string& name = is_constant ? node.output(0) : member;
      const Place place = AttributePlace(
          owner.Part(absl::StrCat("node ", index, " ", Quoted(label)), "node", index), node, i);
      is_literal ? visitor.literal(name, attribute, place)
                 : WalkAttribute(attribute, name, place, visitor);
    }
  }
}

void WalkGraph(onnx::GraphProto& graph, const Place& place, const ProtoVisitor& visitor) {
  for (int i = 0; visitor.tensor && i < graph.initializer_size(); ++i) {
    const std::string name = graph.initializer(i).name();
    visitor.tensor(name, *graph.mutable_initializer(i), ValuePlace(place, "initializer", name, i));
  }
  for (int i = 0; visitor.sparse_tensor && i < graph.sparse_initializer_size(); ++i) {
    const std::string name = graph.sparse_initializer(i).values().name();
    visitor.sparse_tensor(name, *graph.mutable_sparse_initializer(i),
                          ValuePlace(place, "sparse_initializer", name, i));
  }
  WalkNodes(*graph.mutable_node(), place, visitor);
}

}  // namespace

void WalkModel(onnx::ModelProto& model, const ProtoVisitor& visitor) {
  WalkGraph(*model.mutable_graph(), {"", "graph"}, visitor);
  for (int index = 0; index < model.functions_size(); ++index) {
    onnx::FunctionProto& function = *model.mutable_functions(index);
    const Place place = FunctionPlace(function, index);
    for (int i = 0; i < function.attribute_proto_size(); ++i) {
      onnx::AttributeProto& attribute = *function.mutable_attribute_proto(i);
      WalkAttribute(attribute, function.name() + "." + attribute.name(),
                    place.Part("attribute " + Quoted(attribute.name()), "attribute_proto", i),
                    visitor);
    }
    WalkNodes(*function.mutable_node(), place, visitor);
  }
}

}  // namespace onnxd
