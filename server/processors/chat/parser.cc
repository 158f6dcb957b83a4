// Parses a template's statements.
#include <algorithm>
#include <initializer_list>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/processors/chat/builtins.h"
#include "server/processors/chat/expression_parser.h"
#include "server/processors/chat/syntax.h"

namespace onnxd::jinja {
namespace {

using enum Statement::Kind;

// Published templates have under 20 kB.
constexpr int64_t kMaxSourceBytes = 256 << 10;
// The most that a byte of the source can take as a lexeme and nodes.
constexpr int64_t kMaxBytesPerByte = 640;
// With the vectors that it points to.
constexpr int64_t kBytesPerNode = 192;

class StatementParser {
 public:
  explicit StatementParser(Program& program) : program_(program), in_(program) {}

  absl::Status Run() {
    program_.body = ParseBlock({});
    CheckNames();
    program_.lacks = in_.DescribeLacks();
    return in_.status();
  }

 private:
  // Stops at the name of the tag that ends the block, which is one of `ends`.
  Block ParseBlock(std::initializer_list<std::string_view> ends) {
    const ExpressionParser::Level level(in_);
    Block block;
    while (in_.Peek().kind != Lexeme::Kind::kEnd) {
      const bool is_tag = in_.Accept("{%");
      if (is_tag && std::ranges::any_of(ends, [&](auto end) { return in_.Sees(end); }))
        return block;
      Statement& statement = program_.statements.emplace_back(Statement{.line = in_.Peek().line});
      block.push_back(&statement);
      if (is_tag) {
        ParseTag(statement);
        in_.Expect("%}");
      } else if (in_.Accept("{{")) {
        statement.expressions = {in_.ParseTuple()};
        in_.Expect("}}");
      } else {
        statement.expressions = {in_.Constant(Borrow(in_.Next().text))};
      }
    }
    if (ends.size() > 0) in_.FailExpecting(Quoted(*std::prev(ends.end())));
    return block;
  }

  // Closes the current tag, and parses the block after it.
  void AddBlock(Statement& statement, std::initializer_list<std::string_view> ends) {
    in_.Accept(":");
    in_.Expect("%}");
    statement.blocks.push_back(ParseBlock(ends));
  }

  // A block that has variables of its own. A `break` in it may not end a loop outside it.
  void AddScope(Statement& statement, std::initializer_list<std::string_view> ends, bool is_loop) {
    const bool was_in_loop = std::exchange(in_loop_, is_loop);
    ++scopes_;
    AddBlock(statement, ends);
    --scopes_;
    in_loop_ = was_in_loop;
  }

  void ParseTag(Statement& statement) {
    const std::string_view tag = in_.ExpectName();
    if (tag == "if") return ParseIf(statement);
    if (tag == "for") return ParseFor(statement);
    if (tag == "set") return ParseSet(statement);
    if (tag == "macro") return ParseMacro(statement);
    if (tag == "break" || tag == "continue") {
      statement.kind = tag == "break" ? kBreak : kContinue;
      if (!in_loop_) in_.Fail(absl::StrCat(Quoted(tag), " is outside a loop"));
    } else if (tag == "generation") {
      statement.kind = kScope;
      AddScope(statement, {"endgeneration"}, /*is_loop=*/false);
      in_.Next();
    } else {
      SkipUnknownTag(tag, statement.line);
    }
  }

  void SkipUnknownTag(std::string_view tag, int line) {
    if (!tag.starts_with("end") && tag != "else" && tag != "elif") {
      in_.Lacks(absl::StrCat("the tag ", Quoted(tag)), line);
    } else if (in_.status().ok()) {
      in_.Fail(absl::StrCat("unexpected ", Quoted(tag)));
    }
    while (in_.Peek().kind != Lexeme::Kind::kEnd && !in_.Sees("%}")) in_.Next();
  }

  void ParseIf(Statement& statement) {
    statement.kind = kIf;
    do {
      statement.expressions.push_back(in_.ParseTuple());
      AddBlock(statement, {"elif", "else", "endif"});
    } while (in_.Accept("elif"));
    if (in_.Accept("else")) AddBlock(statement, {"endif"});
    in_.Next();
  }

  void ParseTargets(Statement& statement) {
    const bool in_parentheses = in_.Accept("(");
    do {
      statement.targets.push_back(in_.ExpectName());
    } while (in_.Accept(","));
    if (in_parentheses) in_.Expect(")");
  }

  void ParseFor(Statement& statement) {
    statement.kind = kFor;
    ParseTargets(statement);
    in_.Expect("in");
    statement.expressions = {in_.ParseTuple(/*conditional=*/false)};
    if (in_.Accept("if")) statement.expressions.push_back(in_.ParseExpression());
    if (in_.Accept("recursive")) in_.Lacks("recursive loops", statement.line);
    AddScope(statement, {"else", "endfor"}, /*is_loop=*/true);
    if (in_.Accept("else")) AddScope(statement, {"endfor"}, in_loop_);
    in_.Next();
  }

  void ParseSet(Statement& statement) {
    statement.kind = kSet;
    if (in_.Sees(".", 1)) {
      statement.name = in_.ExpectName();
      in_.Next();
      statement.targets = {in_.ExpectName()};
    } else {
      ParseTargets(statement);
    }
    if (in_.Accept("=")) {
      statement.expressions = {in_.ParseTuple()};
      return;
    }
    if (in_.Sees("|")) in_.Lacks("a filter on a \"set\" block", statement.line);
    AddScope(statement, {"endset"}, /*is_loop=*/false);
    in_.Next();
  }

  void ParseMacro(Statement& statement) {
    statement.kind = kMacro;
    if (scopes_ > 0) in_.Lacks("macros inside loops and other macros", statement.line);
    statement.name = in_.ExpectName();
    in_.Expect("(");
    while (in_.ok() && !in_.Sees(")")) {
      statement.targets.push_back(in_.ExpectName());
      statement.expressions.push_back(in_.Accept("=") ? in_.ParseExpression() : nullptr);
      if (!in_.Accept(",")) break;
    }
    in_.Expect(")");
    AddScope(statement, {"endmacro"}, /*is_loop=*/false);
    in_.Next();
  }

  // Finds the names that only Jinja would have defined.
  void CheckNames() {
    std::set<std::string_view> assigned;
    for (const Statement& statement : program_.statements) {
      assigned.insert(statement.name);
      assigned.insert(statement.targets.begin(), statement.targets.end());
    }
    for (Expression& node : program_.expressions) {
      const bool is_call = node.kind == Expression::Kind::kCall;
      const Expression& used = is_call ? *node.operands[0] : node;
      if (used.kind != Expression::Kind::kVariable || assigned.contains(used.name)) continue;
      if (is_call && FindFunction(used.name) == nullptr) {
        in_.LacksIfReached(absl::StrCat("the function ", Quoted(used.name)), node);
      } else if (used.name == "varargs" || used.name == "kwargs") {
        in_.Lacks(absl::StrCat("the variable ", Quoted(used.name)), node.line);
      }
    }
  }

  Program& program_;
  ExpressionParser in_;
  int scopes_ = 0;
  bool in_loop_ = false;
};

}  // namespace

absl::StatusOr<Program> Parse(std::string_view source) {
  const int64_t size = std::ssize(source);
  if (size > kMaxSourceBytes) {
    return Invalid("it has %d bytes, but the limit is %d", size, kMaxSourceBytes);
  }
  Program program;
  ASSIGN_OR_RETURN(program.memory, Reservation::Make(size * kMaxBytesPerByte));
  ASSIGN_OR_RETURN(program.lexemes, Lex(source));
  RETURN_IF_ERROR(StatementParser(program).Run());
  const size_t nodes = program.expressions.size() + program.statements.size();
  program.memory = {};
  ASSIGN_OR_RETURN(program.memory, Reservation::Make(size + nodes * kBytesPerNode +
                                                     program.lexemes.capacity() * sizeof(Lexeme)));
  return program;
}

}  // namespace onnxd::jinja
