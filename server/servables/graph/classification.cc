#include "server/servables/graph/classification.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "engine/base/memory.h"
#include "engine/base/status.h"

namespace onnxd {
namespace {

// A long double holds every 64-bit integer.
long double ScoreAt(const Tensor& scores, int64_t index) {
  if (scores.dtype() == DType::kUint64) return scores.data<uint64_t>()[index];
  if (IsInteger(scores.dtype())) return scores.IntAt(index);
  return scores.DoubleAt(index);
}

}  // namespace

absl::StatusOr<Tensor> Classify(const Tensor& scores, int64_t count, bool by_row,
                                std::span<const std::string> labels) {
  if (!IsFloat(scores.dtype()) && !IsInteger(scores.dtype())) {
    return Invalid("classification needs numbers, but this is %s", scores.TypeString());
  }
  by_row = by_row && scores.rank() > 0;
  const int64_t rows = by_row ? scores.dim(0) : 1;
  const int64_t classes = ElementCount(Dims(scores.shape()).subspan(by_row ? 1 : 0));
  const bool labels_columns = scores.rank() > 0 && scores.dim(-1) == std::ssize(labels);
  count = std::min(count, classes);
  ASSIGN_OR_RETURN(Tensor result,
                   Tensor::Allocate(DType::kString, by_row ? Shape{rows, count} : Shape{count}));
  if (result.size() == 0) return result;
  // The tensor counts its strings but not their text, in which a label may be repeated many times.
  constexpr int64_t kNumbersBytes = 64;
  int64_t longest = 0;
  for (const std::string& label : labels) longest = std::max(longest, std::ssize(label));
  ASSIGN_OR_RETURN(const Reservation room,
                   Reservation::Make(MultiplySizes(result.size(), kNumbersBytes + longest)));
  ASSIGN_OR_RETURN(Tensor scratch, Tensor::Allocate(DType::kInt64, Shape{classes}));
  const std::span<int64_t> order = scratch.mutable_values<int64_t>();

  std::string* text = result.mutable_data<std::string>();
  for (int64_t row = 0; row < rows; ++row) {
    const auto score = [&](int64_t index) { return ScoreAt(scores, row * classes + index); };
    const auto key = [&](int64_t index) {
      const long double value = score(index);
      return std::tuple(std::isnan(value), std::isnan(value) ? 0 : -value, index);
    };
    std::iota(order.begin(), order.end(), 0);
    std::ranges::partial_sort(order, order.begin() + count, {}, key);
    for (const int64_t index : order.first(count)) {
      *text = absl::StrFormat("%.*f:%d", IsFloat(scores.dtype()) ? 6 : 0, score(index), index);
      const int64_t label = labels_columns ? index % std::ssize(labels) : index;
      if (label < std::ssize(labels) && !labels[label].empty()) {
        absl::StrAppend(text, ":", labels[label]);
      }
      ++text;
    }
  }
  return result;
}

std::vector<std::string> LabelTexts(const Tensor& class_labels) {
  std::vector<std::string> texts;
  for (int64_t i = 0; i < class_labels.size(); ++i) {
    texts.push_back(class_labels.dtype() == DType::kString ? class_labels.data<std::string>()[i]
                                                           : absl::StrCat(class_labels.IntAt(i)));
  }
  return texts;
}

}  // namespace onnxd
