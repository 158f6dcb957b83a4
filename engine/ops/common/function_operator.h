// Operators outside the ONNX standard that are defined by a graph of other operators.
#pragma once

#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "engine/graph/operator_registry.h"

namespace onnxd {

// A function body in ONNX's text syntax, which a factory writes for one node:
//
//   FunctionBody body("(X) => (Y)");
//   body.Float("scale", node.Float("scale", 1));
//   body.Add("Y = Mul(X, scale)");
//   return std::move(body).Finish();
//
// The importer inlines the body in place of the node, and checks its nodes like any others. So the
// operator needs no kernel, and is folded, fused and batched as its parts are. The body may refer
// to the node's attributes, as in `alpha: float = @alpha`; the factory must still read them.
// Never put text from the model file into a body.
class FunctionBody {
 public:
  // The version of the default domain that bodies are written in.
  static constexpr int kOpset = 24;

  // Names all of the operator's inputs and outputs, in order.
  explicit FunctionBody(std::string_view signature) : signature_(signature) {}

  // Appends nodes.
  template <typename... Args>
  void Add(const absl::FormatSpec<Args...>& format, const Args&... args) {
    absl::StrAppendFormat(&nodes_, format, args...);
    nodes_ += '\n';
  }

  // Constants that the nodes can read by name.
  void Constant(std::string_view name, absl::StatusOr<Tensor> tensor);
  void Float(std::string_view name, float value);
  void Ints(std::string_view name, Dims values);
  void Ints(std::string_view name, std::initializer_list<int64_t> values);

  // Returns a FunctionOperator, or the error of a constant that could not be allocated.
  OperatorOr Finish() &&;

 private:
  std::string signature_;
  std::string nodes_;
  std::vector<std::pair<std::string, Tensor>> constants_;
  absl::Status status_;
};

// Carries a body from the factory to the importer. It never becomes part of a graph.
class FunctionOperator final : public Operator {
 public:
  using Constants = std::vector<std::pair<std::string, Tensor>>;

  FunctionOperator(std::string text, Constants constants)
      : text_(std::move(text)), constants_(std::move(constants)) {}

  // A complete FunctionProto in ONNX's text syntax.
  const std::string& text() const { return text_; }
  const Constants& constants() const { return constants_; }

  absl::Status Infer(InferContext& ctx) const override;
  Kernel Prepare(const PrepareContext& ctx) const override;

 private:
  std::string text_;
  Constants constants_;
};

// True if an input has no type, because the node that computes it was refused. This node is then
// not emitted, so a factory whose body depends on shapes should return null instead of reporting
// another error.
bool HasRefusedInput(const NodeInfo& node);

// "name: int = @name, ..." for each of the names, to pass attributes of one type on to a node of
// the body. Those that the calling node lacks are left out when the body is imported.
std::string ForwardAttributes(NodeReader& node, std::string_view type,
                              std::initializer_list<std::string_view> names);

// `to = Transpose <perm = [...]> (from)`.
std::string TransposeNode(std::string_view to, std::string_view from, Dims permutation);

}  // namespace onnxd
