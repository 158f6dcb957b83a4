#include "engine/tensor/shape.h"

#include <algorithm>
#include <limits>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "engine/base/setting_names.h"
#include "engine/base/status.h"

namespace onnxd {
namespace {

constexpr int64_t kSaturated = std::numeric_limits<int64_t>::max();

}  // namespace

bool IsKnown(Dims shape) {
  return std::ranges::all_of(shape, [](int64_t size) { return IsKnown(size); });
}

int64_t AddSizes(int64_t a, int64_t b) {
  if (a == 0 || b == 0) return a + b;
  if (!IsKnown(a) || !IsKnown(b)) return kUnknown;
  int64_t sum = 0;
  return __builtin_add_overflow(a, b, &sum) ? kSaturated : sum;
}

int64_t MultiplySizes(int64_t a, int64_t b) {
  if (a == 0 || b == 0 || a == 1 || b == 1) return a * b;
  if (!IsKnown(a) || !IsKnown(b)) return kUnknown;
  int64_t product = 0;
  return __builtin_mul_overflow(a, b, &product) ? kSaturated : product;
}

int64_t ElementCount(Dims shape) {
  int64_t count = 1;
  for (const int64_t size : shape) count = MultiplySizes(count, size);
  return count;
}

absl::Status CheckElementCount(Dims shape) {
  int64_t count = 1;
  for (const int64_t size : shape) count = MultiplySizes(count, std::max<int64_t>(size, 1));
  if (count <= kMaxElements) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrFormat("shape %s is too large for any memory, whatever %s allows",
                      ShapeString(shape), SettingName(Setting::kMemoryBudget)));
}

Shape Strides(Dims shape) {
  Shape strides(shape.size(), 1);
  for (size_t i = shape.size(); i > 1; --i) strides[i - 2] = strides[i - 1] * shape[i - 1];
  return strides;
}

absl::StatusOr<int> ResolveAxis(int64_t axis, int64_t rank) {
  if (rank == 0) return Invalid("axis %d was given for a scalar, which has no axes", axis);
  if (axis < -rank || axis >= rank) {
    return Invalid("axis %d is outside [%d, %d]", axis, -rank, rank - 1);
  }
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

absl::StatusOr<Shape> Broadcast(Dims a, Dims b) {
  Shape result(std::max(a.size(), b.size()));
  for (size_t back = 1; back <= result.size(); ++back) {
    const int64_t x = back <= a.size() ? a[a.size() - back] : 1;
    const int64_t y = back <= b.size() ? b[b.size() - back] : 1;
    int64_t& size = result[result.size() - back];
    if (x == 1 || x == y) {
      size = y;
    } else if (y == 1) {
      size = x;
    } else if (SurelyDiffer(x, y)) {
      return Invalid("shapes %s and %s cannot be broadcast together", ShapeString(a),
                     ShapeString(b));
    } else {
      // A known size other than 1 wins. Of two symbols, either may turn out to be 1.
      size = std::max({x, y, kUnknown});
    }
  }
  return result;
}

AxisSplit SplitAt(Dims shape, int axis) {
  return {ElementCount(shape.first(axis)), shape[axis], ElementCount(shape.subspan(axis + 1))};
}

std::string ShapeString(Dims shape) {
  const auto append = [](std::string* text, int64_t size) {
    IsKnown(size) ? absl::StrAppend(text, size) : absl::StrAppend(text, "?");
  };
  return absl::StrCat("[", absl::StrJoin(shape, ",", append), "]");
}

}  // namespace onnxd
