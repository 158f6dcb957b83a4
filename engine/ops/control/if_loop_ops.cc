// If, Loop and SequenceMap.
#include <limits>

#include "absl/strings/str_cat.h"
#include "engine/base/text.h"
#include "engine/graph/operator_registry.h"
#include "engine/ops/control/body.h"
#include "engine/ops/control/stacker.h"

namespace onnxd {
namespace {

absl::Status CheckOutputCount(const Body& body, std::string_view name, int expected) {
  if (body.num_outputs() == expected) return absl::OkStatus();
  return Invalid("%s must have %s to fit the node, but has %d", name, Counted(expected, "output"),
                 body.num_outputs());
}

class If final : public ControlFlow {
 public:
  If(Body then_branch, Body else_branch)
      : then_(std::move(then_branch)), else_(std::move(else_branch)) {}

  absl::Status Infer(InferContext& ctx) const override {
    if (SurelyDiffer(ctx.input(0).size(), 1)) return Invalid("the condition must hold one element");
    const Tensor* condition = ctx.constant(0);
    std::optional<std::vector<ValueInfo>> taken[2];
    for (const bool value : {false, true}) {
      if (condition != nullptr && (condition->IntAt(0) != 0) != value) continue;
      // A branch that does not fit these shapes yields nullopt; a run that takes that branch fails.
      taken[value ? 1 : 0] = Outputs(value ? then_ : else_, ctx);
    }
    for (int i = 0; i < ctx.num_outputs(); ++i) {
      const absl::StatusOr<ValueInfo> general = EitherOf(then_.General(i), else_.General(i));
      RETURN_IF_ERROR(At(absl::StrCat("output ", i, " of the two branches"), general.status()));
      ValueInfo info = *general;
      if (taken[0] || taken[1]) {
        const std::vector<ValueInfo>& one = taken[0] ? *taken[0] : *taken[1];
        const std::vector<ValueInfo>& other = taken[1] ? *taken[1] : *taken[0];
        ASSIGN_OR_RETURN(info, EitherOf(one[i], other[i]));
        info.optional = general->optional;
      }
      ctx.set_output(i, info);
    }
    return absl::OkStatus();
  }

 private:
  static std::optional<std::vector<ValueInfo>> Outputs(const Body& branch, const NodeInfo& node) {
    std::vector<ValueInfo> outputs;
    if (IsAboutToRun(node)) {
      outputs.reserve(branch.num_outputs());
      for (int i = 0; i < branch.num_outputs(); ++i) outputs.push_back(branch.General(i));
      return outputs;
    }
    absl::StatusOr<std::vector<ValueInfo>> inferred = branch.Infer({}, node);
    if (!inferred.ok()) return std::nullopt;
    return *std::move(inferred);
  }

  absl::Status Run(RunContext& run) const override {
    const Body& branch = run.input_tensor(0).IntAt(0) != 0 ? then_ : else_;
    ASSIGN_OR_RETURN(const std::vector<Value> outputs, Body::Runs(branch, run).Next({}));
    for (int i = 0; i < run.num_outputs(); ++i) RETURN_IF_ERROR(run.SetOutput(i, outputs[i]));
    return absl::OkStatus();
  }

  Body then_;
  Body else_;
};

OperatorOr MakeIf(NodeReader& node) {
  const auto then_graph = node.Graph("then_branch", {});
  const auto else_graph = node.Graph("else_branch", {});
  if (!then_graph || !else_graph) return Invalid("a branch is invalid");
  Body then_branch(then_graph, node.num_inputs());
  Body else_branch(else_graph, then_branch.end_of_captures());
  node.Refuse(CheckOutputCount(then_branch, "then_branch", node.num_outputs()));
  node.Refuse(CheckOutputCount(else_branch, "else_branch", node.num_outputs()));
  return std::make_shared<If>(std::move(then_branch), std::move(else_branch));
}

std::vector<ValueInfo> IterationAndCondition() {
  return {ValueInfo::Of(DType::kInt64, {}), ValueInfo::Of(DType::kBool, {})};
}

// The node's inputs are the trip count, the condition and the carried values. The body's are the
// iteration, the condition and the carried values, and it returns the condition, the carried values
// and the items of the scan outputs.
class Loop final : public ControlFlow {
 public:
  Loop(Body body, int carried) : body_(std::move(body)), carried_(carried) {}

  absl::Status Infer(InferContext& ctx) const override {
    if (const ValueInfo go_on = body_.General(0);
        go_on.dtype != DType::kBool || !go_on.is_tensor()) {
      return Invalid("the body's first output must be a bool, but is %s", go_on.ToString());
    }
    for (int i = 0; i < carried_; ++i) {
      RETURN_IF_ERROR(At(absl::StrCat("carried value ", i, " before and after an iteration"),
                         EitherOf(ctx.input(2 + i), body_.General(1 + i)).status()));
    }
    const std::vector<ValueInfo> results = IterationResults(ctx);
    for (int i = 0; i < ctx.num_outputs(); ++i) {
      ValueInfo info = results[1 + i];
      if (i < carried_) {
        const bool optional = info.optional;
        ASSIGN_OR_RETURN(info, EitherOf(ctx.input(2 + i), info));
        info.optional = optional;
      } else if (!info.is_tensor()) {
        return Invalid("scan output %d must be a tensor, but is %s", i - carried_, info.ToString());
      } else if (info.has_rank) {
        // With zero iterations, a dimension that is known only at run time becomes 0.
        for (int64_t& size : info.shape) size = std::max(size, kUnknown);
        info.shape.insert(info.shape.begin(), kUnknown);
      }
      ctx.set_output(i, info);
    }
    return absl::OkStatus();
  }

 private:
  // What is known of the body's outputs in every iteration. Shapes are propagated only if an
  // iteration leaves the shapes of the loop-carried values unchanged.
  std::vector<ValueInfo> IterationResults(const NodeInfo& node) const {
    if (IsAboutToRun(node)) return GeneralResults();
    const absl::StatusOr<std::vector<ValueInfo>> results = FirstIteration(node);
    bool steady = results.ok();
    for (int i = 0; steady && i < carried_; ++i) {
      const ValueInfo& before = node.input(2 + i);
      const ValueInfo& after = (*results)[1 + i];
      steady = !before.has_rank ||
               (after.has_rank && std::ranges::equal(before.shape, after.shape, SurelyEqual));
    }
    return steady ? *results : GeneralResults();
  }

  std::vector<ValueInfo> GeneralResults() const {
    std::vector<ValueInfo> results(body_.num_outputs());
    for (int i = 0; i < body_.num_outputs(); ++i) results[i] = body_.General(i);
    return results;
  }

  absl::StatusOr<std::vector<ValueInfo>> FirstIteration(const NodeInfo& node) const {
    std::vector<ValueInfo> inputs = IterationAndCondition();
    for (int i = 0; i < carried_; ++i) inputs.push_back(node.input(2 + i).WithoutContent());
    return body_.Infer(inputs, node);
  }

  absl::StatusOr<std::vector<ValueInfo>> FirstIterationOf(const RunContext& run) const {
    std::vector<ValueInfo> infos(run.num_inputs());
    std::vector<const ValueInfo*> inputs(run.num_inputs());
    for (int i = 2; i < run.num_inputs(); ++i) {
      if (run.input_value(i).is_none()) return Invalid("an empty optional tells no shape");
      inputs[i] = &(infos[i] = ValueInfo::Holding(run.input_value(i)));
    }
    return FirstIteration({inputs, {}});
  }

  absl::Status Run(RunContext& run) const override {
    int64_t trip_count = std::numeric_limits<int64_t>::max();
    int64_t go_on = 1;
    if (run.has_input(0)) {
      ASSIGN_OR_RETURN(trip_count, SingleValue(run.input_value(0), "the trip count"));
    }
    if (run.has_input(1)) {
      ASSIGN_OR_RETURN(go_on, SingleValue(run.input_value(1), "the condition"));
    }
    Body::Runs body(body_, run);
    std::vector<Value> inputs(body_.own_inputs());
    for (int i = 0; i < carried_; ++i) inputs[2 + i] = run.input_value(2 + i);
    std::vector<Stacker> scans(body_.num_outputs() - 1 - carried_);
    const bool always = true;
    for (int64_t iteration = 0; iteration < trip_count && go_on != 0; ++iteration) {
      inputs[0] = Tensor::Borrow(DType::kInt64, {}, &iteration);
      inputs[1] = Tensor::Borrow(DType::kBool, {}, &always);
      ASSIGN_OR_RETURN(std::vector<Value> results, body.Next(inputs));
      // The specification ignores the body's condition when the node has no condition input, but
      // exporters and runtimes all honour it, and a loop with neither bound could not end
      // otherwise.
      ASSIGN_OR_RETURN(go_on, SingleValue(results[0], "the body's condition"));
      std::move(results.begin() + 1, results.begin() + 1 + carried_, inputs.begin() + 2);
      for (size_t i = 0; i < scans.size(); ++i)
        RETURN_IF_ERROR(scans[i].Add(results[1 + carried_ + i]));
    }
    for (int i = 0; i < carried_; ++i) RETURN_IF_ERROR(run.SetOutput(i, inputs[2 + i]));
    return SetScanOutputs(scans, run);
  }

  absl::Status SetScanOutputs(const std::vector<Stacker>& scans, RunContext& run) const {
    if (scans.empty()) return absl::OkStatus();
    // With zero iterations, the shapes of the scan outputs' items can come only from shape
    // inference.
    std::vector<ValueInfo> items = GeneralResults();
    if (scans[0].empty()) items = FirstIterationOf(run).value_or(items);
    for (int i = 0; i < std::ssize(scans); ++i) {
      ASSIGN_OR_RETURN(const Tensor stacked, scans[i].Stack(0, items[1 + carried_ + i], run));
      RETURN_IF_ERROR(run.SetOutput(carried_ + i, stacked));
    }
    return absl::OkStatus();
  }

  Body body_;
  int carried_;
};

OperatorOr MakeLoop(NodeReader& node) {
  const int carried = std::max(0, node.num_inputs() - 2);
  // A carried value may change its shape, and even its rank, between iterations.
  std::vector<ValueInfo> inputs = IterationAndCondition();
  for (int i = 0; i < carried; ++i) inputs.push_back(AnyShape(node.input(2 + i)));
  const auto graph = node.Graph("body", inputs);
  if (!graph) return Invalid("the body is invalid");
  Body body(graph, node.num_inputs());
  if (body.num_outputs() < 1 + std::max(carried, node.num_outputs())) {
    return CheckOutputCount(body, "the body", 1 + std::max(carried, node.num_outputs()));
  }
  return std::make_shared<Loop>(std::move(body), carried);
}

class SequenceMap final : public ControlFlow {
 public:
  SequenceMap(Body body, int operands) : body_(std::move(body)), operands_(operands) {}

  absl::Status Infer(InferContext& ctx) const override {
    for (int i = 0; i < ctx.num_outputs(); ++i) {
      ValueInfo info = body_.General(i);
      if (!info.is_tensor())
        return Invalid("the body must return tensors, not %s", info.ToString());
      info.kind = ValueKind::kSequence;
      ctx.set_output(i, info);
    }
    return absl::OkStatus();
  }

 private:
  absl::Status Run(RunContext& run) const override {
    const size_t length = run.input_value(0).items().size();
    for (int i = 0; i < operands_; ++i) {
      const Value& input = run.input_value(i);
      if (input.is_sequence() && input.items().size() != length) {
        return Invalid("input %d must have %s like input 0, but has %d", i,
                       Counted(static_cast<int64_t>(length), "item"), input.items().size());
      }
    }
    Body::Runs body(body_, run);
    std::vector<Value> inputs(body_.own_inputs());
    std::vector<std::vector<Tensor>> mapped(run.num_outputs());
    for (size_t item = 0; item < length; ++item) {
      for (int i = 0; i < operands_; ++i) {
        const Value& input = run.input_value(i);
        inputs[i] = input.is_sequence() ? Value(input.items()[item]) : input;
      }
      ASSIGN_OR_RETURN(const std::vector<Value> results, body.Next(inputs));
      for (int i = 0; i < run.num_outputs(); ++i) mapped[i].push_back(results[i].tensor());
    }
    for (int i = 0; i < run.num_outputs(); ++i) {
      ASSIGN_OR_RETURN(const Value sequence,
                       Value::Sequence(body_.General(i).dtype, std::move(mapped[i])));
      RETURN_IF_ERROR(run.SetOutput(i, sequence));
    }
    return absl::OkStatus();
  }

  Body body_;
  int operands_;
};

OperatorOr MakeSequenceMap(NodeReader& node) {
  std::vector<ValueInfo> inputs;
  for (int i = 0; i < node.num_inputs(); ++i) {
    inputs.emplace_back(node.input(i).WithoutContent()).kind = ValueKind::kTensor;
  }
  const auto graph = node.Graph("body", inputs);
  if (!graph) return Invalid("the body is invalid");
  Body body(graph, node.num_inputs());
  RETURN_IF_ERROR(CheckOutputCount(body, "the body", node.num_outputs()));
  return std::make_shared<SequenceMap>(std::move(body), node.num_inputs());
}

}  // namespace

void RegisterIfLoopOps(OperatorRegistry& ops) {
  const std::vector<int> versions = {1, 11, 13, 16, 19, 21, 23, 24, 25};
  ops.Add({.name = "If", .versions = versions, .make = MakeIf});
  ops.Add({.name = "Loop", .versions = versions, .make = MakeLoop});
  ops.Add({.name = "SequenceMap", .versions = {17}, .make = MakeSequenceMap});
}

}  // namespace onnxd
