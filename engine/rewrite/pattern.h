// Patterns over a graph, written as expressions:
//   const Capture x("x", DType::kFloat32);
//   Op("Mul", x, Op("Sigmoid", x))
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "engine/rewrite/graph_editor.h"

namespace onnxd {

class Capture;
struct PatternTerm;

using ValueTest = std::function<bool(const GraphEditor&, ValueId)>;

// Describes a value by how it is computed. Immutable and cheap to copy.
class Pattern {
 public:
  explicit Pattern(std::shared_ptr<const PatternTerm> term) : term_(std::move(term)) {}

  // The same pattern, which also binds the matched value to `capture`.
  Pattern As(const Capture& capture) const;
  Pattern If(ValueTest test) const;
  // The nodes that this subpattern matches may have other readers, in which case they stay in the
  // graph.
  Pattern Shared() const;

  const PatternTerm& term() const { return *term_; }
  // The operator types that the outermost node can have; empty if it can have any.
  std::vector<std::string_view> RootTypes() const;

 private:
  std::shared_ptr<const PatternTerm> term_;
};

// Any value, of the given type if there is one. Where it appears twice, it is the same value.
class Capture : public Pattern {
 public:
  explicit Capture(std::string_view name, DType dtype = DType::kUndefined);
};

// Output 0 of a node of that type (see IsOp; empty for any) whose first inputs match `operands`.
// The node may have more. Both orders are tried for the two inputs of a commutative operator.
// The text of `type` must outlive the pattern.
Pattern OpOf(std::string_view type, std::vector<Pattern> operands);
template <typename... Operands>
Pattern Op(std::string_view type, const Operands&... operands) {
  return OpOf(type, {operands...});
}

// The first alternative that leads to a match.
Pattern AnyOf(std::vector<Pattern> alternatives);
Pattern AnyValue();
Pattern Constant(const Capture& capture);
// A constant of one element that equals `value`: exactly if that is a whole number, and otherwise
// to five digits, or as rounded in a float16 or bfloat16 graph. It may have any rank, but the patch
// fails if dropping it changes the rank of the result.
Pattern Number(double value);

class Match {
 public:
  Match(const GraphEditor& graph, const Node& root) : graph_(graph), root_(root) {}

  // The graph, for rules that inspect nodes beyond the match.
  const GraphEditor& graph() const { return graph_; }
  const Node& root() const { return root_; }

  // kNoValue if the capture is in an alternative that was not taken.
  ValueId operator[](const Capture& capture) const;
  const ValueInfo& info(const Capture& capture) const { return graph_.info((*this)[capture]); }
  const Tensor* constant(const Capture& capture) const { return graph_.constant((*this)[capture]); }
  const Node* node(const Capture& capture) const { return graph_.Producer((*this)[capture]); }

 private:
  friend class Matcher;

  const GraphEditor& graph_;
  const Node& root_;
  std::vector<std::pair<const PatternTerm*, ValueId>> captures_;
};

// Calls `accept` with each match of output 0 of `root`, until it returns true. A match is skipped
// if an intermediate value is read by a node outside the match, or is a graph output.
bool FindMatch(const Pattern& pattern, const GraphEditor& graph, const Node& root,
               absl::FunctionRef<bool(const Match&)> accept);

}  // namespace onnxd
