#include "engine/rewrite/graph_patch.h"

#include <algorithm>
#include <iterator>

#include "engine/graph/folding.h"

namespace onnxd {
namespace {

bool MayBeTheSame(const ValueInfo& a, const ValueInfo& b) {
  return a.kind == b.kind && a.optional == b.optional && a.dtype == b.dtype &&
         !ShapesContradict(a, b);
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
  failed_ = failed_ || !tensor.ok();
  return failed_ ? kNoValue : editor_.graph().AddConstant(*tensor);
}

ValueId GraphPatch::Ints(Dims values) { return Constant(Tensor::Vector(values)); }

ValueId GraphPatch::Add(std::string_view op_type, OperatorPtr op, ValueIds inputs) {
  return AddNode(
      {.op_type = std::string(op_type), .inputs = std::move(inputs), .op = std::move(op)})[0];
}

ValueId GraphPatch::AddOnnx(std::string_view op_type, ValueIds inputs, Attributes attributes) {
  return AddNode({.op_type = std::string(op_type),
                  .inputs = std::move(inputs),
                  .attributes = std::move(attributes)})[0];
}

ValueId GraphPatch::Transposed(ValueId x, Dims permutation) {
  if (std::ranges::is_sorted(permutation)) return x;
  return AddOnnx("Transpose", {x}, {{"perm", std::vector(permutation.begin(), permutation.end())}});
}

ValueIds GraphPatch::AddNode(Node node, int outputs) {
  node.outputs.clear();
  for (int i = 0; i < outputs; ++i) node.outputs.push_back(editor_.graph().AddValue());
  ValueIds results = node.outputs;
  failed_ = failed_ || !Build(node).ok();
  if (failed_) std::ranges::fill(results, kNoValue);
  return results;
}

absl::Status GraphPatch::Build(Node& node) {
  Graph& graph = editor_.graph();
  if (node.place.empty()) node.place = editor_.node(root_)->place;
  const NodeOperands operands(node, graph.values);
  // The operators that rules create by name are cheap, and are folded here. Others are folded after
  // the rewrites, within the load's time and memory limits.
  const bool is_cheap = node.op == nullptr;
  if (node.op == nullptr) {
    ASSIGN_OR_RETURN(node.op,
                     operators_.Make(node.domain, node.op_type, node.attributes, operands.info()));
    // Rules that tell the forms of an operator apart must see the newest.
    node.version = std::numeric_limits<int>::max();
  }
  RETURN_IF_ERROR(graph.Infer(node));
  if (operands.outputs_are_constant()) return absl::OkStatus();
  if (is_cheap && node.op->folding() == Folding::kAtOnce && operands.inputs_are_constant()) {
    Serial serial;
    const RunControl control;
    ASSIGN_OR_RETURN(const bool folded, FoldOperands(*node.op, operands, {serial, control}));
    if (folded) return absl::OkStatus();
  }
  nodes_.push_back(std::move(node));
  return absl::OkStatus();
}

void GraphPatch::Replace(ValueId old_value, ValueId new_value) {
  if (old_value == kNoValue || old_value == new_value) return;
  failed_ = failed_ || new_value == kNoValue ||
            !MayBeTheSame(editor_.info(old_value), editor_.info(new_value));
  replacements_.emplace_back(old_value, new_value);
}

bool GraphPatch::Commit(std::string_view rule) {
  if (failed_ || replacements_.empty()) return false;
  committed_ = true;
  Graph& graph = editor_.graph();
  const int64_t first_new_node = editor_.node_count();
  for (Node& node : nodes_) editor_.Insert(std::move(node), root_);
  for (const auto& [old_value, new_value] : replacements_) {
    if (new_value >= first_new_value_) {
      InheritSizes(graph.values[old_value], graph.values[new_value]);
    }
    editor_.Redirect(old_value, new_value);
  }
  std::vector<std::string_view> inherited;
  for (const auto& replacement : replacements_) {
    std::ranges::copy(editor_.Release(replacement.first), std::back_inserter(inherited));
  }
  for (ValueId value = first_new_value_; value < std::ssize(graph.values); ++value) {
    editor_.Release(value);
  }
  RecordRewrites(rule, first_new_node, std::move(inherited));
  return true;
}

// Every new node lists the rule. The rules of the removed nodes go to the last new node, unless a
// copied node has carried them over. If the patch adds no node, a reader of its result stands in.
void GraphPatch::RecordRewrites(std::string_view rule, int64_t first_new_node,
                                std::vector<std::string_view> inherited) {
  std::vector<int64_t> nodes;
  for (int64_t index = first_new_node; index < editor_.node_count(); ++index) {
    const Node* node = editor_.node(index);
    if (node == nullptr) continue;
    nodes.push_back(index);
    for (const std::string_view carried : node->rewrites) std::erase(inherited, carried);
  }
  if (nodes.empty()) {
    const std::optional<int64_t> reader = editor_.AnyConsumer(replacements_.back().second);
    if (!reader) return;
    nodes.push_back(*reader);
  }
  editor_.RecordRewrites(nodes.back(), inherited);
  for (const int64_t index : nodes) editor_.RecordRewrites(index, {&rule, 1});
}

}  // namespace onnxd
