// A parsed template.
#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/processors/chat/lexer.h"
#include "server/processors/chat/value.h"

namespace onnxd::jinja {

struct Expression {
  enum class Kind : uint8_t {
    kConstant,
    kVariable,
    kList,
    kTuple,
    // Keys and values alternate.
    kDict,
    // The owner and the key.
    kItem,
    // The owner, start, stop and step.
    kSlice,
    // The operand and the arguments of `builtin`, which is a filter, a test or a method.
    kApply,
    // The macro or function, and the arguments.
    kCall,
    kNot,
    kAnd,
    kOr,
    // `name` is the operator.
    kArithmetic,
    // There is an operator in `names` between each two operands.
    kComparison,
    // The condition, and the values if it is true and if it is false.
    kConditional,
    // Something that onnxd lacks. It is an error only when it is reached.
    kLacking,
  };

  Kind kind = Kind::kConstant;
  int line = 0;
  std::vector<const Expression*> operands;
  std::string_view name;
  // In a call, those of the last arguments.
  std::vector<std::string_view> names;
  Value constant;
  const Builtin* builtin = nullptr;
};

using Block = std::vector<const Statement*>;

struct Statement {
  enum class Kind : uint8_t {
    kPrint,
    // Runs the block of the first true expression, or else a last block that has none.
    kIf,
    // Over the first expression, with an optional condition. A second block is its `else`.
    kFor,
    kBreak,
    kContinue,
    // Assigns an expression, or the text of a block. With `name`, to a member of that namespace.
    kSet,
    // `targets` are the parameters. Their defaults are `expressions`, which may be null.
    kMacro,
    // Runs its block in a scope of its own.
    kScope,
  };

  Kind kind = Kind::kPrint;
  int line = 0;
  std::string_view name;
  // The variables that it assigns. With several, it unpacks the value.
  std::vector<std::string_view> targets;
  std::vector<const Expression*> expressions;
  std::vector<Block> blocks;
};

// The nodes point at each other and into the lexemes, which stay in place when this is moved.
struct Program {
  Block body;
  std::vector<Lexeme> lexemes;
  std::deque<Expression> expressions;
  std::deque<Statement> statements;
  // The error of a kLacking node, which names all of them.
  std::string lacks;
  Reservation memory;
};

// An error gives the line. Syntax that onnxd lacks is UNIMPLEMENTED, and it names all that is
// lacking. As in Jinja, an unknown filter or method does no harm in a branch that is not taken.
absl::StatusOr<Program> Parse(std::string_view source);

}  // namespace onnxd::jinja
