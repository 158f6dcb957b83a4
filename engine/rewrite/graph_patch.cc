#include "engine/rewrite/graph_patch.h"

#include <algorithm>

namespace onnxd {
namespace {

bool MayBeTheSame(const ValueInfo& a, const ValueInfo& b) {
  if (a.kind != b.kind || a.optional != b.optional || a.dtype != b.dtype) return false;
  if (!a.has_rank || !b.has_rank) return true;
  return std::ranges::equal(a.shape, b.shape,
                            [](int64_t x, int64_t y) { return !SurelyDiffer(x, y); });
}

// Later nodes were inferred with the old value's symbols, so the new value takes them over.
void InheritSizes(const ValueInfo& old_info, ValueInfo& info) {
  if (!old_info.has_rank) return;
  if (!info.has_rank) info.shape = old_info.shape;
  info.has_rank = true;
  for (int axis = 0; axis < info.rank(); ++axis) {
    if (!IsKnown(info.shape[axis])) info.shape[axis] = old_info.shape[axis];
  }
}

}  // namespace

GraphPatch::GraphPatch(GraphEditor& editor, const OperatorRegistry& operators, int64_t root)
    : editor_(editor),
      operators_(operators),
      root_(root),
      first_new_value_(static_cast<ValueId>(editor.graph().values.size())) {}

GraphPatch::~GraphPatch() {
  if (!committed_) editor_.graph().values.resize(first_new_value_);
}

ValueId GraphPatch::Constant(const absl::StatusOr<Tensor>& tensor) {
  spoilt_ = spoilt_ || !tensor.ok();
  return spoilt_ ? kNoValue : editor_.graph().AddConstant(*tensor);
}

ValueId GraphPatch::Ints(Dims values) { return Constant(Tensor::Vector(values)); }

ValueId GraphPatch::Add(std::string_view op_type, OperatorPtr op, std::vector<ValueId> inputs) {
  return AddNode(
      {.op_type = std::string(op_type), .inputs = std::move(inputs), .op = std::move(op)})[0];
}

ValueId GraphPatch::AddOnnx(std::string_view op_type, std::vector<ValueId> inputs,
                            Attributes attributes) {
  return AddNode({.op_type = std::string(op_type),
                  .inputs = std::move(inputs),
                  .attributes = std::move(attributes)})[0];
}

std::vector<ValueId> GraphPatch::AddNode(Node node, int outputs) {
  node.outputs.clear();
  for (int i = 0; i < outputs; ++i) node.outputs.push_back(editor_.graph().AddValue());
  std::vector<ValueId> results = node.outputs;
  spoilt_ = spoilt_ || !Build(node).ok();
  if (spoilt_) std::ranges::fill(results, kNoValue);
  return results;
}

absl::Status GraphPatch::Build(Node& node) {
  Graph& graph = editor_.graph();
  if (node.place.empty()) node.place = editor_.node(root_)->place;
  if (node.op == nullptr) {
    const NodeOperands operands(node, graph.values);
    ASSIGN_OR_RETURN(node.op,
                     operators_.Make(node.domain, node.op_type, node.attributes, operands.info()));
    // Rules that tell the forms of an operator apart must see the newest.
    node.version = std::numeric_limits<int>::max();
  }
  RETURN_IF_ERROR(graph.Infer(node));
  if (graph.HasConstantOutputs(node)) return absl::OkStatus();
  if (node.op->folding() == Folding::kAtOnce && graph.HasConstantInputs(node)) {
    Serial serial;
    const RunControl control;
    ASSIGN_OR_RETURN(const bool folded, graph.Fold(node, {serial, control}));
    if (folded) return absl::OkStatus();
  }
  nodes_.push_back(std::move(node));
  return absl::OkStatus();
}

void GraphPatch::Replace(ValueId old_value, ValueId new_value) {
  if (old_value == kNoValue || old_value == new_value) return;
  spoilt_ = spoilt_ || new_value == kNoValue ||
            !MayBeTheSame(editor_.info(old_value), editor_.info(new_value));
  replacements_.emplace_back(old_value, new_value);
}

bool GraphPatch::Commit() {
  if (spoilt_ || replacements_.empty()) return false;
  committed_ = true;
  Graph& graph = editor_.graph();
  for (Node& node : nodes_) editor_.Insert(std::move(node), root_);
  for (const auto& [old_value, new_value] : replacements_) {
    if (new_value >= first_new_value_) {
      InheritSizes(graph.values[old_value], graph.values[new_value]);
    }
    editor_.Redirect(old_value, new_value);
  }
  for (const auto& replacement : replacements_) editor_.Release(replacement.first);
  for (ValueId value = first_new_value_; value < std::ssize(graph.values); ++value) {
    editor_.Release(value);
  }
  return true;
}

}  // namespace onnxd
