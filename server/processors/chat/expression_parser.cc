#include "server/processors/chat/expression_parser.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/processors/chat/builtins.h"

namespace onnxd::jinja {
namespace {

using enum Expression::Kind;
using Node = ExpressionParser::Node;
using LexemeKind = Lexeme::Kind;

constexpr int kMaxExpressionDepth = 100;
constexpr size_t kMaxNamedLacks = 20;
constexpr std::string_view kComparisons[] = {"==", "!=", "<", "<=", ">", ">=", "in"};
// From the loosest to the tightest.
constexpr std::array<std::string_view, 4> kOperators[] = {
    {"+", "-"}, {"~"}, {"*", "/", "//", "%"}, {"**"}};

}  // namespace

const Lexeme& ExpressionParser::Peek(size_t ahead) const {
  const std::vector<Lexeme>& lexemes = program_.lexemes;
  return ok() && position_ + ahead < lexemes.size() ? lexemes[position_ + ahead] : lexemes.back();
}

const Lexeme& ExpressionParser::Next() {
  const Lexeme& lexeme = Peek();
  ++position_;
  return lexeme;
}

bool ExpressionParser::Sees(std::string_view word, size_t ahead) const {
  const Lexeme& lexeme = Peek(ahead);
  return (lexeme.kind == LexemeKind::kSymbol || lexeme.kind == LexemeKind::kName) &&
         lexeme.text == word;
}

bool ExpressionParser::Accept(std::string_view word) {
  if (!Sees(word)) return false;
  ++position_;
  return true;
}

void ExpressionParser::Expect(std::string_view word) {
  if (!Accept(word)) FailExpecting(Quoted(word));
}

std::string_view ExpressionParser::ExpectName() {
  if (Peek().kind != LexemeKind::kName) FailExpecting("a name");
  return Next().text;
}

void ExpressionParser::Fail(std::string_view message) {
  error_.Update(Invalid("line %d: %s", Peek().line, message));
}

void ExpressionParser::FailExpecting(std::string_view expected) {
  Fail(absl::StrCat("expected ", expected, ", but found ",
                    Peek().kind == LexemeKind::kEnd ? "the end" : Quoted(Peek().text)));
}

void ExpressionParser::Lacks(std::string what, int line) {
  if (!ok()) return;
  if (!lacks_syntax_ || lacking_.size() < kMaxNamedLacks)
    lacking_.try_emplace(std::move(what), line);
  lacks_syntax_ = true;
}

void ExpressionParser::LacksIfReached(std::string what, Expression& node) {
  node.kind = kLacking;
  if (ok() && lacking_.size() < kMaxNamedLacks) lacking_.try_emplace(std::move(what), node.line);
}

std::string ExpressionParser::DescribeLacks() const {
  const auto describe = [](std::string* out, const auto& lack) {
    absl::StrAppend(out, lack.first, " (line ", lack.second, ")");
  };
  return absl::StrCat("onnxd lacks ", absl::StrJoin(lacking_, ", ", describe));
}

absl::Status ExpressionParser::status() const {
  return lacks_syntax_ ? Unsupported("%s", DescribeLacks()) : error_;
}

ExpressionParser::Level::Level(ExpressionParser& parser) : parser_(parser) {
  if (++parser.depth_ > kMaxExpressionDepth) parser.Fail("it is nested too deeply");
}

Expression& ExpressionParser::Make(Expression::Kind kind, std::initializer_list<Node> operands) {
  return program_.expressions.emplace_back(
      Expression{.kind = kind, .line = Peek().line, .operands = operands});
}

Node ExpressionParser::Constant(Value value) {
  Expression& node = Make(kConstant);
  node.constant = std::move(value);
  return &node;
}

Node ExpressionParser::Binary(std::string_view op, Node left, Node right) {
  Expression& node = Make(kArithmetic, {left, right});
  node.name = op;
  if (op == "**") LacksIfReached("the operator \"**\"", node);
  return &node;
}

Node ExpressionParser::ParseTuple(bool conditional) {
  const auto parse = [&] { return conditional ? ParseExpression() : ParseOr(); };
  const Node first = parse();
  if (!Sees(",")) return first;
  Expression& tuple = Make(kTuple, {first});
  while (Accept(",") && !Sees(")") && !Sees("}}") && !Sees("%}")) tuple.operands.push_back(parse());
  return &tuple;
}

Node ExpressionParser::ParseExpression() {
  const Level level(*this);
  Node node = ParseOr();
  while (Accept("if")) {
    const Node condition = ParseOr();
    const Node otherwise = Accept("else") ? ParseExpression() : Constant({});
    node = &Make(kConditional, {condition, node, otherwise});
  }
  return node;
}

Node ExpressionParser::ParseOr() {
  Node node = ParseAnd();
  while (Accept("or")) node = &Make(kOr, {node, ParseAnd()});
  return node;
}

Node ExpressionParser::ParseAnd() {
  Node node = ParseNot();
  while (Accept("and")) node = &Make(kAnd, {node, ParseNot()});
  return node;
}

Node ExpressionParser::ParseNot() {
  if (!Accept("not")) return ParseComparison();
  const Level level(*this);
  return &Make(kNot, {ParseNot()});
}

Node ExpressionParser::ParseComparison() {
  const Node first = ParseArithmetic(0);
  Expression* chain = nullptr;
  while (true) {
    const bool negates = Sees("not") && Sees("in", 1) && Accept("not");
    if (std::ranges::none_of(kComparisons, [&](std::string_view op) { return Sees(op); })) break;
    const std::string_view op = Next().text;
    if (chain == nullptr) chain = &Make(kComparison, {first});
    chain->names.push_back(negates ? "not in" : op);
    chain->operands.push_back(ParseArithmetic(0));
  }
  return chain != nullptr ? chain : first;
}

Node ExpressionParser::ParseArithmetic(size_t precedence) {
  if (precedence == std::size(kOperators)) return ParseFilters(ParseUnary());
  Node node = ParseArithmetic(precedence + 1);
  while (std::ranges::any_of(kOperators[precedence], [&](auto op) { return Sees(op); })) {
    const std::string_view op = Next().text;
    node = Binary(op, node, ParseArithmetic(precedence + 1));
  }
  return node;
}

// A sign is a multiplication, which gives -0.0 too. Only a number may have one.
Node ExpressionParser::ParseUnary() {
  const Level level(*this);
  if (!Sees("-") && !Sees("+")) return ParsePostfix(ParsePrimary());
  const Node factor = Constant({int64_t{Next().text == "-" ? -1 : 1}});
  return Binary("*", factor, Binary("-", ParseUnary(), Constant(Count(0))));
}

Node ExpressionParser::ParseFilters(Node operand) {
  while (Sees("|") || Sees("is")) {
    if (Next().text == "is") {
      operand = ParseTest(operand);
      continue;
    }
    Expression& filter = Apply("filter", FindFilter, operand);
    if (Accept("(")) ParseArguments(filter);
    operand = &filter;
  }
  return operand;
}

// One argument may follow without parentheses.
Node ExpressionParser::ParseTest(Node operand) {
  const bool negates = Accept("not");
  Expression& test = Apply("test", FindTest, operand);
  const bool is_word = Peek().kind > LexemeKind::kSymbol;
  if (Accept("(")) {
    ParseArguments(test);
  } else if (Sees("[") || Sees("{") || (is_word && !Sees("else") && !Sees("or") && !Sees("and"))) {
    test.operands.push_back(ParsePostfix(ParsePrimary()));
  }
  return negates ? &Make(kNot, {&test}) : &test;
}

Expression& ExpressionParser::Apply(std::string_view what, const Builtin* (*find)(std::string_view),
                                    Node operand) {
  Expression& node = Make(kApply, {operand});
  const std::string_view name = ExpectName();
  node.builtin = find(name);
  if (node.builtin == nullptr) LacksIfReached(absl::StrCat("the ", what, " ", Quoted(name)), node);
  return node;
}

void ExpressionParser::ParseArguments(Expression& call) {
  while (ok() && !Sees(")")) {
    if (Accept("*") || Accept("**")) LacksIfReached("arguments with \"*\"", call);
    if (Sees("=", 1)) {
      call.names.push_back(ExpectName());
      Next();
    } else if (!call.names.empty()) {
      FailExpecting("an argument with a name");
    }
    call.operands.push_back(ParseExpression());
    if (!Accept(",")) break;
  }
  Expect(")");
}

Node ExpressionParser::ParsePostfix(Node owner) {
  while (true) {
    if (Accept("[")) {
      owner = ParseSubscript(owner);
    } else if (Accept("(")) {
      Expression& call = Make(kCall, {owner});
      ParseArguments(call);
      owner = &call;
    } else if (!Accept(".")) {
      return owner;
    } else if (Peek().kind == LexemeKind::kInteger) {
      owner = &Make(kItem, {owner, ParseLiteral()});
    } else if (Sees("(", 1)) {
      Expression& call = Apply("method", FindMethod, owner);
      Next();
      ParseArguments(call);
      owner = &call;
    } else {
      owner = &Make(kItem, {owner, Constant(Borrow(ExpectName()))});
    }
  }
}

Node ExpressionParser::ParseSubscript(Node owner) {
  const auto bound = [&] {
    return Sees(":") || Sees("]") ? Constant({None()}) : ParseExpression();
  };
  Expression& node = Make(kItem, {owner, Sees(":") ? bound() : ParseExpression()});
  if (Accept(":")) {
    node.kind = kSlice;
    node.operands.push_back(bound());
    node.operands.push_back(Accept(":") ? bound() : Constant({None()}));
  }
  Expect("]");
  return &node;
}

Node ExpressionParser::ParsePrimary() {
  if (Accept("[")) return ParseItems(kList, "]");
  if (Accept("{")) return ParseItems(kDict, "}");
  if (Accept("(")) {
    const Node inner = Sees(")") ? &Make(kTuple) : ParseTuple();
    Expect(")");
    return inner;
  }
  if (Accept("true") || Accept("True")) return Constant({true});
  if (Accept("false") || Accept("False")) return Constant({false});
  if (Accept("none") || Accept("None")) return Constant({None()});
  if (Peek().kind != LexemeKind::kName) return ParseLiteral();
  Expression& variable = Make(kVariable);
  variable.name = Next().text;
  return &variable;
}

Node ExpressionParser::ParseLiteral() {
  const Lexeme& lexeme = Peek();
  Value value;
  if (lexeme.kind == LexemeKind::kString) {
    // Strings in a row are one.
    std::string& text = program_.lexemes[position_++].text;
    while (Peek().kind == LexemeKind::kString) text += Next().text;
    return Constant(Borrow(text));
  }
  if (lexeme.kind == LexemeKind::kInteger) {
    if (!absl::SimpleAtoi(lexeme.text, &value.content.emplace<int64_t>())) {
      Lacks("integers of more than 64 bits", lexeme.line);
    }
  } else if (lexeme.kind != LexemeKind::kFloat ||
             !absl::SimpleAtod(lexeme.text, &value.content.emplace<double>())) {
    FailExpecting("an expression");
  }
  Next();
  return Constant(value);
}

Node ExpressionParser::ParseItems(Expression::Kind kind, std::string_view close) {
  Expression& node = Make(kind);
  while (ok() && !Sees(close)) {
    node.operands.push_back(ParseExpression());
    if (kind == kDict) {
      Expect(":");
      node.operands.push_back(ParseExpression());
    }
    if (!Accept(",")) break;
  }
  Expect(close);
  return &node;
}

}  // namespace onnxd::jinja
