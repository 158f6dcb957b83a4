#include "server/servables/example/input_changes.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace onnxd {
namespace {

constexpr std::array<int64_t, 38> kCommonSizes = {
    1,  32, 64, 128, 256, 512, 1024, 2,   3,   4,   8,   16,  28,  224, 5,   6,   7,   10,   12,
    24, 48, 80, 96,  112, 160, 192,  227, 240, 299, 320, 384, 416, 448, 518, 640, 768, 4096, 16000};

// An input's index, and an axis.
using Axis = std::pair<size_t, size_t>;
using AxisGroup = std::vector<Axis>;

// The sets of dynamic dimensions that may have to change together: those of one size, those of one
// name, and those at one place in equal shapes. Names prove nothing, so each also stands alone.
std::vector<AxisGroup> GroupAxes(const RefusedInputs& refused) {
  constexpr size_t kMaxSingleAxes = 24;
  std::map<std::string, AxisGroup> by_kind;
  std::vector<AxisGroup> singles;
  for (size_t i = 0; i < refused.inputs.size(); ++i) {
    const ValueSpec& spec = refused.specs[i];
    const Shape& shape = refused.inputs[i].shape;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (spec.has_rank && IsKnown(spec.shape[axis])) continue;
      // The batch axis is the least likely to be at fault, so its groups sort last.
      const std::string_view rank = axis == 0 ? "2" : "1";
      by_kind[absl::StrCat(rank, "a", shape[axis])].emplace_back(i, axis);
      if (axis < spec.dim_names.size() && !spec.dim_names[axis].empty()) {
        by_kind[absl::StrCat(rank, "b", spec.dim_names[axis])].emplace_back(i, axis);
      }
      by_kind[absl::StrCat(rank, "c", ShapeString(spec.shape), axis)].emplace_back(i, axis);
      singles.push_back({{i, axis}});
    }
  }
  std::vector<AxisGroup> groups;
  groups.reserve(by_kind.size());
  for (auto& [kind, group] : by_kind) groups.push_back(std::move(group));
  if (singles.size() <= kMaxSingleAxes) groups.insert(groups.end(), singles.begin(), singles.end());
  return groups;
}

bool TakeSizes(const RefusedInputs& refused, std::span<const int64_t> sizes, TakeChange take) {
  const std::vector<AxisGroup> groups = GroupAxes(refused);
  for (const int64_t size : sizes) {
    for (const AxisGroup& group : groups) {
      MadeUpInputs changed = refused.inputs;
      for (const auto& [input, axis] : group) changed[input].shape[axis] = size;
      if (!take(changed)) return false;
    }
  }
  return true;
}

// The positive numbers in an error, without those that are part of a word or of a quoted name.
std::vector<int64_t> NumbersIn(std::string_view error) {
  constexpr size_t kMaxNumbers = 12;
  std::vector<int64_t> numbers;
  bool quoted = true;
  for (const std::string_view part : absl::StrSplit(error, '"')) {
    if (quoted = !quoted; quoted) continue;
    for (const std::string_view word : absl::StrSplit(part, absl::ByAnyChar(" ,.:;=()[]x"))) {
      int32_t number = 0;
      if (absl::SimpleAtoi(word, &number) && number > 0 && numbers.size() < kMaxNumbers &&
          std::ranges::count(numbers, number) == 0) {
        numbers.push_back(number);
      }
    }
  }
  return numbers;
}

std::vector<std::string> AsTexts(std::span<const int64_t> numbers) {
  std::vector<std::string> texts;
  for (const int64_t number : numbers) texts.push_back(absl::StrCat(number));
  return texts;
}

// Other values for one input.
std::vector<std::vector<std::string>> OtherValues(const RefusedInputs& refused,
                                                  const MadeUpInput& input) {
  constexpr int64_t kMaxShapeRank = 8;
  std::vector<std::string> fills;
  if (const auto found = refused.compared.find(input.name); found != refused.compared.end()) {
    fills = found->second.categories;
    fills.insert(fills.end(), found->second.tested.begin(), found->second.tested.end());
  }
  fills.insert(fills.end(), {"0", "1"});
  std::vector<std::vector<std::string>> values;
  const int64_t count = ElementCount(input.shape);
  if (IsInteger(input.dtype) && count > 0 && count <= kMaxShapeRank) {
    // The input may be another one's shape, a shape of as many elements, or a length.
    for (const MadeUpInput& other : refused.inputs) {
      if (&other == &input || values.size() > 2 * kMaxShapeRank) continue;
      if (std::ssize(other.shape) == count) values.push_back(AsTexts(other.shape));
      values.emplace_back(count, "1").back() = absl::StrCat(ElementCount(other.shape));
    }
    fills.insert(fills.end(), {"2", "16"});
  }
  if (IsInteger(input.dtype) && count == 1) {
    for (const int64_t number : NumbersIn(refused.error)) fills.push_back(absl::StrCat(number));
  }
  for (std::string& fill : fills) values.push_back({std::move(fill)});
  std::erase_if(values, [&](const std::vector<std::string>& list) {
    return !std::ranges::all_of(list, [&](const auto& each) { return CanHold(input.dtype, each); });
  });
  return values;
}

// Other forms of one input: with other values, with another rank, or as a file.
MadeUpInputs OtherForms(const RefusedInputs& refused, size_t index) {
  const ValueSpec& spec = refused.specs[index];
  const MadeUpInput& input = refused.inputs[index];
  MadeUpInputs forms;
  for (std::vector<std::string>& values : OtherValues(refused, input)) {
    forms.push_back({input.name, input.dtype, input.shape, std::move(values)});
  }
  if (!spec.has_rank) {
    for (const Shape& shape : {Shape{}, Shape{1, 16}, Shape{1, 16, 16}, Shape{1, 3, 224, 224}}) {
      forms.emplace_back(input).shape = shape;
    }
  }
  if (input.dtype == DType::kString && ElementCount(input.shape) == 1) {
    for (const std::string_view file : {kExampleImage, kExampleAudio}) {
      forms.push_back({input.name, input.dtype, input.shape, {std::string(file)}, true});
    }
  }
  return forms;
}

}  // namespace

void ForEachLikelyChange(const RefusedInputs& refused, TakeChange take) {
  if (!TakeSizes(refused, NumbersIn(refused.error), take)) return;
  MadeUpInputs changed = refused.inputs;
  for (size_t i = 0; i < changed.size(); ++i) {
    for (MadeUpInput& form : OtherForms(refused, i)) {
      changed[i] = std::move(form);
      if (!take(changed)) return;
    }
    changed[i] = refused.inputs[i];
  }
}

void ForEachCommonSize(const RefusedInputs& refused, TakeChange take) {
  TakeSizes(refused, kCommonSizes, take);
}

}  // namespace onnxd
