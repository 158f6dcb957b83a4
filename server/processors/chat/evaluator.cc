#include "server/processors/chat/evaluator.h"

#include <algorithm>
#include <utility>

#include "engine/base/text.h"
#include "server/processors/chat/builtins.h"
#include "server/processors/chat/operators.h"
#include "server/processors/chat/printing.h"

namespace onnxd::jinja {
namespace {

// An assignment changes only the innermost scope. Each turn of a loop has its own.
struct Scope {
  const Scope* parent = nullptr;
  Variables variables;
  Reservation memory;
};

enum class Flow : uint8_t { kNext, kBreak, kContinue };

class Evaluator {
 public:
  Evaluator(const Program& program, Runtime& runtime, Variables variables)
      : program_(program), runtime_(runtime), top_{.variables = std::move(variables)} {}

  void RunProgram(TextBuilder& out) { Run(program_.body, top_, out); }

 private:
  Flow Run(const Block& block, Scope& scope, TextBuilder& out) {
    for (const Statement* statement : block) {
      runtime_.set_line(statement->line);
      const Runtime::Level level(runtime_);
      if (!runtime_.ok()) return Flow::kBreak;
      if (const Flow flow = Run(*statement, scope, out); flow != Flow::kNext) return flow;
    }
    return Flow::kNext;
  }

  Flow RunInside(const Block& block, const Scope& outer, TextBuilder& out) {
    Scope scope = {&outer};
    return Run(block, scope, out);
  }

  Flow Run(const Statement& statement, Scope& scope, TextBuilder& out) {
    using enum Statement::Kind;
    switch (statement.kind) {
      case kPrint:
        Print(Compute(*statement.expressions[0], scope), out);
        break;
      case kIf:
        for (size_t i = 0; i < statement.blocks.size(); ++i) {
          if (i == statement.expressions.size() ||
              Compute(*statement.expressions[i], scope).IsTrue()) {
            return Run(statement.blocks[i], scope, out);
          }
        }
        break;
      case kFor:
        return RunLoop(statement, scope, out);
      case kBreak:
        return Flow::kBreak;
      case kContinue:
        return Flow::kContinue;
      case kSet:
        RunSet(statement, scope);
        break;
      case kMacro:
        Define(scope, statement.name, {&statement});
        break;
      case kScope:
        return RunInside(statement.blocks[0], scope, out);
    }
    return Flow::kNext;
  }

  const List& LoopItems(const Statement& loop, const Scope& outer) {
    const Value source = Compute(*loop.expressions[0], outer);
    const List& all = Iterate(runtime_, source);
    if (loop.expressions.size() == 1) return all;
    List& kept = runtime_.NewList();
    Scope scope = {&outer};
    for (size_t i = 0; i < all.items.size() && runtime_.ok(); ++i) {
      Assign(loop, all.items[i], scope);
      if (Compute(*loop.expressions[1], scope).IsTrue()) runtime_.Append(kept, all.items[i]);
    }
    return kept;
  }

  Flow RunLoop(const Statement& loop, const Scope& outer, TextBuilder& out) {
    const List& list = LoopItems(loop, outer);
    // Jinja runs `else` unless some turn has reached the end of the body.
    bool completed_a_turn = false;
    for (size_t i = 0; i < list.items.size() && runtime_.Step(); ++i) {
      Scope scope = {&outer};
      Define(scope, "loop", {Loop{&list, i}});
      Assign(loop, list.items[i], scope);
      const Flow flow = Run(loop.blocks[0], scope, out);
      if (flow == Flow::kBreak) break;
      completed_a_turn |= flow == Flow::kNext;
    }
    if (completed_a_turn || loop.blocks.size() == 1) return Flow::kNext;
    return RunInside(loop.blocks[1], outer, out);
  }

  void RunSet(const Statement& set, Scope& scope) {
    Value value;
    if (set.blocks.empty()) {
      value = Compute(*set.expressions[0], scope);
    } else {
      TextBuilder text(runtime_);
      RunInside(set.blocks[0], scope, text);
      value = text.Finish();
    }
    if (set.name.empty()) return Assign(set, value, scope);
    if (Dict* owner = Variable(set.name, scope).name_space()) {
      runtime_.Set(*owner, Borrow(set.targets[0]), value);
    } else {
      runtime_.Fail("%s is not a namespace, so its members cannot be set", Quoted(set.name));
    }
  }

  void Define(Scope& scope, std::string_view name, const Value& value) {
    const size_t bytes = 2 * (scope.variables.size() + 1) * sizeof(Variables::value_type);
    if (runtime_.Scan(name.size() + sizeof(Value)) && runtime_.Reserve(bytes, scope.memory)) {
      scope.variables[name] = value;
    }
  }

  void Assign(const Statement& statement, const Value& value, Scope& scope) {
    const std::vector<std::string_view>& targets = statement.targets;
    if (targets.size() == 1) return Define(scope, targets[0], value);
    const std::vector<Value>& items = Iterate(runtime_, value).items;
    if (items.size() != targets.size()) {
      runtime_.Fail("expected %d values to unpack, but got %d", targets.size(), items.size());
      return;
    }
    for (size_t i = 0; i < items.size(); ++i) Define(scope, targets[i], items[i]);
  }

  Value Variable(std::string_view name, const Scope& innermost) {
    for (const Scope* scope = &innermost; scope != nullptr && runtime_.Scan(name.size());
         scope = scope->parent) {
      const auto found = scope->variables.find(name);
      if (found != scope->variables.end()) return found->second;
    }
    const Builtin* function = FindFunction(name);
    return function != nullptr ? Value{function} : Value();
  }

  Value Compute(const Expression& node, const Scope& scope) {
    using enum Expression::Kind;
    const Runtime::Level level(runtime_);
    if (!runtime_.ok()) return {};
    if (node.kind == kLacking) return runtime_.Fail(Invalid("%s", program_.lacks));
    if (node.kind == kConstant) return node.constant;
    if (node.kind == kVariable) return Variable(node.name, scope);
    if (node.kind == kList || node.kind == kTuple) return MakeList(node, scope);
    if (node.kind == kDict) return MakeDict(node, scope);

    const auto operand = [&](size_t i) { return Compute(*node.operands[i], scope); };
    const Value first = operand(0);
    if (node.kind == kNot) return {!first.IsTrue()};
    if (node.kind == kAnd) return first.IsTrue() ? operand(1) : first;
    if (node.kind == kOr) return first.IsTrue() ? first : operand(1);
    if (node.kind == kConditional) return operand(first.IsTrue() ? 1 : 2);
    if (node.kind == kComparison) return {CompareAll(node, first, scope)};
    return Combine(node, first, ComputeArguments(node, scope));
  }

  // For the nodes that need all their operands.
  Value Combine(const Expression& node, const Value& first, const Arguments& rest) {
    using enum Expression::Kind;
    if (!runtime_.ok()) return {};
    runtime_.set_line(node.line);
    const std::vector<Value>& others = rest.positional;
    if (node.kind == kItem) return Item(runtime_, first, others[0]);
    if (node.kind == kSlice) return Slice(runtime_, first, others[0], others[1], others[2]);
    if (node.kind == kArithmetic) return Arithmetic(runtime_, node.name, first, others[0]);
    if (node.kind == kApply) return node.builtin->Invoke(runtime_, first, rest);
    if (first.Is<const Builtin*>()) {
      return std::get<const Builtin*>(first.content)->Invoke(runtime_, {}, rest);
    }
    if (!first.Is<const Statement*>()) return runtime_.Fail("%s is called", first.KindName());
    return CallMacro(*std::get<const Statement*>(first.content), rest);
  }

  // All operands but the first.
  Arguments ComputeArguments(const Expression& node, const Scope& scope) {
    Arguments arguments;
    const size_t first_named = node.operands.size() - node.names.size();
    for (size_t i = 1; i < node.operands.size() && runtime_.ok(); ++i) {
      Value value = Compute(*node.operands[i], scope);
      if (i < first_named) {
        arguments.positional.push_back(std::move(value));
      } else {
        arguments.named.emplace_back(node.names[i - first_named], std::move(value));
      }
    }
    return arguments;
  }

  Value MakeList(const Expression& node, const Scope& scope) {
    const bool is_tuple = node.kind == Expression::Kind::kTuple;
    List& list = runtime_.NewList(is_tuple ? List::Kind::kTuple : List::Kind::kList);
    for (const Expression* item : node.operands) runtime_.Append(list, Compute(*item, scope));
    return {&list};
  }

  Value MakeDict(const Expression& node, const Scope& scope) {
    Dict& dict = runtime_.NewDict();
    for (size_t i = 0; i < node.operands.size() && runtime_.ok(); i += 2) {
      const Value key = Compute(*node.operands[i], scope);
      runtime_.Set(dict, key, Compute(*node.operands[i + 1], scope));
    }
    return {&dict};
  }

  bool CompareAll(const Expression& node, Value left, const Scope& scope) {
    for (size_t i = 0; i < node.names.size(); ++i) {
      Value right = Compute(*node.operands[i + 1], scope);
      if (!Compare(runtime_, node.names[i], left, right)) return false;
      left = std::move(right);
    }
    return true;
  }

  // A macro sees its parameters and the variables at the top of the template.
  Value CallMacro(const Statement& macro, const Arguments& arguments) {
    const std::vector<std::string_view>& parameters = macro.targets;
    if (arguments.positional.size() > parameters.size()) {
      return runtime_.Fail("the macro %s takes up to %d arguments", Quoted(macro.name),
                           parameters.size());
    }
    Scope scope = {&top_};
    for (size_t i = 0; i < arguments.positional.size(); ++i) {
      Define(scope, parameters[i], arguments.positional[i]);
    }
    for (const auto& [name, value] : arguments.named) {
      if (!runtime_.Step(parameters.size())) return {};
      if (std::ranges::count(parameters, name) == 0 || scope.variables.contains(name)) {
        return runtime_.Fail("the macro %s cannot take %s", Quoted(macro.name), Quoted(name));
      }
      Define(scope, name, value);
    }
    for (size_t i = 0; i < parameters.size(); ++i) {
      if (scope.variables.contains(parameters[i])) continue;
      const Expression* fallback = macro.expressions[i];
      Define(scope, parameters[i], fallback != nullptr ? Compute(*fallback, scope) : Value());
    }
    TextBuilder out(runtime_);
    Run(macro.blocks[0], scope, out);
    return out.Finish();
  }

  const Program& program_;
  Runtime& runtime_;
  Scope top_;
};

}  // namespace

void Evaluate(const Program& program, Variables variables, TextBuilder& out) {
  Evaluator(program, out.runtime(), std::move(variables)).RunProgram(out);
}

}  // namespace onnxd::jinja
