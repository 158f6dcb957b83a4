#include "engine/ops/matmul/matmul.h"

#include <algorithm>
#include <concepts>

#include "engine/kernels/gemm/float64.h"
#include "engine/kernels/movement/transpose.h"
#include "engine/ops/common/numbers.h"
#include "engine/ops/common/strided_offset.h"
#include "engine/ops/elementwise/broadcast_loop.h"

namespace onnxd {
namespace {

using Options = MatMulOperator::Options;
using enum MatMulOperator::Input;

// The multiplications in a few microseconds, and in some tens of milliseconds.
constexpr double kWorkGrain = 1 << 17;
constexpr double kLongWork = 1 << 28;

// The sizes of a matmul. At load any of them may be symbolic.
struct Geometry {
  // The operands' leading axes, and what they broadcast to.
  Dims a_stack;
  Dims b_stack;
  Shape stack;
  int64_t rows;
  int64_t k;
  int64_t columns;
  // Of A * B, which lacks the axis that was added to a vector.
  Shape shape;
};

absl::StatusOr<Geometry> Measure(const Options& options, Dims a, Dims b) {
  if (options.is_gemm && !options.a_has_any_rank && (a.size() != 2 || b.size() != 2))
    return Invalid("A and B must be matrices");
  if (options.is_gemm && b.size() != 2) return Invalid("B must be a matrix");
  if (a.empty() || b.empty()) return Invalid("A and B must each have at least one axis");
  Geometry sizes = {.rows = 1, .k = a.back(), .columns = 1};
  int64_t b_k = b.back();
  if (a.size() > 1) {
    sizes.a_stack = a.first(a.size() - 2);
    sizes.rows = a[a.size() - 2];
    if (options.transpose_a) std::swap(sizes.rows, sizes.k);
  }
  if (b.size() > 1) {
    sizes.b_stack = b.first(b.size() - 2);
    sizes.columns = b[b.size() - 2];
    if (!options.transpose_b) std::swap(sizes.columns, b_k);
  }
  if (SurelyDiffer(sizes.k, b_k)) {
    return Invalid("the rows of A have %d elements, but the columns of B have %d", sizes.k, b_k);
  }
  ASSIGN_OR_RETURN(sizes.stack, Broadcast(sizes.a_stack, sizes.b_stack));
  sizes.shape = sizes.stack;
  if (a.size() > 1) sizes.shape.push_back(sizes.rows);
  if (b.size() > 1) sizes.shape.push_back(sizes.columns);
  return sizes;
}

Geometry GeometryOf(const Options& options, const NodeInfo& node) {
  return *Measure(options, node.input(kA).shape, node.input(kB).shape);
}

// The GEMMs of one node, with every size known.
class GemmBatch {
 public:
  GemmBatch(const Options& options, const Geometry& sizes)
      : transpose_a_(options.transpose_a && sizes.rows > 1 && sizes.k > 1),
        transpose_b_(options.transpose_b),
        rows_(sizes.rows),
        k_(sizes.k),
        columns_(sizes.columns) {
    // With a single shared B, the matrices of A are treated as one tall matrix.
    if (ElementCount(sizes.b_stack) == 1 && !transpose_a_) {
      rows_ *= ElementCount(sizes.stack);
      return;
    }
    stack_ = sizes.stack;
    a_strides_ = BroadcastStrides(sizes.a_stack, std::ssize(stack_));
    b_strides_ = BroadcastStrides(sizes.b_stack, std::ssize(stack_));
  }

  int64_t count() const { return ElementCount(stack_); }
  double work() const { return static_cast<double>(rows_) * k_ * columns_; }

  // Each thread takes whole GEMMs if there are enough of them, or if that keeps more threads busy
  // than splitting one would.
  bool IsSplitByGemm(int workers) const {
    return count() > 1 && work() < kLongWork &&
           (count() >= 2 * workers || work() < std::max<double>(4, count()) * kWorkGrain);
  }

  // How many threads need scratch memory of their own.
  int ScratchUsers(int workers) const {
    return IsSplitByGemm(workers)
               ? Parallel::WorkersFor(workers, count(), ItemsIn(kWorkGrain, work()))
               : 1;
  }

  // The scratch floats that one thread needs for a transposed A and a packed B.
  int64_t ScratchFloats(bool b_is_packed) const {
    return (b_is_packed ? 0 : simd::PackedSize(k_, columns_)) +
           (transpose_a_ ? RoundUp(rows_ * k_, kAlignment) : 0);
  }

  // The epilogue's residual, if it has one, is as large as the whole output.
  void RunFloat(const float* a, const float* b, const simd::PackedB* packed,
                const simd::Epilogue& epilogue, float* c, float* scratch,
                Parallel& parallel) const {
    const auto multiply = [&](int64_t index, float* memory, Parallel& threads) {
      simd::GemmArgs args = {.rows = rows_,
                             .a = a + OffsetOfA(index),
                             .a_stride = k_,
                             .c = c + index * rows_ * columns_,
                             .c_stride = columns_,
                             .epilogue = epilogue};
      args.epilogue.residual_stride = columns_;
      if (epilogue.residual != nullptr) args.epilogue.residual += args.c - c;
      if (transpose_a_) {
        simd::Transpose(DType::kFloat32, args.a, Shape{k_, rows_}, Shape{1, 0}, memory, threads);
        args.a = memory;
        memory += RoundUp(rows_ * k_, kAlignment);
      }
      args.b =
          packed != nullptr ? *packed : simd::PackB(MatrixB(b + OffsetOfB(index)), memory, threads);
      simd::Gemm(args, threads);
    };
    if (!IsSplitByGemm(parallel.workers())) {
      for (int64_t i = 0; i < count() && (i == 0 || !parallel.Interrupted()); ++i) {
        multiply(i, scratch, parallel);
      }
      return;
    }
    const int64_t share = ScratchFloats(packed != nullptr);
    ForEach(count(), work(), parallel, [&](int64_t index, int worker) {
      Serial serial;
      multiply(index, scratch + worker * share, serial);
    });
  }

  // The plain product, without an epilogue. Each task is a block of one result.
  void RunPlain(const double* a, const double* b, double* c, Parallel& parallel) const {
    constexpr int64_t kBlockColumns = 256;
    const simd::MatrixB layout = MatrixB(nullptr);
    const double row_work = static_cast<double>(k_) * std::min(columns_, kBlockColumns);
    const int64_t block_rows = std::min<int64_t>(96, ItemsIn(kLongWork, row_work));
    const int64_t down = CeilDiv(rows_, block_rows);
    const int64_t across = CeilDiv(columns_, kBlockColumns);
    const double block_work = std::min(rows_, block_rows) * row_work;
    ForEach(count() * down * across, block_work, parallel, [&](int64_t block, int) {
      const int64_t index = block / across / down;
      const int64_t row = block / across % down * block_rows;
      const int64_t column = block % across * kBlockColumns;
      simd::Float64GemmArgs args = {
          .rows = std::min(block_rows, rows_ - row),
          .k = k_,
          .columns = std::min(kBlockColumns, columns_ - column),
          .a = {a + OffsetOfA(index), transpose_a_ ? 1 : k_, transpose_a_ ? rows_ : 1},
          .b = {b + OffsetOfB(index), layout.k_stride, layout.column_stride},
          .c = c + (index * rows_ + row) * columns_ + column,
          .c_stride = columns_};
      if (k_ > 0) {
        args.a.data += row * args.a.row_stride;
        args.b.data += column * args.b.column_stride;
      }
      simd::Float64Gemm(args);
    });
  }

  template <std::integral T>
  void RunPlain(const T* a, const T* b, T* c, Parallel& parallel) const {
    const simd::MatrixB layout = MatrixB(nullptr);
    const double row_work = static_cast<double>(k_) * columns_;
    ForEach(count() * rows_, 8 * row_work, parallel, [&](int64_t line, int) {
      const T* a_row = a + OffsetOfA(line / rows_) + line % rows_ * (transpose_a_ ? 1 : k_);
      const T* b_row = b + OffsetOfB(line / rows_);
      T* sums = c + line * columns_;
      std::fill_n(sums, columns_, T{0});
      for (int64_t k = 0; k < k_; ++k, b_row += layout.k_stride) {
        const T factor = a_row[k * (transpose_a_ ? rows_ : 1)];
        for (int64_t n = 0; n < layout.columns; ++n) {
          sums[n] = WrappingAdd(sums[n], WrappingMul(factor, b_row[n * layout.column_stride]));
        }
      }
    });
  }

 private:
  // How many items of `work` multiplications each, and some overhead, add up to `total`.
  static int64_t ItemsIn(double total, double work) {
    return static_cast<int64_t>(total / (work + 64)) + 1;
  }

  // Calls `body` for `items` items of `work` multiplications each, unless the run is interrupted.
  static void ForEach(int64_t items, double work, Parallel& parallel,
                      absl::FunctionRef<void(int64_t item, int worker)> body) {
    const int64_t between_checks = ItemsIn(kLongWork, work);
    parallel.ForRanges(items, ItemsIn(kWorkGrain, work),
                       [&](int64_t begin, int64_t end, int worker) {
                         for (int64_t item = begin; item < end; ++item) {
                           if ((item + 1) % between_checks == 0 && parallel.Interrupted()) return;
                           body(item, worker);
                         }
                       });
  }

  int64_t OffsetOfA(int64_t index) const {
    return StridedOffset(stack_, a_strides_, index) * rows_ * k_;
  }
  int64_t OffsetOfB(int64_t index) const {
    return StridedOffset(stack_, b_strides_, index) * k_ * columns_;
  }

  simd::MatrixB MatrixB(const float* data) const {
    return {data, k_, columns_, transpose_b_ ? 1 : columns_, transpose_b_ ? k_ : 1};
  }

  bool transpose_a_;
  bool transpose_b_;
  int64_t rows_;
  int64_t k_;
  int64_t columns_;
  Shape stack_;
  Shape a_strides_;
  Shape b_strides_;
};

bool IsWhole(float factor) { return factor == std::trunc(factor) && std::abs(factor) < 0x1p31f; }

// alpha * a + beta * b. For integers it is exact if alpha and beta are whole numbers, and otherwise
// rounded once, towards zero.
template <typename T>
T WeightedSum(float alpha, T a, float beta, T b) {
  if (std::is_floating_point_v<T> || (IsWhole(alpha) && IsWhole(beta))) {
    using Exact = std::conditional_t<std::is_integral_v<T>, int64_t, T>;
    return WrappingAdd(WrappingMul(a, static_cast<T>(static_cast<Exact>(alpha))),
                       WrappingMul(b, static_cast<T>(static_cast<Exact>(beta))));
  }
  return FromDouble<T>(static_cast<double>(a) * alpha + static_cast<double>(b) * beta);
}

template <typename T>
Kernel PlainKernel(const Options& options, const GemmBatch& gemms, const NodeInfo& node) {
  const ValueInfo& y = node.output(0);
  const BroadcastLoop loop(y, {y, node.has_input(kBias) ? node.input(kBias) : y});
  return [&options, gemms, loop](RunContext& run) {
    T* out = run.output<T>(0);
    gemms.RunPlain(run.input<T>(kA), run.input<T>(kB), out, run.parallel());
    const bool adds = run.has_input(kBias) && options.beta != 0;
    if (!adds && options.alpha == 1) return absl::OkStatus();
    loop.Run({out, run.has_input(kBias) ? run.input<T>(kBias) : out}, out, run.parallel(),
             [&](const simd::ElementBlock& block) {
               ForEachPair<T, T>(block, [&](T sum, T bias) {
                 return WeightedSum(options.alpha, sum, adds ? options.beta : 0,
                                    adds ? bias : T{0});
               });
             });
    return absl::OkStatus();
  };
}

Kernel FloatKernel(const Options& options, const simd::PackedB* packed, const Geometry& sizes,
                   const PrepareContext& ctx) {
  const ValueInfo& y = ctx.output(0);
  const int64_t result_size = ElementCount(sizes.shape);
  const bool enlarged = y.size() != result_size;

  // The epilogue takes one term that is a row and one that is as large as A * B. Any other is
  // added in a pass of its own.
  struct Pass {
    int input;
    float factor;
    BroadcastLoop loop;
  };
  int row_input = ctx.num_inputs();
  int full_input = ctx.num_inputs();
  std::vector<Pass> passes;
  for (const int i : {kBias, kResidual}) {
    const float factor = i == kBias ? options.beta : 1;
    if (!ctx.has_input(i) || (factor == 0 && !enlarged)) continue;
    const ValueInfo& term = ctx.input(i);
    const bool fusable = factor == 1 && !enlarged;
    const bool is_row =
        term.size() == sizes.columns && (term.size() == 1 || term.dim(-1) == sizes.columns);
    if (fusable && is_row && !ctx.has_input(row_input)) {
      row_input = i;
    } else if (fusable && term.size() == y.size() && !ctx.has_input(full_input)) {
      full_input = i;
    } else {
      const BroadcastLoop::Array so_far(y.dtype,
                                        enlarged && passes.empty() ? sizes.shape : y.shape);
      passes.push_back({i, factor, BroadcastLoop(y, {so_far, term})});
    }
  }

  const GemmBatch gemms(options, sizes);
  const int64_t result_floats = enlarged ? RoundUp(result_size, kAlignment) : 0;
  const int64_t threads = gemms.ScratchUsers(ctx.workers());
  Kernel kernel = [=, &options](RunContext& run) {
    float* out = run.output<float>(0);
    float* sums = enlarged ? run.scratch<float>() : out;
    const simd::Epilogue epilogue = {
        .alpha = options.alpha,
        .bias = run.input<float>(row_input),
        .residual = run.input<float>(full_input),
        .activation = passes.empty() ? options.activation : simd::Activation()};
    gemms.RunFloat(run.input<float>(kA), run.input<float>(kB), packed, epilogue, sums,
                   run.scratch<float>() + result_floats, run.parallel());
    for (const Pass& pass : passes) {
      pass.loop.Run({std::exchange(sums, out), run.input<float>(pass.input)}, out, run.parallel(),
                    [factor = pass.factor](const simd::ElementBlock& block) {
                      if (factor == 1) return simd::Binary(simd::BinaryKind::kAdd, block);
                      ForEachPair<float, float>(block,
                                                [=](float a, float b) { return a + factor * b; });
                    });
    }
    if (!passes.empty()) simd::Activate(options.activation, out, run.output_tensor(0).size(), out);
    return absl::OkStatus();
  };
  if (ctx.has_input(full_input)) kernel.overwritable_inputs = 1U << full_input;
  const int64_t floats = result_floats + threads * gemms.ScratchFloats(packed != nullptr);
  return std::move(kernel).WithScratch(floats * sizeof(float));
}

}  // namespace

absl::Status MatMulOperator::Infer(InferContext& ctx) const {
  ASSIGN_OR_RETURN(const Geometry sizes,
                   Measure(options_, ctx.input(kA).shape, ctx.input(kB).shape));
  Shape shape = sizes.shape;
  for (const int i : {kB, kBias, kResidual}) {
    if (!ctx.has_input(i)) continue;
    if (ctx.input(i).dtype != ctx.input(kA).dtype) return Invalid("the inputs must have one type");
    if (i == kBias && options_.is_gemm) {
      RETURN_IF_ERROR(CheckBroadcastsTo("C", ctx.input(i).shape, shape));
    } else if (i != kB) {
      ASSIGN_OR_RETURN(shape, Broadcast(shape, ctx.input(i).shape));
    }
  }
  ctx.set_output_shape(0, shape);
  return absl::OkStatus();
}

Kernel MatMulOperator::Prepare(const PrepareContext& ctx) const {
  const Geometry sizes = GeometryOf(options_, ctx);
  if (ctx.input(kA).dtype == DType::kFloat32) {
    return FloatKernel(options_, weights_ ? &*weights_ : nullptr, sizes, ctx);
  }
  return TypeList<double, int32_t, int64_t, uint64_t>::Visit(
      ctx.input(kA).dtype,
      [&]<typename T>() { return PlainKernel<T>(options_, GemmBatch(options_, sizes), ctx); });
}

absl::StatusOr<Binding> MatMulOperator::BindConstants(const NodeInfo& node) const {
  const Tensor* b = node.constant(kB);
  if (b == nullptr || b->dtype() != DType::kFloat32 || b->rank() < 2 || b->size() == 0 ||
      b->size() != b->dim(-2) * b->dim(-1)) {
    return Binding{};
  }
  simd::MatrixB matrix = {b->data<float>(), b->dim(-2), b->dim(-1), b->dim(-1), 1};
  if (options_.transpose_b) matrix = {matrix.data, b->dim(-1), b->dim(-2), 1, b->dim(-1)};
  auto bound = std::make_shared<MatMulOperator>(options_);
  ASSIGN_OR_RETURN(bound->weights_, simd::PackedWeights::Pack(matrix));
  return Binding{bound, {kB}};
}

std::optional<int> MatMulOperator::BatchAxis(const BatchContext& ctx, int output) const {
  // Seen from the output, A and B are operands that broadcast, once the K axis of each is given
  // size 1 and put where the other has its rows or columns.
  const bool has_vector = ctx.input(kA).rank() == 1 || ctx.input(kB).rank() == 1;
  if (has_vector) {
    const std::optional<int> rows = ctx.SoleBatchAxis(kA);
    const bool plain = !options_.transpose_a && !ctx.has_input(kBias) && !ctx.has_input(kResidual);
    return plain && rows && *rows < ctx.input(kA).rank() - 1 ? rows : std::nullopt;
  }
  std::array<ValueInfo, 4> infos;
  std::array<const ValueInfo*, 4> operands = {};
  std::array<int, 4> batch_axes = {};
  for (int i = 0; i < ctx.num_inputs(); ++i) {
    if (!ctx.has_input(i)) continue;
    operands[i] = &(infos[i] = ctx.input(i).WithoutContent());
    batch_axes[i] = ctx.batch_axis(i);
    if (i != kA && i != kB) continue;
    const int last = infos[i].rank() - 1;
    if (i == kA ? options_.transpose_a : options_.transpose_b) {
      std::swap(infos[i].shape[last - 1], infos[i].shape[last]);
      if (batch_axes[i] >= last - 1) batch_axes[i] = 2 * last - 1 - batch_axes[i];
    }
    const int k_axis = i == kA ? last : last - 1;
    if (batch_axes[i] == k_axis) return std::nullopt;
    infos[i].shape[k_axis] = 1;
  }
  ValueInfo result = ctx.output(output);
  const std::array<ValueInfo*, 1> outputs = {&result};
  return BatchContext(NodeInfo(operands, outputs), batch_axes, ctx.batch_symbol())
      .BroadcastBatchAxis();
}

double MatMulOperator::Flops(const NodeInfo& node) const {
  const Geometry sizes = GeometryOf(options_, node);
  return 2.0 * static_cast<double>(ElementCount(sizes.shape)) * static_cast<double>(sizes.k);
}

}  // namespace onnxd
