// Scan, and its opset 8 form, in which every operand has a batch axis.
#include "absl/strings/str_cat.h"
#include "engine/base/text.h"
#include "engine/graph/operator_registry.h"
#include "engine/ops/control/body.h"
#include "engine/ops/control/stacker.h"

namespace onnxd {
namespace {

struct Direction {
  int64_t axis = 0;
  bool reversed = false;
};

absl::StatusOr<ValueInfo> WithoutAxis(const ValueInfo& whole, int64_t axis) {
  ValueInfo part = whole.WithoutContent();
  if (!part.has_rank) return part;
  ASSIGN_OR_RETURN(const int position, ResolveAxis(axis, part.rank()));
  part.shape.erase(part.shape.begin() + position);
  return part;
}

absl::StatusOr<Tensor> SliceAt(const Tensor& whole, int axis, int64_t index) {
  Shape shape = whole.shape();
  shape.erase(shape.begin() + axis);
  return CutTensor(whole, axis, index, shape);
}

// The body takes the states and one slice of each scanned input, and returns the states and one
// slice of each scan output.
class ScanBody {
 public:
  ScanBody(Body body, int states, std::vector<Direction> inputs, std::vector<Direction> outputs)
      : body_(std::move(body)),
        states_(states),
        inputs_(std::move(inputs)),
        outputs_(std::move(outputs)) {}

  int operands() const { return states_ + static_cast<int>(inputs_.size()); }
  int states() const { return states_; }

  static absl::StatusOr<std::vector<ValueInfo>> InputsFor(std::vector<ValueInfo> operands,
                                                          std::span<const Direction> scanned) {
    for (size_t i = 0; i < scanned.size(); ++i) {
      ValueInfo& operand = operands[operands.size() - scanned.size() + i];
      ASSIGN_OR_RETURN(operand, WithoutAxis(operand, scanned[i].axis));
    }
    return operands;
  }

  absl::StatusOr<std::vector<ValueInfo>> Infer(const std::vector<ValueInfo>& operands,
                                               const NodeInfo& node) const {
    ASSIGN_OR_RETURN(const std::vector<ValueInfo> inputs, InputsFor(operands, inputs_));
    int64_t length = kUnknown;
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const ValueInfo& scanned = operands[states_ + i];
      const int64_t size =
          scanned.has_rank ? scanned.dim(static_cast<int>(inputs_[i].axis)) : kUnknown;
      if (SurelyDiffer(size, length)) {
        return Invalid("the scanned inputs must be equally long, but have %d and %d items", length,
                       size);
      }
      if (!IsKnown(length)) length = size;
    }
    ASSIGN_OR_RETURN(std::vector<ValueInfo> results, body_.Infer(inputs, node));
    for (int i = 0; i < std::ssize(results); ++i) {
      if (!results[i].is_tensor()) return Invalid("the body must return tensors only");
      if (i < states_) {
        RETURN_IF_ERROR(At(absl::StrCat("state ", i, " before and after an iteration"),
                           EitherOf(operands[i], results[i]).status()));
        results[i] = operands[i];
      } else if (results[i].has_rank) {
        ASSIGN_OR_RETURN(results[i].shape,
                         WithNewAxis(results[i].shape, outputs_[i - states_].axis, length));
      }
    }
    return results;
  }

  // The operands must already have been validated by Infer.
  absl::StatusOr<std::vector<Tensor>> Run(const std::vector<Tensor>& operands, RunContext& run,
                                          std::span<const ValueInfo> inferred) const {
    Body::Runs body(body_, run);
    std::vector<Value> inputs(body_.own_inputs());
    std::copy_n(operands.begin(), states_, inputs.begin());
    const int64_t length = operands[states_].dim(static_cast<int>(inputs_[0].axis));
    std::vector<Stacker> scans(outputs_.size());
    for (int64_t iteration = 0; iteration < length; ++iteration) {
      for (size_t i = 0; i < inputs_.size(); ++i) {
        const Tensor& whole = operands[states_ + i];
        ASSIGN_OR_RETURN(const int axis, ResolveAxis(inputs_[i].axis, whole.rank()));
        ASSIGN_OR_RETURN(
            inputs[states_ + i],
            SliceAt(whole, axis, inputs_[i].reversed ? length - 1 - iteration : iteration));
      }
      ASSIGN_OR_RETURN(std::vector<Value> results, body.Next(inputs));
      for (int i = 0; i < states_; ++i) {
        if (results[i].tensor().shape() != operands[i].shape()) {
          return Invalid("state %d must stay %s, but an iteration makes it %s", i,
                         operands[i].TypeString(), results[i].tensor().TypeString());
        }
        inputs[i] = std::move(results[i]);
      }
      for (size_t i = 0; i < scans.size(); ++i) RETURN_IF_ERROR(scans[i].Add(results[states_ + i]));
    }
    std::vector<Tensor> outputs(states_ + scans.size());
    for (int i = 0; i < states_; ++i) outputs[i] = inputs[i].tensor();
    for (size_t i = 0; i < scans.size(); ++i) {
      if (outputs_[i].reversed) scans[i].Reverse();
      ASSIGN_OR_RETURN(const ValueInfo item, WithoutAxis(inferred[states_ + i], outputs_[i].axis));
      ASSIGN_OR_RETURN(outputs[states_ + i], scans[i].Stack(outputs_[i].axis, item, run));
    }
    return outputs;
  }

 private:
  Body body_;
  int states_;
  std::vector<Direction> inputs_;
  std::vector<Direction> outputs_;
};

// The node's own operands, without the batch axis that they have in opset 8.
absl::StatusOr<std::vector<ValueInfo>> OperandInfos(const NodeInfo& node, int count, bool batched) {
  std::vector<ValueInfo> operands(count);
  for (int i = 0; i < count; ++i) {
    ASSIGN_OR_RETURN(operands[i],
                     batched ? WithoutAxis(node.input(1 + i), 0) : node.input(i).WithoutContent());
  }
  return operands;
}

class Scan final : public Operator {
 public:
  Scan(ScanBody body, bool batched) : body_(std::move(body)), batched_(batched) {}

  bool InfersWithoutRanks() const override { return true; }
  Folding folding() const override { return Folding::kNever; }

  absl::Status Infer(InferContext& ctx) const override {
    ASSIGN_OR_RETURN(std::vector<ValueInfo> results, InferOneSample(ctx));
    const int64_t batch_size = batched_ && ctx.input(1).has_rank ? ctx.input(1).dim(0) : kUnknown;
    for (int i = 0; batched_ && i <= body_.operands(); ++i) {
      if (!ctx.has_input(i) || !ctx.input(i).has_rank) continue;
      if ((i == 0 && ctx.input(0).rank() != 1) || SurelyDiffer(ctx.input(i).dim(0), batch_size)) {
        return Invalid("input %d must have the same batch size as input 1", i);
      }
    }
    for (int i = 0; i < ctx.num_outputs(); ++i) {
      if (batched_ && results[i].has_rank)
        results[i].shape.insert(results[i].shape.begin(), batch_size);
      ctx.set_output(i, results[i]);
    }
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    return [this, inferred = InferOneSample(ctx)](RunContext& run) -> absl::Status {
      RETURN_IF_ERROR(inferred.status());
      std::vector<Tensor> operands(body_.operands());
      for (int i = 0; i < body_.operands(); ++i)
        operands[i] = run.input_tensor(batched_ ? i + 1 : i);
      ASSIGN_OR_RETURN(
          const std::vector<Tensor> outputs,
          batched_ ? RunSamples(operands, run, *inferred) : body_.Run(operands, run, *inferred));
      for (int i = 0; i < run.num_outputs(); ++i) RETURN_IF_ERROR(run.SetOutput(i, outputs[i]));
      return absl::OkStatus();
    };
  }

 private:
  absl::StatusOr<std::vector<ValueInfo>> InferOneSample(const NodeInfo& node) const {
    ASSIGN_OR_RETURN(const std::vector<ValueInfo> operands,
                     OperandInfos(node, body_.operands(), batched_));
    return body_.Infer(operands, node);
  }

  // Each sample has a length of its own, and its scan outputs are padded with zeros.
  absl::StatusOr<std::vector<Tensor>> RunSamples(const std::vector<Tensor>& operands,
                                                 RunContext& run,
                                                 std::span<const ValueInfo> inferred) const {
    const int64_t longest = operands.back().dim(1);
    std::vector<Stacker> samples(inferred.size());
    for (int64_t sample = 0; sample < operands[0].dim(0); ++sample) {
      RETURN_IF_ERROR(run.CheckInterrupt());
      const int64_t length = run.has_input(0) ? run.input_tensor(0).IntAt(sample) : longest;
      if (length < 0 || length > longest) {
        return Invalid("sequence length %d is outside [0, %d]", length, longest);
      }
      std::vector<Tensor> parts(operands.size());
      for (int i = 0; i < std::ssize(parts); ++i) {
        ASSIGN_OR_RETURN(parts[i], SliceAt(operands[i], 0, sample));
        if (i >= body_.states()) parts[i] = parts[i].View(WithLength(parts[i], length));
      }
      ASSIGN_OR_RETURN(const std::vector<Tensor> results, body_.Run(parts, run, inferred));
      for (int i = 0; i < std::ssize(results); ++i) {
        const Tensor& result = results[i];
        ASSIGN_OR_RETURN(
            Tensor padded,
            Tensor::Zeros(result.dtype(),
                          i < body_.states() ? result.shape() : WithLength(result, longest)));
        CopyElements(result.dtype(), result.data(), result.size(), padded.mutable_data());
        RETURN_IF_ERROR(padded.ReserveCharacters());
        RETURN_IF_ERROR(samples[i].Add(padded));
      }
    }
    std::vector<Tensor> outputs(samples.size());
    for (size_t i = 0; i < samples.size(); ++i) {
      ASSIGN_OR_RETURN(outputs[i], samples[i].Stack(0, inferred[i], run));
    }
    return outputs;
  }

  static Shape WithLength(const Tensor& tensor, int64_t length) {
    Shape shape = tensor.shape();
    shape[0] = length;
    return shape;
  }

  ScanBody body_;
  bool batched_;
};

std::vector<Direction> ReadDirections(NodeReader& node, std::string_view axes_name,
                                      std::string_view directions_name, int64_t count) {
  const auto read = [&](std::string_view name) {
    std::vector<int64_t> values = node.Ints(name);
    if (!values.empty() && std::ssize(values) != count) {
      node.Refuse(Invalid("attribute %s must have %s, but has %d", Quoted(name),
                          Counted(count, "value"), values.size()));
    }
    values.resize(count);
    return values;
  };
  const std::vector<int64_t> axes = read(axes_name);
  const std::vector<int64_t> reversed = read(directions_name);
  std::vector<Direction> directions(count);
  for (int64_t i = 0; i < count; ++i) {
    if (reversed[i] != 0 && reversed[i] != 1) {
      node.Refuse(Invalid("a direction must be 0 or 1, but is %d", reversed[i]));
    }
    directions[i] = {axes[i], reversed[i] != 0};
  }
  return directions;
}

OperatorOr MakeScan(NodeReader& node) {
  const bool batched = node.version() < 9;
  const int operands = node.num_inputs() - (batched ? 1 : 0);
  const int64_t scanned = node.Int("num_scan_inputs");
  if (scanned < 1 || scanned > operands) {
    return Invalid("num_scan_inputs must be from 1 to %d, but is %d", operands, scanned);
  }
  const int states = operands - static_cast<int>(scanned);
  std::vector<Direction> inputs =
      ReadDirections(node, batched ? "" : "scan_input_axes",
                     batched ? "directions" : "scan_input_directions", scanned);
  ASSIGN_OR_RETURN(const std::vector<ValueInfo> infos, OperandInfos(node, operands, batched));
  ASSIGN_OR_RETURN(const std::vector<ValueInfo> body_inputs, ScanBody::InputsFor(infos, inputs));
  const auto graph = node.Graph("body", body_inputs);
  if (!graph) return Invalid("the body is invalid");
  if (graph->num_outputs() != node.num_outputs() || node.num_outputs() < states) {
    return Invalid(
        "the node and its body must have the same outputs, one for each of %s first, but have %d "
        "and %d",
        Counted(states, "state"), node.num_outputs(), graph->num_outputs());
  }
  std::vector<Direction> outputs =
      ReadDirections(node, batched ? "" : "scan_output_axes",
                     batched ? "" : "scan_output_directions", node.num_outputs() - states);
  return std::make_shared<Scan>(
      ScanBody({graph, node.num_inputs()}, states, std::move(inputs), std::move(outputs)), batched);
}

}  // namespace

void RegisterScanOps(OperatorRegistry& ops) {
  ops.Add({.name = "Scan", .versions = {8, 9, 11, 16, 19, 21, 23, 24, 25}, .make = MakeScan});
}

}  // namespace onnxd
