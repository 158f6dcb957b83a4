// The replacement that a rule builds. It is applied as a whole or not at all.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "engine/graph/operator_registry.h"
#include "engine/rewrite/graph_editor.h"

namespace onnxd {

// New nodes are inferred as they are added, so their outputs' infos can be read at once. Nodes
// added with AddOnnx are folded if their inputs are constants, so weights can be computed with
// them.
//
// If a step fails, as when Infer refuses the operands, the whole patch fails: that step and all
// later ones return kNoValue, and the rule is not applied. So a rule needs no checks between steps.
class GraphPatch {
 public:
  // New nodes take their name in messages, and their position, from the editor's node `root`.
  GraphPatch(GraphEditor& editor, const OperatorRegistry& operators, int64_t root);
  GraphPatch(const GraphPatch&) = delete;
  GraphPatch& operator=(const GraphPatch&) = delete;
  ~GraphPatch();

  ValueId Constant(const absl::StatusOr<Tensor>& tensor);
  // An int64 vector, for shapes and axes.
  ValueId Ints(Dims values);

  // A node with one output. `op_type` names it in profiles and to later rules.
  ValueId Add(std::string_view op_type, OperatorPtr op, ValueIds inputs);
  template <typename T, typename... Args>
  ValueId Add(std::string_view op_type, ValueIds inputs, Args&&... args) {
    return Add(op_type, std::make_shared<T>(std::forward<Args>(args)...), std::move(inputs));
  }
  // Adds a Transpose of `x`, or returns `x` itself for the identity permutation.
  ValueId Transposed(ValueId x, Dims permutation);
  // The newest version of an ai.onnx operator. Schema defaults are not added to the attributes.
  ValueId AddOnnx(std::string_view op_type, ValueIds inputs, Attributes attributes = {});
  // Adds any node, such as a copy of one with other inputs. It gets `outputs` new values. With no
  // `op`, the registry makes one from the node's domain, type and attributes.
  ValueIds AddNode(Node node, int outputs = 1);

  // Whatever read `old_value` will read `new_value`, which must not depend on it. The two must
  // agree in type and shape. Does nothing if `old_value` is absent.
  void Replace(ValueId old_value, ValueId new_value);

  // Applies the patch and removes what is no longer needed. False, with nothing changed, if the
  // patch has failed or replaces nothing. `rule` is the name to show in profiles.
  bool Commit(std::string_view rule);

 private:
  absl::Status Build(Node& node);
  void RecordRewrites(std::string_view rule, int64_t first_new_node,
                      std::vector<std::string_view> inherited);

  GraphEditor& editor_;
  const OperatorRegistry& operators_;
  int64_t root_;
  ValueId first_new_value_;
  bool failed_ = false;
  bool committed_ = false;
  std::vector<Node> nodes_;
  std::vector<std::pair<ValueId, ValueId>> replacements_;
};

}  // namespace onnxd
