// The interface of an operator. It has three steps: its factory (see operator_registry.h) reads the
// attributes, Infer checks the inputs and gives the outputs' shapes, and Prepare returns the kernel
// for one set of shapes. Everything else has a safe default.
#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "engine/base/status.h"
#include "engine/graph/run_context.h"
#include "engine/graph/value_info.h"

namespace onnxd {

// What is known of one node's inputs and outputs. Absent inputs and outputs are null.
class NodeInfo {
 public:
  NodeInfo(std::span<const ValueInfo* const> inputs, std::span<ValueInfo* const> outputs)
      : inputs_(inputs), outputs_(outputs) {}

  int num_inputs() const { return static_cast<int>(inputs_.size()); }
  int num_outputs() const { return static_cast<int>(outputs_.size()); }
  bool has_input(int i) const { return i < num_inputs() && inputs_[i] != nullptr; }
  bool has_output(int i) const { return i < num_outputs() && outputs_[i] != nullptr; }
  const ValueInfo& input(int i) const { return *inputs_[i]; }
  const ValueInfo& output(int i) const { return *outputs_[i]; }

  // The content of an input; null if the input is absent or its content is not known.
  const Tensor* constant(int i) const {
    return has_input(i) && input(i).constant ? &input(i).constant : nullptr;
  }

 protected:
  std::span<const ValueInfo* const> inputs_;
  std::span<ValueInfo* const> outputs_;
};

// Each output starts as a tensor of unknown rank and of the operator's OutputType. Setting an
// absent output does nothing.
class InferContext : public NodeInfo {
 public:
  using NodeInfo::NodeInfo;

  // Copies the kind, type and shape from `info`, but never the content.
  void set_output(int i, const ValueInfo& info);
  void set_output_shape(int i, Dims shape);
  // Call this after setting the shape. Sets the elements of a short integer or bool output, as far
  // as they are known. If they all are, the output is a constant, and a node with only such outputs
  // never runs.
  absl::Status set_output_sizes(int i, const ValueInfo::Elements& elements);
};

class PrepareContext : public NodeInfo {
 public:
  PrepareContext(const NodeInfo& node, int workers) : NodeInfo(node), workers_(workers) {}

  // Parallel::workers() of every run that will use the kernel.
  int workers() const { return workers_; }

 private:
  int workers_;
};

// The work of one node for one set of shapes, and what it needs from the memory plan. Many runs
// call it at once. It may capture its operator, which outlives it.
struct Kernel {
  template <std::invocable<RunContext&> Function>
  Kernel(Function function) : run(std::move(function)) {}  // NOLINT(google-explicit-constructor)
  Kernel() = default;

  // No work at all: output k is a view of input 0, starting at its element `first_elements[k]`.
  static Kernel View(Shape first_elements = {0}) {
    Kernel kernel;
    kernel.view_starts = std::move(first_elements);
    return kernel;
  }

  Kernel&& WithScratch(int64_t bytes) && {
    scratch_bytes = bytes;
    return std::move(*this);
  }

  // Output 0 may reuse the memory of input `i`, when the two have the same byte size and
  // nothing else needs that input. Call it once for each input that allows it.
  Kernel&& MayOverwrite(int i) && {
    overwritable_inputs |= uint32_t{1} << i;
    return std::move(*this);
  }

  std::function<absl::Status(RunContext&)> run;
  Shape view_starts;
  int64_t scratch_bytes = 0;
  uint32_t overwritable_inputs = 0;
};

// What Operator::BatchAxis is told during the proof that requests can be batched. An axis of a
// value is its batch axis if it consists of equal, consecutive blocks, one for each sample of the
// batch, and each block depends on that sample alone.
class BatchContext : public NodeInfo {
 public:
  static constexpr int kNoBatchAxis = -1;

  BatchContext(const NodeInfo& node, std::span<const int> batch_axes, int64_t batch_symbol)
      : NodeInfo(node), batch_axes_(batch_axes), batch_symbol_(batch_symbol) {}

  // kNoBatchAxis for an input that is absent, or is the same whatever the batch holds.
  int batch_axis(int input) const { return has_input(input) ? batch_axes_[input] : kNoBatchAxis; }
  // The symbol that stands for the batch size in this node's shapes.
  int64_t batch_symbol() const { return batch_symbol_; }

  // The batch axis of `input`, provided that it has one and no other input does.
  std::optional<int> SoleBatchAxis(int input) const;
  // The batch axis of `output`, for an elementwise operator with broadcasting.
  std::optional<int> BroadcastBatchAxis(int output = 0) const;

 private:
  std::span<const int> batch_axes_;
  int64_t batch_symbol_;
};

class Operator;
using OperatorPtr = std::shared_ptr<const Operator>;
using OperatorOr = absl::StatusOr<OperatorPtr>;

// An operator with its weights packed.
struct Binding {
  // Null to keep the operator as it is.
  OperatorPtr op;
  // The constant inputs that `op` no longer reads. Their memory is freed: Infer and Prepare still
  // see their types and shapes, but kernels see them as absent.
  std::vector<int> absorbed_inputs;
};

// When a node whose inputs are all constant is replaced by its result.
enum class Folding : uint8_t {
  kAtOnce,
  kAfterRewrites,  // Rewrites look for the node, as for DequantizeLinear of a weight.
  kNever,          // Random operators, and those that run subgraphs.
};

// Immutable, and shared by all the runs of a model.
class Operator {
 public:
  virtual ~Operator() = default;

  // The element type of an output. Only the inputs' types may be consulted, and not their ranks.
  virtual DType OutputType(const NodeInfo& node, int output) const;

  // Refuses inputs that the kernel could not take, and sets as much of the outputs' shapes as can
  // be known. It is called at load, where sizes may be symbolic (refuse only what SurelyDiffer),
  // and again with every size known before Prepare. If the shapes are then still unknown, as when
  // they depend on an input's content, it is called during the run with that content. Shapes that
  // are still unknown after that are set by the kernel, through AllocateOutput or SetOutput.
  virtual absl::Status Infer(InferContext& ctx) const = 0;

  // Infer has succeeded on these inputs, whose shapes are all known. Neither this nor the kernel is
  // called when every output is known to be empty. It must be cheap, and never packs weights.
  virtual Kernel Prepare(const PrepareContext& ctx) const = 0;

  // By default Infer is skipped while the rank of any input is unknown.
  virtual bool InfersWithoutRanks() const { return false; }

  // Runs once at load, after rewrites, on a node that has constant inputs. Other inputs may still
  // have symbolic sizes or unknown ranks. It does not run for a node that is being folded.
  virtual absl::StatusOr<Binding> BindConstants(const NodeInfo& node) const;

  virtual Folding folding() const { return Folding::kAtOnce; }

  // The batch axis of `output`, given the inputs' batch axes; nullopt if the operator mixes
  // samples. Every rank is known. Constants have not been bound.
  virtual std::optional<int> BatchAxis(const BatchContext& ctx, int output) const;
  // The input that only gives the output's shape, and so may hold the batch size.
  virtual std::optional<int> ShapeOperand() const { return std::nullopt; }

  // The number of arithmetic operations in one run, with all shapes known. By default one for each
  // output element.
  virtual double Flops(const NodeInfo& node) const;
};

}  // namespace onnxd
