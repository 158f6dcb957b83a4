#include "engine/tensor/value.h"

#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "engine/base/memory.h"

namespace onnxd {
namespace {

Tensor Number(int64_t number) { return *Tensor::Scalar(number); }
Value EmptySequence() { return *Value::Sequence(DType::kInt64, {}); }

std::vector<int64_t> Numbers(const Value& sequence) {
  std::vector<int64_t> numbers;
  for (const Tensor& item : sequence.items()) numbers.push_back(item.IntAt(0));
  return numbers;
}

TEST(SequenceTest, EditsMatchAVectorAndLeaveEarlierSequencesAlone) {
  struct Version {
    Value sequence = EmptySequence();
    std::vector<int64_t> expected;
  };
  std::vector<Version> versions(3);
  std::minstd_rand random(1);
  for (int64_t edit = 0; edit < 2000; ++edit) {
    Version& version = versions[random() % versions.size()];
    if (random() % 20 == 0) version = versions[random() % versions.size()];
    const bool erases = !version.expected.empty() && random() % 2 == 0;
    const int64_t last = std::ssize(version.expected) - (erases ? 1 : 0);
    const int64_t position = std::array<int64_t, 4>{0, last, last, last / 2}[random() % 4];
    if (erases) {
      version.sequence = *version.sequence.WithoutItem(position);
      version.expected.erase(version.expected.begin() + position);
    } else {
      version.sequence = *version.sequence.WithItem(position, Number(edit));
      version.expected.insert(version.expected.begin() + position, edit);
    }
    for (const Version& any : versions) ASSERT_EQ(Numbers(any.sequence), any.expected);
  }
}

// `step` makes a sequence one item longer. An item that has moved was copied with all the others.
int64_t ItemsCopied(int64_t steps, absl::FunctionRef<void(Value&)> step) {
  Value sequence = *EmptySequence().WithItem(0, Number(0));
  int64_t copied = 0;
  for (int64_t i = 0; i < steps; ++i) {
    const Tensor* const before = sequence.items().data();
    step(sequence);
    const Tensor* const after = sequence.items().data();
    if (after != before && after + 1 != before && after != before + 1) {
      copied += std::ssize(sequence.items());
    }
  }
  return copied;
}

TEST(SequenceTest, ListsStacksAndQueuesCopyEachItemAFewTimesAtMost) {
  constexpr int64_t kSteps = 3000;
  const auto push = [](Value& list) { list = *list.WithItem(std::ssize(list.items()), Number(1)); };
  EXPECT_LT(ItemsCopied(kSteps, push), 4 * kSteps);
  EXPECT_LT(ItemsCopied(kSteps, [](Value& list) { list = *list.WithItem(0, Number(1)); }),
            4 * kSteps);
  const auto stack = [&](Value& list) {
    push(list);
    list = *list.WithoutItem(std::ssize(list.items()) - 1);
    push(list);
  };
  EXPECT_LT(ItemsCopied(kSteps, stack), 4 * kSteps);
  const auto queue = [&](Value& list) {
    push(list);
    push(list);
    list = *list.WithoutItem(0);
  };
  EXPECT_LT(ItemsCopied(kSteps, queue), 4 * kSteps);
}

TEST(StringsTest, CharactersCountOnceAndForAsLongAsAnyViewLives) {
  constexpr int64_t kLength = 100'000;
  const std::vector<std::string> texts(3, std::string(kLength, 'x'));
  Tensor view = Tensor::Vector<std::string>(texts)->View(Shape{1}, 2);
  EXPECT_TRUE(view.ReserveCharacters().ok());
  EXPECT_NEAR(MemoryInUse(), 3 * kLength, 1000);
  view = *view.Copy();
  EXPECT_NEAR(MemoryInUse(), kLength, 1000);
  view = Tensor();
  EXPECT_EQ(MemoryInUse(), 0);
}

}  // namespace
}  // namespace onnxd
