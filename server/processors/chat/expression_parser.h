// Reads lexemes, and parses the expressions among them with Jinja's precedence.
#pragma once

#include <cstddef>
#include <initializer_list>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "server/processors/chat/syntax.h"

namespace onnxd::jinja {

// The first syntax error sticks, and from then on the lexemes seem to have ended. So every loop
// ends, and every function still returns a node.
class ExpressionParser {
 public:
  using Node = const Expression*;

  explicit ExpressionParser(Program& program) : program_(program) {}

  // Expressions with commas between them are a tuple. Without `conditional`, it stops at an `if`.
  Node ParseTuple(bool conditional = true);
  Node ParseExpression();
  Node Constant(Value value);

  const Lexeme& Peek(size_t ahead = 0) const;
  const Lexeme& Next();
  // These take a symbol or a keyword.
  bool Sees(std::string_view word, size_t ahead = 0) const;
  bool Accept(std::string_view word);
  void Expect(std::string_view word);
  std::string_view ExpectName();

  void Fail(std::string_view message);
  void FailExpecting(std::string_view expected);
  // Notes something that onnxd lacks. Parsing goes on, so that the error can name them all.
  void Lacks(std::string what, int line);
  // Likewise, but the template still parses, and fails only if it reaches `node`.
  void LacksIfReached(std::string what, Expression& node);
  std::string DescribeLacks() const;
  bool ok() const { return error_.ok(); }
  absl::Status status() const;

  // One level of recursion while it lives.
  class Level {
   public:
    explicit Level(ExpressionParser& parser);
    Level(const Level&) = delete;
    Level& operator=(const Level&) = delete;
    ~Level() { --parser_.depth_; }

   private:
    ExpressionParser& parser_;
  };

 private:
  Expression& Make(Expression::Kind kind, std::initializer_list<Node> operands = {});
  Node Binary(std::string_view op, Node left, Node right);
  Node ParseOr();
  Node ParseAnd();
  Node ParseNot();
  Node ParseComparison();
  Node ParseArithmetic(size_t precedence);
  Node ParseUnary();
  Node ParseFilters(Node operand);
  Node ParseTest(Node operand);
  Node ParsePostfix(Node owner);
  Node ParseSubscript(Node owner);
  Node ParsePrimary();
  Node ParseLiteral();
  Node ParseItems(Expression::Kind kind, std::string_view close);
  Expression& Apply(std::string_view what, const Builtin* (*find)(std::string_view), Node operand);
  void ParseArguments(Expression& call);

  Program& program_;
  size_t position_ = 0;
  int depth_ = 0;
  absl::Status error_;
  bool lacks_syntax_ = false;
  // With the line where each comes first.
  std::map<std::string, int> lacking_;
};

}  // namespace onnxd::jinja
