#include "engine/rewrite/pattern.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "engine/tensor/half.h"

namespace onnxd {

struct PatternTerm {
  enum class Kind : uint8_t {
    kAny,
    kCapture,
    kNumber,
    kOp,      // `parts` are the operands.
    kAnyOf,   // `parts` are the alternatives.
    kBoth,    // The two `parts` describe the same value.
    kShared,  // Wraps one part.
  };

  Kind kind = Kind::kAny;
  // A capture's name or an operator's type.
  std::string_view name;
  std::vector<Pattern> parts;
  ValueTest test;
};

namespace {

using Kind = PatternTerm::Kind;

Pattern Make(PatternTerm term) { return Pattern(std::make_shared<PatternTerm>(std::move(term))); }

bool IsCommutative(const Node& node) {
  constexpr std::array<std::string_view, 9> kTypes = {"Add", "Mul", "Sum", "Min",  "Max",
                                                      "And", "Or",  "Xor", "Equal"};
  return node.inputs.size() == 2 && std::ranges::count(kTypes, node.op_type) > 0;
}

}  // namespace

// A backtracking search. Each step calls `rest` for every way in which its own part matches.
class Matcher {
 public:
  using Rest = absl::FunctionRef<bool()>;

  Matcher(const GraphEditor& graph, const Node& root) : graph_(graph), match_(graph, root) {}

  const Match& match() const { return match_; }

  bool Value(const Pattern& pattern, ValueId value, bool shared, Rest rest) {
    const PatternTerm& term = pattern.term();
    if (value == kNoValue || (term.test && !term.test(graph_, value))) return false;
    switch (term.kind) {
      case Kind::kAny:
        return rest();
      case Kind::kNumber:
        // A constant with axes may raise the result's rank, which the patch can check only if that
        // rank is known.
        return (graph_.info(value).rank() == 0 || graph_.info(match_.root().outputs[0]).has_rank) &&
               rest();
      case Kind::kCapture:
        return Bind(term, value, rest);
      case Kind::kOp:
        return Producer(term, value, shared, rest);
      case Kind::kAnyOf:
        return std::ranges::any_of(
            term.parts, [&](const Pattern& part) { return Value(part, value, shared, rest); });
      case Kind::kBoth:
        return Value(term.parts[0], value, shared,
                     [&] { return Value(term.parts[1], value, shared, rest); });
      case Kind::kShared:
        return Value(term.parts[0], value, true, rest);
    }
    return false;
  }

  // True if every value between the matched nodes is read by those nodes alone.
  bool IsSelfContained() const {
    auto nodes = inner_nodes_;
    std::ranges::sort(nodes);
    nodes.erase(std::ranges::unique(nodes).begin(), nodes.end());
    for (const Node* node : nodes) {
      if (node == &match_.root()) continue;
      for (const ValueId output : node->outputs) {
        if (output == kNoValue) continue;
        int64_t reads = 0;
        for (const Node* reader : nodes) reads += std::ranges::count(reader->inputs, output);
        if (reads != graph_.UseCount(output)) return false;
      }
    }
    return true;
  }

 private:
  bool Bind(const PatternTerm& capture, ValueId value, Rest rest) {
    for (const auto& [term, bound] : match_.captures_) {
      if (term == &capture) return bound == value && rest();
    }
    match_.captures_.emplace_back(&capture, value);
    const bool found = rest();
    match_.captures_.pop_back();
    return found;
  }

  bool Producer(const PatternTerm& term, ValueId value, bool shared, Rest rest) {
    const Node* node =
        term.name.empty() ? graph_.Producer(value) : graph_.Producer(value, term.name);
    if (node == nullptr || node->outputs[0] != value || node->inputs.size() < term.parts.size()) {
      return false;
    }
    if (!shared) inner_nodes_.push_back(node);
    bool found = Operands(term.parts, node->inputs, shared, rest);
    if (!found && !term.parts.empty() && IsCommutative(*node)) {
      found = Operands(term.parts, std::array{node->inputs[1], node->inputs[0]}, shared, rest);
    }
    if (!shared) inner_nodes_.pop_back();
    return found;
  }

  bool Operands(std::span<const Pattern> parts, std::span<const ValueId> values, bool shared,
                Rest rest) {
    if (parts.empty()) return rest();
    return Value(parts[0], values[0], shared,
                 [&] { return Operands(parts.subspan(1), values.subspan(1), shared, rest); });
  }

  const GraphEditor& graph_;
  Match match_;
  absl::InlinedVector<const Node*, 16> inner_nodes_;
};

Pattern Pattern::As(const Capture& capture) const {
  return Make({.kind = Kind::kBoth, .parts = {*this, capture}});
}

Pattern Pattern::If(ValueTest test) const {
  return Make({.kind = Kind::kBoth, .parts = {*this, Make({.test = std::move(test)})}});
}

Pattern Pattern::Shared() const { return Make({.kind = Kind::kShared, .parts = {*this}}); }

std::vector<std::string_view> Pattern::RootTypes() const {
  if (term_->kind == Kind::kOp) {
    if (term_->name.empty()) return {};
    // Without the domain.
    return {term_->name.substr(term_->name.rfind('.') + 1)};
  }
  if (term_->parts.empty()) return {};
  if (term_->kind != Kind::kAnyOf) return term_->parts[0].RootTypes();
  std::vector<std::string_view> types;
  for (const Pattern& part : term_->parts) {
    const std::vector<std::string_view> more = part.RootTypes();
    if (more.empty()) return {};
    types.insert(types.end(), more.begin(), more.end());
  }
  return types;
}

Capture::Capture(std::string_view name, DType dtype)
    : Pattern(Make({.kind = Kind::kCapture,
                    .name = name,
                    .test = [dtype](const GraphEditor& graph, ValueId value) {
                      return dtype == DType::kUndefined || graph.info(value).dtype == dtype;
                    }})) {}

Pattern OpOf(std::string_view type, std::vector<Pattern> operands) {
  return Make({.kind = Kind::kOp, .name = type, .parts = std::move(operands)});
}

Pattern AnyOf(std::vector<Pattern> alternatives) {
  return Make({.kind = Kind::kAnyOf, .parts = std::move(alternatives)});
}

Pattern AnyValue() { return Make({}); }

Pattern Constant(const Capture& capture) {
  return capture.If(
      [](const GraphEditor& graph, ValueId value) { return graph.constant(value) != nullptr; });
}

namespace {

// A float16 or bfloat16 model has its constants to about 3 digits, even once they are upcast.
bool IsRoundedToHalf(std::optional<double> found, double exact) {
  return found == Float16ToFloat(ToFloat16(exact)) ||
         found == BFloat16ToFloat(ToBFloat16(static_cast<float>(exact)));
}

}  // namespace

Pattern Number(double value) {
  // Exporters round constants such as sqrt(2), but not whole numbers. The difference matters for an
  // exponent: a negative number to the power 2.00001 is NaN.
  const double tolerance = value == std::trunc(value) ? 0 : 1e-5 * std::abs(value);
  const auto is_close = [value, tolerance](const GraphEditor& graph, ValueId id) {
    const std::optional<double> found = graph.Scalar(id);
    return found && std::abs(*found - value) <= tolerance;
  };
  const auto matches = [=](const GraphEditor& graph, ValueId id) {
    return is_close(graph, id) ||
           (graph.has_half_values() && IsRoundedToHalf(graph.Scalar(id), value));
  };
  return Make({.kind = Kind::kNumber, .test = matches});
}

ValueId Match::operator[](const Capture& capture) const {
  for (const auto& [term, value] : captures_) {
    if (term == &capture.term()) return value;
  }
  return kNoValue;
}

bool FindMatch(const Pattern& pattern, const GraphEditor& graph, const Node& root,
               absl::FunctionRef<bool(const Match&)> accept) {
  if (root.outputs.empty()) return false;
  Matcher matcher(graph, root);
  return matcher.Value(pattern, root.outputs[0], false,
                       [&] { return matcher.IsSelfContained() && accept(matcher.match()); });
}

}  // namespace onnxd
