// Einsum, as a chain of matmuls from left to right.
#include <algorithm>
#include <map>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "engine/base/text.h"
#include "engine/graph/evaluate.h"
#include "engine/graph/operator_registry.h"
#include "engine/kernels/movement/transpose.h"
#include "engine/ops/common/numbers.h"
#include "engine/ops/matmul/matmul.h"

namespace onnxd {
namespace {

// A label is a letter, or -1, -2 and so on for the axes of an ellipsis, counted from the back.
using Labels = Shape;
constexpr std::string_view kEllipsis = "...";

bool Has(const Labels& labels, int64_t label) { return std::ranges::count(labels, label) > 0; }

Labels Joined(Labels first, const Labels& second, const Labels& third = {}) {
  first.insert(first.end(), second.begin(), second.end());
  first.insert(first.end(), third.begin(), third.end());
  return first;
}

// The subscripts of one operand, or of the output.
struct Term {
  static std::optional<Term> Parse(std::string_view text) {
    Term term = {std::string(text), text.find(kEllipsis)};
    if (term.has_ellipsis()) term.letters.erase(term.ellipsis_at, kEllipsis.size());
    return std::ranges::all_of(term.letters, absl::ascii_isalpha) ? std::optional(term)
                                                                  : std::nullopt;
  }

  bool has_ellipsis() const { return ellipsis_at != std::string::npos; }

  Labels Expand(int64_t ellipsis_axes) const {
    Labels labels(letters.begin(), letters.end());
    for (int64_t axis = 1; has_ellipsis() && axis <= ellipsis_axes; ++axis) {
      labels.insert(labels.begin() + ellipsis_at, -axis);
    }
    return labels;
  }

  std::string letters;
  size_t ellipsis_at;
};

// An equation, applied to operands of known ranks.
struct Contraction {
  Shape ShapeOf(const Labels& labels) const {
    Shape shape;
    for (const int64_t label : labels) shape.push_back(sizes.at(label));
    return shape;
  }
  int64_t Count(const Labels& labels) const { return ElementCount(ShapeOf(labels)); }

  std::vector<Labels> inputs;
  Labels output;
  std::map<int64_t, int64_t> sizes;
};

struct Operand {
  Tensor tensor;
  Labels labels;
};

// The operand with its axes in the given order, and then as `shape`. It takes the diagonal where a
// label is repeated, and broadcasts where one is missing or has size 1.
absl::StatusOr<Tensor> Arrange(const Contraction& contraction, const Operand& operand,
                               const Labels& order, Dims shape, Parallel& parallel) {
  const Tensor& from = operand.tensor;
  RETURN_IF_ERROR(CheckElementCount(shape));
  const Shape own_strides = Strides(from.shape());
  Shape strides(order.size(), 0);
  for (size_t axis = 0; axis < operand.labels.size(); ++axis) {
    const auto place = std::ranges::find(order, operand.labels[axis]);
    if (from.dim(axis) != 1) strides[place - order.begin()] += own_strides[axis];
  }
  const simd::StridedCopy copy(from.dtype(), contraction.ShapeOf(order), strides);
  if (copy.is_one_run()) return from.View(shape);
  ASSIGN_OR_RETURN(Tensor to, Tensor::Allocate(from.dtype(), shape));
  copy.Run(from.data(), to.mutable_data(), parallel);
  return to;
}

// Multiplies two operands, and sums over the labels that are not `needed` afterwards.
absl::StatusOr<Operand> Contract(const Contraction& contraction, const Operand& a, const Operand& b,
                                 const Labels& needed, const RunEnvironment& environment) {
  Labels stack;
  Labels rows;
  Labels columns;
  Labels contracted;
  for (const auto& [label, size] : contraction.sizes) {
    const bool in_a = Has(a.labels, label);
    const bool in_b = Has(b.labels, label);
    if (!in_a && !in_b) continue;
    (!Has(needed, label) ? contracted
     : in_a && in_b      ? stack
     : in_a              ? rows
                         : columns)
        .push_back(label);
  }
  const auto as_matrices = [&](const Operand& operand, const Labels& first, const Labels& second) {
    return Arrange(
        contraction, operand, Joined(stack, first, second),
        Shape{contraction.Count(stack), contraction.Count(first), contraction.Count(second)},
        environment.parallel);
  };
  ASSIGN_OR_RETURN(const Tensor left, as_matrices(a, rows, contracted));
  ASSIGN_OR_RETURN(const Tensor right, as_matrices(b, contracted, columns));
  ASSIGN_OR_RETURN(const Tensor product, Evaluate(MatMulOperator({}), {left, right}, environment));
  const Labels labels = Joined(stack, rows, columns);
  return Operand{product.View(contraction.ShapeOf(labels)), labels};
}

// Sums an operand over the labels that are not `needed`, by multiplying it with ones.
absl::StatusOr<Operand> SumOut(const Contraction& contraction, const Operand& operand,
                               const Labels& needed, const RunEnvironment& environment) {
  if (std::ranges::all_of(operand.labels, [&](int64_t label) { return Has(needed, label); })) {
    return operand;
  }
  ASSIGN_OR_RETURN(const Tensor one, NumberTypes::Visit(operand.tensor.dtype(), []<typename T>() {
                     return Tensor::Scalar<T>(1);
                   }));
  return Contract(contraction, operand, {one, {}}, needed, environment);
}

absl::Status Compute(const Contraction& contraction, RunContext& run) {
  Tensor& output = run.output_tensor(0);
  if (std::ranges::any_of(contraction.sizes, [](const auto& entry) { return entry.second == 0; })) {
    std::fill_n(output.mutable_data(), output.byte_size(), std::byte{0});
    return absl::OkStatus();
  }
  std::map<int64_t, int> last_input;
  for (int i = 0; i < run.num_inputs(); ++i) {
    for (const int64_t label : contraction.inputs[i]) last_input[label] = i;
  }
  Operand total;
  for (int i = 0; i < run.num_inputs(); ++i) {
    Labels needed = contraction.output;
    for (const auto& [label, last] : last_input) {
      if (last > i) needed.push_back(label);
    }
    ASSIGN_OR_RETURN(Operand next, SumOut(contraction, {run.input_tensor(i), contraction.inputs[i]},
                                          Joined(needed, total.labels), run.environment()));
    ASSIGN_OR_RETURN(total,
                     i == 0 ? next : Contract(contraction, total, next, needed, run.environment()));
  }
  ASSIGN_OR_RETURN(const Tensor result,
                   Arrange(contraction, total, contraction.output, output.shape(), run.parallel()));
  CopyElements(output.dtype(), result.data(), output.size(), output.mutable_data());
  return absl::OkStatus();
}

class Einsum final : public Operator {
 public:
  Einsum(std::vector<Term> inputs, Term output)
      : inputs_(std::move(inputs)), output_(std::move(output)) {}

  absl::Status Infer(InferContext& ctx) const override {
    ASSIGN_OR_RETURN(const Contraction contraction, BindShapes(ctx));
    ctx.set_output_shape(0, contraction.ShapeOf(contraction.output));
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    return [contraction = *BindShapes(ctx)](RunContext& run) { return Compute(contraction, run); };
  }

  // The batch axes must share one label, which the output keeps and no other axis has.
  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    const Contraction contraction = *BindShapes(ctx);
    for (int axis = 0; axis < std::ssize(contraction.output); ++axis) {
      const int64_t label = contraction.output[axis];
      bool fits = true;
      for (int i = 0; i < ctx.num_inputs(); ++i) {
        for (int own = 0; own < ctx.input(i).rank(); ++own) {
          const int64_t size = ctx.input(i).dim(own);
          const bool labelled = contraction.inputs[i][own] == label;
          fits = fits && (own == ctx.batch_axis(i)
                              ? labelled && SurelyEqual(size, contraction.sizes.at(label))
                              : !labelled || size == 1);
        }
      }
      if (fits) return axis;
    }
    return std::nullopt;
  }

  double Flops(const NodeInfo& node) const override {
    const Contraction contraction = *BindShapes(node);
    double products = 1;
    for (const auto& [label, size] : contraction.sizes) products *= static_cast<double>(size);
    return 2 * products;
  }

 private:
  absl::StatusOr<Contraction> BindShapes(const NodeInfo& node) const {
    Contraction contraction;
    int64_t ellipsis_axes = 0;
    for (int i = 0; i < node.num_inputs(); ++i) {
      if (!node.has_input(i)) return Invalid("input %d is left out", i);
      const ValueInfo& input = node.input(i);
      const int64_t spare_axes = input.rank() - std::ssize(inputs_[i].letters);
      if (spare_axes < 0 || (spare_axes > 0 && !inputs_[i].has_ellipsis())) {
        return Invalid("input %d has %d axes, but the equation gives it %d letters", i,
                       input.rank(), inputs_[i].letters.size());
      }
      ellipsis_axes = std::max(ellipsis_axes, spare_axes);
      const Labels& labels = contraction.inputs.emplace_back(inputs_[i].Expand(spare_axes));
      for (int axis = 0; axis < input.rank(); ++axis) {
        int64_t& size = contraction.sizes.try_emplace(labels[axis], 1).first->second;
        const absl::StatusOr<Shape> both = Broadcast(Shape{size}, Shape{input.dim(axis)});
        if (!both.ok()) {
          return Invalid("axis %d of input %d has size %d, but its subscript has size %d elsewhere",
                         axis, i, input.dim(axis), size);
        }
        size = both->front();
      }
    }
    contraction.output = output_.Expand(ellipsis_axes);
    return contraction;
  }

  std::vector<Term> inputs_;
  Term output_;
};

OperatorOr MakeEinsum(NodeReader& node) {
  const std::string equation = absl::StrReplaceAll(node.String("equation"), {{" ", ""}});
  const auto refuse = [&](std::string_view reason) {
    return Invalid("the equation %s %s", Quoted(equation), reason);
  };
  constexpr std::string_view kSyntax = "must be terms of letters, each with at most one ellipsis";
  const size_t arrow = equation.find("->");
  std::vector<Term> inputs;
  std::map<char, int> uses;
  for (const std::string_view text :
       absl::StrSplit(std::string_view(equation).substr(0, arrow), ',')) {
    std::optional<Term> term = Term::Parse(text);
    if (!term) return refuse(kSyntax);
    for (const char letter : term->letters) ++uses[letter];
    inputs.push_back(*std::move(term));
  }
  if (std::ssize(inputs) != node.num_inputs()) {
    return refuse(absl::StrCat("has ", Counted(std::ssize(inputs), "term"), " for ",
                               Counted(node.num_inputs(), "input")));
  }
  // With no arrow, the output has the ellipsis and then the letters that occur once, in order.
  std::optional<Term> output =
      Term::Parse(arrow == std::string::npos ? kEllipsis : equation.substr(arrow + 2));
  if (!output) return refuse(kSyntax);
  for (const auto& [letter, count] : uses) {
    if (arrow == std::string::npos && count == 1) output->letters += letter;
  }
  for (const char letter : output->letters) {
    if (uses.erase(letter) == 0)
      return refuse("has an output letter twice, or one that no input has");
  }
  return std::make_shared<Einsum>(std::move(inputs), *std::move(output));
}

}  // namespace

void RegisterEinsumOps(OperatorRegistry& ops) {
  ops.Add({.name = "Einsum", .versions = {12, 28}, .types = NumberTypes::kSet, .make = MakeEinsum});
}

}  // namespace onnxd
