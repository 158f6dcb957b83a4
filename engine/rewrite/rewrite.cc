#include "engine/rewrite/rewrite.h"

#include <algorithm>

#include "engine/rewrite/queries.h"

namespace onnxd {
namespace {

// Ends the pass even if two rules should undo each other.
constexpr int kMaxRewritesAtOneNode = 64;

class Pass {
 public:
  Pass(Graph& graph, const OperatorRegistry& operators, const std::vector<Rewrite>& rules)
      : editor_(graph), operators_(operators), rules_(rules) {
    for (const Rewrite& rule : rules) root_types_.push_back(rule.pattern.RootTypes());
  }

  void Run() {
    const int64_t original_nodes = editor_.node_count();
    for (int64_t index = 0; index < original_nodes; ++index) {
      int64_t added = editor_.node_count();
      int rewrites = RewriteAt(index) ? 1 : 0;
      while (added < editor_.node_count() && rewrites < kMaxRewritesAtOneNode) {
        rewrites += RewriteAt(added++) ? 1 : 0;
      }
    }
  }

 private:
  bool RewriteAt(int64_t index) {
    const Node* root = editor_.node(index);
    // Operators of other domains may have no schema. Only Infer checks their operands, and it does
    // not run until their ranks are known.
    if (root == nullptr || (!root->domain.empty() && !HasRankedInputs(editor_, *root)))
      return false;
    for (size_t i = 0; i < rules_.size(); ++i) {
      if (!root_types_[i].empty() && std::ranges::count(root_types_[i], root->op_type) == 0) {
        continue;
      }
      const auto apply = [&](const Match& match) {
        GraphPatch patch(editor_, operators_, index);
        patch.Replace(root->outputs[0], rules_[i].replace(match, patch));
        return patch.Commit(rules_[i].name);
      };
      if (FindMatch(rules_[i].pattern, editor_, *root, apply)) return true;
    }
    return false;
  }

  GraphEditor editor_;
  const OperatorRegistry& operators_;
  const std::vector<Rewrite>& rules_;
  std::vector<std::vector<std::string_view>> root_types_;
};

}  // namespace

void ApplyRewrites(Graph& graph, const OperatorRegistry& operators,
                   const std::vector<Rewrite>& rules) {
  Pass(graph, operators, rules).Run();
}

}  // namespace onnxd
