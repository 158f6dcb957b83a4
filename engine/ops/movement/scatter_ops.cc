// Scatter, ScatterElements, ScatterND and TensorScatter. Updates are applied in order, so the last
// of several to one place wins.
#include <algorithm>
#include <atomic>
#include <bit>
#include <numeric>

#include "absl/numeric/int128.h"
#include "engine/base/memory.h"
#include "engine/kernels/elementwise/convert.h"
#include "engine/ops/common/input_shapes.h"
#include "engine/ops/common/interruptible_sort.h"
#include "engine/ops/common/numbers.h"
#include "engine/ops/movement/indexing.h"
#include "engine/tensor/element_width.h"

namespace onnxd {
namespace {

enum class Reduction : uint8_t { kNone, kAdd, kMul, kMax, kMin, kMean };

// A run is a contiguous range of elements. Run i of the updates goes to run `places[i]` of the
// output.
struct Runs {
  Dims places;
  int64_t length;
  // The runs fall into this many equal, consecutive groups, of which no two share a place.
  int64_t groups = 1;
};

constexpr int64_t kScatterGrain = 16384;

// Calls `apply` on ranges of the runs, in parallel. Runs with the same place go to one thread, in
// order, so the result does not depend on the number of threads.
void ForRuns(const Runs& runs, Parallel& parallel, Parallel::RangeBody apply) {
  const int64_t count = std::ssize(runs.places);
  if (count == 0) return;
  const int64_t grain = CeilDiv(kScatterGrain, runs.length);
  const int workers = Parallel::WorkersFor(parallel.workers(), count, grain);
  // Shorter runs would share cache lines, and cost less to apply than to pick out.
  constexpr int64_t kLongRun = 64;
  if (runs.groups >= workers || runs.length < kLongRun) {
    const int64_t group_size = count / runs.groups;
    parallel.ForRanges(runs.groups, CeilDiv(grain, group_size),
                       [&](int64_t begin, int64_t end, int) {
                         parallel.RunRange(begin * group_size, end * group_size, grain, 0, apply);
                       });
    return;
  }
  // Each thread reads all the places, and takes those whose low bits are its task number.
  const int64_t tasks = std::bit_floor(static_cast<unsigned>(workers));
  parallel.For(tasks, [&](int64_t task, int /*worker*/) {
    WorkMeter meter(parallel);
    for (int64_t run = 0; run < count && !meter.ShouldStop(runs.length); ++run) {
      if ((runs.places[run] & (tasks - 1)) == task) apply(run, run + 1, 0);
    }
  });
}

template <typename T>
T Reduce(Reduction reduction, T old, T update) {
  switch (reduction) {
    case Reduction::kAdd:
      return WrappingAdd(old, update);
    case Reduction::kMul:
      return WrappingMul(old, update);
    case Reduction::kMax:
      return Larger(update, old);
    default:
      return Smaller(update, old);
  }
}

// Integers are rounded down. Sums are of a type that no count of terms can overflow.
template <typename T>
struct MeanOf {
  using Float = std::conditional_t<std::is_same_v<T, float>, double, long double>;
  using Sum = std::conditional_t<std::is_integral_v<T>, absl::int128, Float>;

  static T Divide(Sum sum, int64_t count) {
    if constexpr (std::is_integral_v<T>) {
      if (sum < 0) sum -= count - 1;
    }
    return static_cast<T>(sum / count);
  }
};

// Each element that has updates becomes the mean of them and of its own value.
template <typename T>
absl::Status AverageRuns(Runs runs, const T* updates, T* output, const RunContext& context) {
  ASSIGN_OR_RETURN(Tensor memory, Tensor::Allocate(DType::kInt64, Shape{std::ssize(runs.places)}));
  const std::span order = memory.mutable_values<int64_t>();
  std::iota(order.begin(), order.end(), 0);
  const auto by_place = [&](int64_t a, int64_t b) {
    return std::pair(runs.places[a], a) < std::pair(runs.places[b], b);
  };
  WorkMeter meter(context.parallel());
  if (!InterruptibleSort(order.data(), order.data() + order.size(), by_place, 1, meter)) {
    return context.CheckInterrupt();
  }
  for (auto first = order.begin(); first != order.end();) {
    const int64_t place = runs.places[*first];
    const auto end =
        std::find_if(first, order.end(), [&](int64_t run) { return runs.places[run] != place; });
    T* to = output + place * runs.length;
    for (int64_t i = 0; i < runs.length; ++i) {
      if (meter.ShouldStop(4 * (end - first))) return context.CheckInterrupt();
      typename MeanOf<T>::Sum sum = to[i];
      for (auto run = first; run != end; ++run) sum += updates[*run * runs.length + i];
      to[i] = MeanOf<T>::Divide(sum, end - first + 1);
    }
    first = end;
  }
  return absl::OkStatus();
}

absl::Status ReduceRuns(Reduction reduction, Runs runs, const Tensor& updates, Tensor& output,
                        const RunContext& context) {
  using Types = TypeList<float, double, int64_t, uint64_t>;
  if (!Types::kSet.contains(output.dtype())) {
    const DType wide = IsFloat(output.dtype()) ? DType::kFloat32 : DType::kInt64;
    ASSIGN_OR_RETURN(const Tensor wide_updates, Converted(updates, wide));
    ASSIGN_OR_RETURN(Tensor wide_output, Converted(output, wide));
    RETURN_IF_ERROR(ReduceRuns(reduction, runs, wide_updates, wide_output, context));
    simd::Convert(wide, wide_output.data(), output.size(), output.dtype(), output.mutable_data());
    return absl::OkStatus();
  }
  return Types::Visit(output.dtype(), [&]<typename T>() {
    if (reduction == Reduction::kMean) {
      return AverageRuns(runs, updates.data<T>(), output.mutable_data<T>(), context);
    }
    ForRuns(runs, context.parallel(), [&](int64_t begin, int64_t end, int /*worker*/) {
      const int64_t length = runs.length;
      const T* from = updates.data<T>() + begin * length;
      for (const int64_t place : runs.places.subspan(begin, end - begin)) {
        T* to = output.mutable_data<T>() + place * length;
        for (int64_t i = 0; i < length; ++i) to[i] = Reduce(reduction, to[i], *from++);
      }
    });
    return absl::OkStatus();
  });
}

// Sets output 0 to input 0 with the updates applied. The two may share a buffer.
absl::Status Update(RunContext& run, Reduction reduction, Runs runs, const Tensor& updates) {
  const Tensor& data = run.input_tensor(0);
  Tensor& output = run.output_tensor(0);
  if (data.data() != output.data()) {
    simd::StridedCopy(data.dtype(), Shape{data.size()}, Shape{1})
        .Run(data.data(), output.mutable_data(), run.parallel());
  }
  if (reduction != Reduction::kNone) return ReduceRuns(reduction, runs, updates, output, run);
  ForRuns(runs, run.parallel(), [&](int64_t begin, int64_t end, int /*worker*/) {
    VisitWidth(data.dtype(), [&]<typename T>() {
      const int64_t length = runs.length;
      const T* from = updates.data<T>() + begin * length;
      T* to = output.mutable_data<T>();
      for (const int64_t place : runs.places.subspan(begin, end - begin)) {
        if (length == 1) {
          to[place] = *from;
        } else {
          std::copy_n(from, length, to + place * length);
        }
        from += length;
      }
    });
  });
  return absl::OkStatus();
}

class Scattering : public Operator {
 public:
  explicit Scattering(NodeReader& node)
      : reduction_(node.Choice<Reduction>("reduction", {{"none", Reduction::kNone},
                                                        {"add", Reduction::kAdd},
                                                        {"mul", Reduction::kMul},
                                                        {"max", Reduction::kMax},
                                                        {"min", Reduction::kMin},
                                                        {"mean", Reduction::kMean}})) {}

  absl::Status Infer(InferContext& ctx) const final {
    if (reduction_ != Reduction::kNone && !kRealTypes.contains(ctx.input(0).dtype)) {
      return Unsupported("a reduction needs real numbers, but the data is %v", ctx.input(0).dtype);
    }
    if (reduction_ == Reduction::kMean && ctx.input(0).dtype == DType::kBool) {
      return Invalid("reduction \"mean\" needs numbers, but the data is bool");
    }
    ctx.set_output_shape(0, ctx.input(0).shape);
    return CheckShapes(ctx);
  }

  Kernel Prepare(const PrepareContext& ctx) const final {
    Kernel kernel = [this](RunContext& run) {
      ASSIGN_OR_RETURN(const Runs runs, Locate(run, run.scratch<int64_t>()));
      return Update(run, reduction_, runs, run.input_tensor(2));
    };
    return std::move(kernel).WithScratch(OffsetsBytes(ctx.input(1))).MayOverwrite(0);
  }

 private:
  virtual absl::Status CheckShapes(const NodeInfo& node) const = 0;
  // Writes the places of the runs.
  virtual absl::StatusOr<Runs> Locate(const RunContext& run, int64_t* places) const = 0;

  Reduction reduction_;
};

class ScatterElements final : public Scattering {
 public:
  explicit ScatterElements(NodeReader& node) : Scattering(node), axis_(node.Int("axis", 0)) {}

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    const int batch_axis = ctx.batch_axis(0);
    const bool independent =
        batch_axis != BatchContext::kNoBatchAxis &&
        batch_axis != *ResolveAxis(axis_, ctx.input(0).rank()) && ctx.batch_axis(1) == batch_axis &&
        ctx.batch_axis(2) == batch_axis &&
        SurelyEqual(ctx.input(0).dim(batch_axis), ctx.input(1).dim(batch_axis));
    return independent ? std::optional(batch_axis) : std::nullopt;
  }

 private:
  absl::Status CheckShapes(const NodeInfo& node) const override {
    RETURN_IF_ERROR(CheckElementIndices(node.input(0), node.input(1), axis_));
    return CheckShape("the updates", node.input(2).shape, node.input(1).shape);
  }

  absl::StatusOr<Runs> Locate(const RunContext& run, int64_t* places) const override {
    const Tensor& indices = run.input_tensor(1);
    const ElementOffsets offsets(run.input_tensor(0).shape(), indices, axis_);
    std::atomic<bool> failed = false;
    run.parallel().ForRanges(indices.size(), kScatterGrain, [&](int64_t begin, int64_t end, int) {
      if (!offsets.Write(begin, end, places + begin).ok()) failed = true;
    });
    RETURN_IF_ERROR(run.CheckInterrupt());
    // One thread finds the first bad index, so that the message is always the same.
    if (failed) RETURN_IF_ERROR(offsets.Write(0, indices.size(), places));
    // Updates that differ on an earlier axis never meet.
    return Runs{Dims(places, indices.size()), 1,
                SplitAt(indices.shape(), *ResolveAxis(axis_, indices.rank())).outer};
  }

  int64_t axis_;
};

class ScatterND final : public Scattering {
 public:
  using Scattering::Scattering;

 private:
  absl::Status CheckShapes(const NodeInfo& node) const override {
    ASSIGN_OR_RETURN(const std::optional<Shape> shape,
                     SlicesShape(node.input(0), node.input(1), 0));
    return shape ? CheckShape("the updates", node.input(2).shape, *shape) : absl::OkStatus();
  }

  absl::StatusOr<Runs> Locate(const RunContext& run, int64_t* places) const override {
    ASSIGN_OR_RETURN(const int64_t length,
                     SliceNumbers(run.input_tensor(0).shape(), run.input_tensor(1), 0, places));
    return Runs{Dims(places, run.input_tensor(2).size() / length), length};
  }
};

// Writes new positions into a key-value cache.
class TensorScatter final : public Operator {
 public:
  explicit TensorScatter(NodeReader& node)
      : axis_(node.Int("axis", -2)),
        circular_(node.Choice<bool>("mode", {{"linear", false}, {"circular", true}})) {}

  absl::Status Infer(InferContext& ctx) const override {
    const ValueInfo& cache = ctx.input(0);
    const ValueInfo& update = ctx.input(1);
    ASSIGN_OR_RETURN(const int axis, ResolveAxis(axis_, cache.rank()));
    if (axis == 0) return Invalid("axis %d must not be the batch axis", axis_);
    Shape expected = cache.shape;
    expected[axis] = kUnknown;
    RETURN_IF_ERROR(CheckShape("the updates", update.shape, expected));
    if (IsKnown(cache.dim(axis)) && update.dim(axis) > cache.dim(axis)) {
      return Invalid("the cache holds %d positions, but the update has %d", cache.dim(axis),
                     update.dim(axis));
    }
    if (ctx.has_input(2) && SurelyDiffer(ctx.input(2).size(), cache.dim(0))) {
      return Invalid("write_indices must hold %d positions, but is %s", cache.dim(0),
                     ctx.input(2).ToString());
    }
    ctx.set_output_shape(0, cache.shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const int axis = *ResolveAxis(axis_, ctx.input(0).rank());
    const AxisSplit update = SplitAt(ctx.input(1).shape, axis);
    Kernel kernel = [this, update, capacity = ctx.input(0).dim(axis)](RunContext& run) {
      auto* places = run.scratch<int64_t>();
      const int64_t lines_per_sample = update.outer / run.input_tensor(0).dim(0);
      for (int64_t line = 0; line < update.outer; ++line) {
        int64_t start = run.has_input(2) ? run.input<int64_t>(2)[line / lines_per_sample] : 0;
        if (circular_) {
          start = start % capacity + capacity;
        } else if (start < 0 || start > capacity - update.size) {
          return Invalid("write index %d is out of range: expected [0, %d] for %d new positions",
                         start, capacity - update.size, update.size);
        }
        for (int64_t i = 0; i < update.size; ++i) {
          places[line * update.size + i] = line * capacity + (start + i) % capacity;
        }
      }
      return Update(run, Reduction::kNone,
                    {Dims(places, update.outer * update.size), update.inner, update.outer},
                    run.input_tensor(1));
    };
    return std::move(kernel)
        .WithScratch(update.outer * update.size * int64_t{sizeof(int64_t)})
        .MayOverwrite(0);
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    const bool independent = ctx.batch_axis(0) == 0 && ctx.batch_axis(1) == 0 &&
                             (!ctx.has_input(2) || ctx.batch_axis(2) == 0);
    return independent ? std::optional(0) : std::nullopt;
  }

 private:
  int64_t axis_;
  bool circular_;
};

}  // namespace

void RegisterScatterOps(OperatorRegistry& ops) {
  constexpr std::string_view kNote = "Strings and complex numbers take no reduction.";
  ops.Add({.name = "Scatter", .versions = {9, 11}, .make = FromNode<ScatterElements>});
  ops.Add({.name = "ScatterElements",
           .versions = {11, 13, 16, 18, 29},
           .make = FromNode<ScatterElements>,
           .note = kNote});
  ops.Add({.name = "ScatterND",
           .versions = {11, 13, 16, 18, 29},
           .make = FromNode<ScatterND>,
           .note = kNote});
  ops.Add({.name = "TensorScatter", .versions = {24}, .make = FromNode<TensorScatter>});
}

}  // namespace onnxd
