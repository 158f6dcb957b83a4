#include "server/servables/graph/classification.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <tuple>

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

// An upper bound on the bytes of a string that holds "value:index:", including allocator overhead.
int64_t NumbersBytes(long double score) {
  constexpr int64_t kAllButTheDigits = 64;
  const int exponent = std::isnormal(score) ? std::max(std::ilogb(score), 0) : 0;
  return kAllButTheDigits + exponent / 3;
}

// Checks `control` once in 1,024 calls, which is at most a few milliseconds of this file's work.
class Pacer {
 public:
  explicit Pacer(const RunControl& control) : control_(control) {}

  absl::Status Check() { return ++calls_ % 1024 == 0 ? control_.Check() : absl::OkStatus(); }

 private:
  const RunControl& control_;
  int64_t calls_ = 0;
};

// Fills `top` with the indices, counted from `first`, of the highest of `classes` scores, highest
// first. It is std::partial_sort's heap selection, in a form that can be interrupted.
absl::Status SelectTop(const Tensor& scores, int64_t first, int64_t classes, std::span<int64_t> top,
                       Pacer& pacer) {
  const auto key = [&](int64_t index) {
    const long double value = ScoreAt(scores, first + index);
    return std::tuple(std::isnan(value), std::isnan(value) ? 0 : -value, index);
  };
  auto end = top.begin();
  for (int64_t index = 0; index < classes; ++index) {
    RETURN_IF_ERROR(pacer.Check());
    if (end == top.end()) {
      if (key(top.front()) < key(index)) continue;
      std::ranges::pop_heap(top.begin(), end--, {}, key);
    }
    *end++ = index;
    std::ranges::push_heap(top.begin(), end, {}, key);
  }
  for (; end != top.begin(); --end) {
    RETURN_IF_ERROR(pacer.Check());
    std::ranges::pop_heap(top.begin(), end, {}, key);
  }
  return absl::OkStatus();
}

struct CountedText {
  Reservation reservation;
  Tensor strings;
};

}  // namespace

absl::StatusOr<Tensor> Classify(const Tensor& scores, int64_t count, bool batched,
                                std::span<const std::string> labels, const RunControl& control) {
  if (!IsFloat(scores.dtype()) && !IsInteger(scores.dtype())) {
    return Invalid("classification needs numbers, but this is %s", scores.TypeString());
  }
  batched = batched && scores.rank() > 0;
  const int64_t samples = batched ? scores.dim(0) : 1;
  const int64_t classes = ElementCount(Dims(scores.shape()).subspan(batched ? 1 : 0));
  count = std::min(count, classes);
  const Shape shape = batched ? Shape{samples, count} : Shape{count};
  const auto result = std::make_shared<CountedText>();
  ASSIGN_OR_RETURN(result->strings, Tensor::Allocate(DType::kString, shape));
  if (result->strings.size() == 0) return result->strings;

  const bool labels_columns = scores.rank() > 0 && scores.dim(-1) == std::ssize(labels);
  const auto label_of = [&](int64_t index) -> std::string_view {
    if (labels_columns) index %= std::ssize(labels);
    return index < std::ssize(labels) ? labels[index] : std::string_view();
  };
  ASSIGN_OR_RETURN(Tensor selected, Tensor::Allocate(DType::kInt64, shape));
  const std::span<int64_t> indices = selected.mutable_values<int64_t>();
  Pacer pacer(control);
  int64_t text_bytes = 0;
  for (int64_t sample = 0; sample < samples; ++sample) {
    const std::span<int64_t> top = indices.subspan(sample * count, count);
    RETURN_IF_ERROR(SelectTop(scores, sample * classes, classes, top, pacer));
    for (const int64_t index : top) {
      RETURN_IF_ERROR(pacer.Check());
      text_bytes = AddSizes(text_bytes, NumbersBytes(ScoreAt(scores, sample * classes + index)) +
                                            std::ssize(label_of(index)));
    }
  }

  ASSIGN_OR_RETURN(result->reservation, Reservation::Make(text_bytes));
  std::string* texts = result->strings.mutable_data<std::string>();
  const int decimals = IsFloat(scores.dtype()) ? 6 : 0;
  for (int64_t i = 0; i < std::ssize(indices); ++i) {
    RETURN_IF_ERROR(pacer.Check());
    const long double score = ScoreAt(scores, i / count * classes + indices[i]);
    const std::string_view label = label_of(indices[i]);
    texts[i] = absl::StrCat(absl::StrFormat("%.*f:%d", decimals, score, indices[i]),
                            label.empty() ? "" : ":", label);
  }
  return Tensor::Borrow(DType::kString, shape, texts, result);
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
