// Linear algebra beyond matmul: Det, and com.microsoft's Inverse and CDist.
#include <cmath>

#include "engine/base/memory.h"
#include "engine/base/work_meter.h"
#include "engine/kernels/ml/matrix_vector.h"
#include "engine/ops/common/input_shapes.h"
#include "engine/ops/common/input_types.h"
#include "engine/ops/common/numbers.h"
#include "engine/ops/common/operands.h"

namespace onnxd {
namespace {

absl::Status CheckSquare(const ValueInfo& x) {
  if (x.rank() >= 2 && !SurelyDiffer(x.dim(-2), x.dim(-1))) return absl::OkStatus();
  return Invalid("the last two axes must make square matrices");
}

// The batch axis of a stack of matrices, unless it is an axis of the matrices themselves.
std::optional<int> BatchAxisOfStack(const BatchContext& ctx) {
  const std::optional<int> axis = ctx.SoleBatchAxis(0);
  return axis && *axis < ctx.input(0).rank() - 2 ? axis : std::nullopt;
}

// A square matrix in float64, with extra columns that row operations also apply to.
struct AugmentedMatrix {
  double* row(int64_t i) const { return data + i * width; }

  // Gaussian elimination with partial pivoting, which leaves an upper triangle. Returns the
  // determinant, or nullopt if a pivot is 0. Elements below the diagonal are left stale.
  std::optional<double> Eliminate(WorkMeter& meter) const {
    double determinant = 1;
    for (int64_t k = 0; k < size && !meter.ShouldStop(size * width); ++k) {
      int64_t best = k;
      for (int64_t i = k + 1; i < size; ++i) {
        if (std::abs(row(i)[k]) > std::abs(row(best)[k])) best = i;
      }
      if (best != k) std::swap_ranges(row(k), row(k + 1), row(best));
      if (row(k)[k] == 0) return std::nullopt;
      determinant *= best != k ? -row(k)[k] : row(k)[k];
      for (int64_t i = k + 1; i < size; ++i) Subtract(i, k, row(i)[k] / row(k)[k], k + 1);
    }
    return determinant;
  }

  // After Eliminate: back-substitutes, replacing each extra column with its solution.
  void SubstituteBack(WorkMeter& meter) const {
    for (int64_t k = size - 1; k >= 0 && !meter.ShouldStop(size * width); --k) {
      for (int64_t j = size; j < width; ++j) row(k)[j] /= row(k)[k];
      for (int64_t i = 0; i < k; ++i) Subtract(i, k, row(i)[k], size);
    }
  }

  void Subtract(int64_t target, int64_t source, double factor, int64_t first_column) const {
    for (int64_t j = first_column; j < width; ++j) row(target)[j] -= factor * row(source)[j];
  }

  double* data;
  int64_t size;
  int64_t width;
};

class Det final : public Operator {
 public:
  absl::Status Infer(InferContext& ctx) const override {
    const ValueInfo& x = ctx.input(0);
    RETURN_IF_ERROR(CheckSquare(x));
    ctx.set_output_shape(0, Dims(x.shape).first(x.rank() - 2));
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const int64_t size = ctx.input(0).dim(-1);
    Kernel kernel = FloatTypes::Visit(ctx.input(0).dtype, [size]<typename T>() -> Kernel {
      return [size](RunContext& run) {
        const AugmentedMatrix matrix = {run.scratch<double>(), size, size};
        WorkMeter meter(run.parallel());
        const T* in = run.input<T>(0);
        for (T& result : run.output_tensor(0).mutable_values<T>()) {
          std::copy_n(std::exchange(in, in + size * size), size * size, matrix.data);
          result = static_cast<T>(matrix.Eliminate(meter).value_or(0));
        }
        return run.CheckInterrupt();
      };
    });
    return std::move(kernel).WithScratch(size * size * sizeof(double));
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    return BatchAxisOfStack(ctx);
  }
};

class Inverse final : public Operator {
 public:
  absl::Status Infer(InferContext& ctx) const override {
    ctx.set_output_shape(0, ctx.input(0).shape);
    return CheckSquare(ctx.input(0));
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const int64_t size = ctx.input(0).dim(-1);
    Kernel kernel =
        FloatTypes::Visit(ctx.input(0).dtype, []<typename T>() -> Kernel { return Invert<T>; });
    return std::move(kernel).WithScratch(2 * size * size * sizeof(double));
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    return BatchAxisOfStack(ctx);
  }

 private:
  // Solves each matrix against the identity.
  template <typename T>
  static absl::Status Invert(RunContext& run) {
    const Tensor& x = run.input_tensor(0);
    const int64_t size = x.dim(-1);
    const AugmentedMatrix matrix = {run.scratch<double>(), size, 2 * size};
    WorkMeter meter(run.parallel());
    for (int64_t first = 0; first < x.size(); first += size * size) {
      for (int64_t i = 0; i < size; ++i) {
        double* identity = std::copy_n(x.data<T>() + first + i * size, size, matrix.row(i));
        std::fill_n(identity, size, 0);
        identity[i] = 1;
      }
      if (!matrix.Eliminate(meter)) {
        return Invalid("matrix %d is singular, so it has no inverse", first / (size * size));
      }
      matrix.SubstituteBack(meter);
      for (int64_t i = 0; i < size; ++i) {
        std::copy_n(matrix.row(i) + size, size, run.output<T>(0) + first + i * size);
      }
    }
    return run.CheckInterrupt();
  }
};

void SquaredDistances(const float* a, const float* b, int64_t rows, int64_t width, float* out) {
  simd::SquaredDistanceToRows(a, b, rows, width, out);
}

void SquaredDistances(const double* a, const double* b, int64_t rows, int64_t width, double* out) {
  for (int64_t row = 0; row < rows; ++row, b += width) {
    double sum = 0;
    for (int64_t i = 0; i < width; ++i) sum += (a[i] - b[i]) * (a[i] - b[i]);
    out[row] = sum;
  }
}

// The distance from each row of A to each row of B. It sums squared differences: the usual
// |a|^2 + |b|^2 - 2ab loses precision for the nearest neighbours, which are those that matter.
class CDist final : public Operator {
 public:
  explicit CDist(NodeReader& node)
      : takes_root_(node.Choice<bool>("metric", {{"sqeuclidean", false}, {"euclidean", true}})) {}

  absl::Status Infer(InferContext& ctx) const override {
    const ValueInfo& a = ctx.input(0);
    RETURN_IF_ERROR(CheckInputType(ctx, 1, "B", {a.dtype}));
    RETURN_IF_ERROR(CheckRank(a, "A", 2, 2));
    RETURN_IF_ERROR(CheckInputShape(ctx, 1, "B", Shape{kUnknown, a.dim(1)}));
    ctx.set_output_shape(0, Shape{a.dim(0), ctx.input(1).dim(0)});
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    return FloatTypes::Visit(ctx.input(0).dtype, [this]<typename T>() -> Kernel {
      return [this](RunContext& run) { return Run<T>(run); };
    });
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    if (ctx.SoleBatchAxis(0) == 0) return 0;
    return ctx.SoleBatchAxis(1) == 0 ? std::optional(1) : std::nullopt;
  }

  double Flops(const NodeInfo& node) const override {
    return 3.0 * node.output(0).size() * node.input(0).dim(1);
  }

 private:
  template <typename T>
  absl::Status Run(RunContext& run) const {
    const Tensor& a = run.input_tensor(0);
    const Tensor& b = run.input_tensor(1);
    const int64_t row_work = b.size() + b.dim(0);
    const auto measure = [&](int64_t begin, int64_t end, int /*worker*/) {
      WorkMeter meter(run.parallel());
      for (int64_t row = begin; row < end && !meter.ShouldStop(row_work); ++row) {
        T* out = run.output<T>(0) + row * b.dim(0);
        SquaredDistances(a.data<T>() + row * a.dim(1), b.data<T>(), b.dim(0), b.dim(1), out);
        if (takes_root_) std::transform(out, out + b.dim(0), out, [](T x) { return std::sqrt(x); });
      }
    };
    run.parallel().ForRanges(a.dim(0), CeilDiv(4 * kElementGrain, row_work), measure);
    return run.CheckInterrupt();
  }

  bool takes_root_;
};

}  // namespace

void RegisterDetInverseCdistOps(OperatorRegistry& ops) {
  ops.Add({.name = "Det",
           .versions = {11, 22},
           .types = FloatTypes::kSet,
           .make = [](NodeReader&) -> OperatorOr { return std::make_shared<Det>(); }});
  ops.Add({.name = "Inverse",
           .domain = kMicrosoftDomain,
           .versions = {1},
           .types = FloatTypes::kSet,
           .make = [](NodeReader&) -> OperatorOr { return std::make_shared<Inverse>(); },
           .note = "A singular matrix fails the request."});
  ops.Add({.name = "CDist",
           .domain = kMicrosoftDomain,
           .versions = {1},
           .types = FloatTypes::kSet,
           .min_inputs = 2,
           .max_inputs = 2,
           .make = FromNode<CDist>,
           .note = "The metrics euclidean and sqeuclidean, as in ONNX Runtime."});
}

}  // namespace onnxd
