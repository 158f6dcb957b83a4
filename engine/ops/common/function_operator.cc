#include "engine/ops/common/function_operator.h"

#include "absl/strings/str_join.h"

namespace onnxd {

void FunctionBody::Constant(std::string_view name, absl::StatusOr<Tensor> tensor) {
  status_.Update(tensor.status());
  if (tensor.ok()) constants_.emplace_back(name, *std::move(tensor));
}

void FunctionBody::Float(std::string_view name, float value) {
  Constant(name, Tensor::Scalar(value));
}

void FunctionBody::Ints(std::string_view name, Dims values) {
  Constant(name, Tensor::Vector(values));
}

void FunctionBody::Ints(std::string_view name, std::initializer_list<int64_t> values) {
  Ints(name, Dims(values.begin(), values.size()));
}

OperatorOr FunctionBody::Finish() && {
  RETURN_IF_ERROR(status_);
  return std::make_shared<FunctionOperator>(
      absl::StrFormat(R"(<opset_import: ["" : %d, "%s" : 1]> body %s { %s })", kOpset,
                      kMicrosoftDomain, signature_, nodes_),
      std::move(constants_));
}

absl::Status FunctionOperator::Infer(InferContext& /*ctx*/) const {
  return absl::InternalError("a function body must be expanded by the importer");
}

// Never called, since Infer always fails.
Kernel FunctionOperator::Prepare(const PrepareContext& /*ctx*/) const { return {}; }

bool HasRefusedInput(const NodeInfo& node) {
  for (int i = 0; i < node.num_inputs(); ++i) {
    if (node.has_input(i) && node.input(i).dtype == DType::kUndefined) return true;
  }
  return false;
}

std::string ForwardAttributes(NodeReader& node, std::string_view type,
                              std::initializer_list<std::string_view> names) {
  return absl::StrJoin(names, ", ", [&](std::string* text, std::string_view name) {
    // The node that receives the attribute checks it.
    node.Ignore(name);
    absl::StrAppendFormat(text, "%s: %s = @%s", name, type, name);
  });
}

std::string TransposeNode(std::string_view to, std::string_view from, Dims permutation) {
  return absl::StrFormat("%s = Transpose <perm = [%s]> (%s)", to, absl::StrJoin(permutation, ", "),
                         from);
}

}  // namespace onnxd
