// Visits every part of a model's proto, whether or not the model is valid.
#pragma once

#include <onnx/onnx_pb.h>

#include <functional>
#include <string>

#include "engine/import/finding_log.h"

namespace onnxd {

// A constant is named after its initializer, the Constant node's output, or its node and attribute.
struct ProtoVisitor {
  std::function<void(const onnx::NodeProto&)> node;
  std::function<void(const std::string& name, onnx::TensorProto&, const Place&)> tensor;
  std::function<void(const std::string& name, onnx::SparseTensorProto&, const Place&)>
      sparse_tensor;
  // A Constant node's value_int, value_floats and the like.
  std::function<void(const std::string& name, onnx::AttributeProto&, const Place&)> literal;
};

// Subgraphs and functions included. Members of the visitor that are not set are skipped.
void WalkModel(onnx::ModelProto& model, const ProtoVisitor& visitor);

}  // namespace onnxd
