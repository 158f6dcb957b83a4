#include "engine/ops/control/body.h"

#include "absl/container/flat_hash_set.h"
#include "engine/graph/inference.h"

namespace onnxd {

ValueInfo Body::General(int output) const {
  ValueInfo info = subgraph_->output(output).WithoutContent();
  for (int64_t& size : info.shape) size = std::max(size, kUnknown);
  return info;
}

absl::StatusOr<std::vector<ValueInfo>> Body::Infer(std::vector<ValueInfo> inputs,
                                                   const NodeInfo& node) const {
  for (int i = first_capture_; i < end_of_captures(); ++i) inputs.push_back(node.input(i));
  absl::flat_hash_set<int64_t> outer_symbols;
  for (size_t i = 0; i < inputs.size(); ++i) {
    inputs[i].optional = subgraph_->graph.values[subgraph_->graph.inputs[i]].optional;
    outer_symbols.insert(inputs[i].shape.begin(), inputs[i].shape.end());
  }
  ASSIGN_OR_RETURN(std::vector<ValueInfo> outputs, InferGraph(subgraph_->graph, inputs));
  for (ValueInfo& output : outputs) {
    output = output.WithoutContent();
    for (int64_t& size : output.shape) {
      if (!IsKnown(size) && !outer_symbols.contains(size)) size = kUnknown;
    }
  }
  return outputs;
}

Body::Runs::Runs(const Body& body, const RunContext& run)
    : session_(body.subgraph_->runner->Open(run.environment())) {
  captured_.reserve(body.subgraph_->captures);
  for (int i = body.first_capture_; i < body.end_of_captures(); ++i) {
    captured_.push_back(run.input_value(i));
  }
}

bool ControlFlow::IsAboutToRun(const NodeInfo& node) {
  for (int i = 0; i < node.num_inputs(); ++i) {
    if (node.has_input(i) && node.input(i).is_tensor() && !node.constant(i)) return false;
  }
  return true;
}

absl::StatusOr<int64_t> SingleValue(const Value& value, std::string_view what) {
  const Tensor& tensor = value.tensor();
  if (tensor.size() != 1) {
    return Invalid("%s must hold one element, but is %s", what, tensor.TypeString());
  }
  return tensor.IntAt(0);
}

ValueInfo AnyShape(const ValueInfo& info) {
  ValueInfo any = ValueInfo::Unranked(info.dtype, info.kind);
  any.optional = info.optional;
  return any;
}

}  // namespace onnxd
