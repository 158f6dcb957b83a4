#include "engine/ops/reduction/reduction.h"

#include <algorithm>
#include <cmath>

#include "engine/base/memory.h"
#include "engine/base/status.h"
#include "engine/kernels/common/tasks.h"
#include "engine/kernels/reduction/reduce.h"
#include "engine/ops/common/numbers.h"

namespace onnxd {
namespace {

using enum Reducer;

// Scalar code takes long enough for this many elements to be worth a check for interruption.
constexpr int64_t kLongLine = 1 << 14;

template <typename T>
struct Line {
  template <typename Total, typename Step>
  Total Fold(Total total, Step step) const {
    for (int64_t i = 0; i < size && (i == 0 || !parallel.Interrupted());) {
      for (const int64_t end = std::min(size, i + kLongLine); i < end; ++i) {
        total = step(total, data[i * stride]);
      }
    }
    return total;
  }

  const T* data;
  int64_t size;
  int64_t stride;
  const Parallel& parallel;
};

template <typename T>
double LogSumExp(const Line<T>& line) {
  const double peak = line.Fold(kBottom<double>, Larger<double>);
  if (!std::isfinite(peak)) return peak;
  return peak + std::log(line.Fold(
                    0.0, [peak](double sum, double x) { return sum + std::exp(x - peak); }));
}

// Floats are summed as doubles. Integers are summed in 64 bits, and wrap around.
template <typename T>
T ReduceLine(Reducer reducer, const Line<T>& line) {
  if (reducer == kMin) return line.Fold(kTop<T>, Smaller<T>);
  if (reducer == kMax) return line.Fold(kBottom<T>, Larger<T>);
  if constexpr (sizeof(T) > 1) {
    using Whole = std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>;
    using Wide = std::conditional_t<std::is_integral_v<T>, Whole, double>;
    const auto sum_of = [&line](auto term) {
      return line.Fold(Wide{0}, [term](Wide sum, Wide x) { return WrappingAdd(sum, term(x)); });
    };
    switch (reducer) {
      case kProduct:
        return static_cast<T>(line.Fold(Wide{1}, WrappingMul<Wide>));
      case kSumOfSquares:
        return static_cast<T>(sum_of([](Wide x) { return WrappingMul(x, x); }));
      case kL1:
        return static_cast<T>(sum_of(Magnitude<Wide>));
      case kL2:
        return FromDouble<T>(
            std::sqrt(line.Fold(0.0, [](double sum, double x) { return sum + x * x; })));
      case kLogSumExp:
        return FromDouble<T>(LogSumExp(line));
      default:
        const Wide sum = sum_of(std::identity());
        if (reducer == kLogSum) return FromDouble<T>(std::log(static_cast<double>(sum)));
        if (reducer == kSum || (std::is_integral_v<T> && line.size == 0))
          return static_cast<T>(sum);
        return static_cast<T>(sum / static_cast<Wide>(line.size));
    }
  }
  return T();
}

std::optional<simd::ReduceKind> KernelFor(Reducer reducer) {
  switch (reducer) {
    case kSum:
    case kMean:
    case kLogSum:
      return simd::ReduceKind::kSum;
    case kSumOfSquares:
    case kL2:
      return simd::ReduceKind::kSumOfSquares;
    case kL1:
      return simd::ReduceKind::kSumOfMagnitudes;
    case kMin:
      return simd::ReduceKind::kMin;
    case kMax:
      return simd::ReduceKind::kMax;
    default:
      return std::nullopt;
  }
}

void ReduceFloats(Reducer reducer, const AxisSplit& split, const float* in, float* out,
                  Parallel& parallel) {
  const simd::ReduceKind kind = *KernelFor(reducer);
  ForEachRunOfLines(split, parallel, [&](int64_t line, int64_t first, int64_t count) {
    if (split.inner == 1) {
      simd::ReduceRows(kind, in + first, count, split.size, out + line);
    } else {
      simd::ReduceColumns(kind, in + first, split.size, split.inner, count, out + line);
    }
    for (float& result : std::span(out + line, count)) {
      if (reducer == kMean) result /= static_cast<float>(split.size);
      if (reducer == kL2) result = std::sqrt(result);
      if (reducer == kLogSum) result = std::log(result);
    }
  });
}

}  // namespace

absl::StatusOr<AxisSet> AxisSetOf(Dims axes, int rank) {
  AxisSet set(rank, false);
  for (const int64_t axis : axes) {
    ASSIGN_OR_RETURN(const int resolved, ResolveAxis(axis, rank));
    set[resolved] = true;
  }
  return set;
}

void ForEachRunOfLines(const AxisSplit& split, Parallel& parallel,
                       absl::FunctionRef<void(int64_t, int64_t, int64_t)> body) {
  const int64_t grain = CeilDiv(kElementGrain, std::max<int64_t>(split.size, 1));
  simd::ForShares(parallel, split.outer * split.inner, grain, [&](int64_t line, int64_t end, int) {
    if (split.inner == 1) return body(line, line * split.size, end - line);
    while (line < end) {
      const int64_t column = line % split.inner;
      const int64_t count = std::min(split.inner - column, end - line);
      body(line, (line - column) * split.size + column, count);
      line += count;
    }
  });
}

void ForEachLine(const AxisSplit& split, Parallel& parallel,
                 absl::FunctionRef<void(int64_t, int64_t)> body) {
  const int64_t step = split.inner == 1 ? split.size : 1;
  ForEachRunOfLines(split, parallel, [&](int64_t line, int64_t first, int64_t count) {
    for (int64_t i = 0; i < count && (split.size < kLongLine || !parallel.Interrupted()); ++i) {
      body(line + i, first + i * step);
    }
  });
}

Reduction::Reduction(Reducer reducer, DType dtype, Dims shape, const AxisSet& reduced)
    : reducer_(reducer), dtype_(dtype) {
  Shape order;
  Shape reduced_axes;
  bool scattered = false;
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    (reduced[axis] ? reduced_axes : order).push_back(axis);
    if (reduced[axis]) {
      scattered = scattered || (split_.inner != 1 && shape[axis] != 1);
      split_.size *= shape[axis];
    } else {
      (split_.size == 1 ? split_.outer : split_.inner) *= shape[axis];
    }
  }
  if (!scattered) return;
  split_ = {split_.outer * split_.inner, split_.size, 1};
  if (split_.outer * split_.size == 0) return;
  order.insert(order.end(), reduced_axes.begin(), reduced_axes.end());
  gather_ = simd::StridedCopy::Transposing(dtype, shape, order);
  scratch_bytes_ = ElementCount(shape) * ElementSize(dtype);
}

void Reduction::Run(const void* in, void* out, std::byte* scratch, Parallel& parallel) const {
  if (gather_) {
    gather_->Run(in, scratch, parallel);
    in = scratch;
  }
  if (dtype_ == DType::kFloat32 && KernelFor(reducer_)) {
    return ReduceFloats(reducer_, split_, static_cast<const float*>(in), static_cast<float*>(out),
                        parallel);
  }
  ReducibleTypes::Visit(dtype_, [&]<typename T>() {
    ForEachLine(split_, parallel, [&](int64_t line, int64_t first) {
      static_cast<T*>(out)[line] = ReduceLine<T>(
          reducer_, {static_cast<const T*>(in) + first, split_.size, split_.inner, parallel});
    });
  });
}

}  // namespace onnxd
