#include "engine/import/description.h"

#include <onnx/onnx_pb.h>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "engine/import/importer.h"

namespace onnxd {
namespace {

using Dimension = ValueDescription::Dimension;

std::string OnnxElementName(int type) {
  return absl::AsciiStrToLower(onnx::TensorProto::DataType_Name(type));
}

std::string OnnxMapName(int key, int value) {
  return absl::StrCat("map(", OnnxElementName(key), ",tensor(", OnnxElementName(value), "))");
}

std::string OnnxTypeName(const ValueSpec& spec) {
  const auto element = static_cast<int>(spec.dtype);
  if (spec.class_labels) {
    const auto key = static_cast<int>(spec.class_labels.dtype());
    return absl::StrCat("seq(", OnnxMapName(key, element), ")");
  }
  std::string name = absl::StrCat("tensor(", OnnxElementName(element), ")");
  if (spec.kind == ValueKind::kSequence) name = absl::StrCat("seq(", name, ")");
  return spec.optional && !spec.has_default ? absl::StrCat("optional(", name, ")") : name;
}

// A size comes before a name, and what the file declares before what was inferred.
ValueDescription DescribeDeclared(const onnx::ValueInfoProto& declaration, const ValueSpec& spec) {
  ValueDescription value = {spec.name, OnnxTypeName(spec)};
  if (spec.kind == ValueKind::kSequence || spec.class_labels) return value;
  const onnx::TypeProto& type = declaration.type();
  const auto& dims = (type.has_optional_type() ? type.optional_type().elem_type() : type)
                         .tensor_type()
                         .shape()
                         .dim();
  value.shape.resize(spec.shape.size());
  const bool is_declared = dims.size() == std::ssize(spec.shape);
  for (int axis = 0; axis < std::ssize(spec.shape); ++axis) {
    if (IsKnown(spec.shape[axis])) {
      value.shape[axis] = spec.shape[axis];
    } else if (is_declared && dims[axis].has_dim_value() && dims[axis].dim_value() >= 0) {
      value.shape[axis] = dims[axis].dim_value();
    } else if (is_declared && !dims[axis].dim_param().empty()) {
      value.shape[axis] = dims[axis].dim_param();
    }
  }
  return value;
}

void DescribeDeclaredInputs(const onnx::GraphProto& graph, const ModelSummary& summary,
                            ModelDescription& description) {
  absl::flat_hash_map<std::string_view, const ValueSpec*> specs;
  for (const ValueSpec& spec : summary.inputs) specs[spec.name] = &spec;
  for (const onnx::ValueInfoProto& input : graph.input()) {
    if (input.type().has_map_type()) {
      const onnx::TypeProto::Map& map = input.type().map_type();
      description.inputs.push_back(
          {input.name(), OnnxMapName(map.key_type(), map.value_type().tensor_type().elem_type())});
    } else if (const auto found = specs.find(input.name()); found != specs.end()) {
      (found->second->has_default ? description.overridable_initializers : description.inputs)
          .push_back(DescribeDeclared(input, *found->second));
    }
  }
}

// An output's dimension that has no name takes that of the input dimension which it follows.
void DescribeDeclaredOutputs(const onnx::GraphProto& graph, const ImportedModel& model,
                             ModelDescription& description) {
  const ModelSummary& summary = model.report.summary;
  absl::flat_hash_map<int64_t, std::string> symbol_names;
  for (size_t i = 0; i < model.feeds.size(); ++i) {
    const ValueInfo& info = model.graph.values[model.graph.inputs[i]];
    const std::vector<std::string>& names = summary.inputs[model.feeds[i].spec].dim_names;
    for (int axis = 0; axis < info.rank(); ++axis) {
      if (!names[axis].empty()) symbol_names[info.dim(axis)] = names[axis];
    }
  }
  for (int i = 0; i < graph.output_size(); ++i) {
    std::vector<Dimension>& shape =
        description.outputs.emplace_back(DescribeDeclared(graph.output(i), summary.outputs[i]))
            .shape;
    const ValueInfo& info = model.graph.values[model.graph.outputs[i]];
    for (int axis = 0; info.rank() == std::ssize(shape) && axis < info.rank(); ++axis) {
      const auto name = symbol_names.find(info.dim(axis));
      if (name != symbol_names.end() && shape[axis] == Dimension()) shape[axis] = name->second;
    }
  }
}

}  // namespace

ModelDescription DescribeModel(const onnx::ModelProto& proto, const ImportedModel& model) {
  ModelDescription description = {.producer_name = proto.producer_name(),
                                  .domain = proto.domain(),
                                  .doc_string = proto.doc_string(),
                                  .graph_name = proto.graph().name(),
                                  .graph_doc_string = proto.graph().doc_string()};
  if (proto.has_model_version()) description.version = proto.model_version();
  for (const auto& entry : proto.metadata_props())
    description.metadata[entry.key()] = entry.value();
  DescribeDeclaredInputs(proto.graph(), model.report.summary, description);
  DescribeDeclaredOutputs(proto.graph(), model, description);
  return description;
}

}  // namespace onnxd
