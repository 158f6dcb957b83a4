// Operators that put elements in order: TopK and Unique.
#include <algorithm>
#include <bit>
#include <compare>
#include <limits>

#include "absl/hash/hash.h"
#include "engine/base/memory.h"
#include "engine/kernels/elementwise/convert.h"
#include "engine/ops/common/interruptible_sort.h"
#include "engine/ops/movement/indexing.h"
#include "engine/tensor/element_width.h"

namespace onnxd {
namespace {

constexpr int64_t kGrain = 8192;
constexpr int64_t kWord = sizeof(int64_t);

template <typename Float, typename Bits>
Bits FloatKey(Bits bits) {
  constexpr Bits kLargest = std::numeric_limits<Bits>::max();
  constexpr auto kInfinity = std::bit_cast<Bits>(std::numeric_limits<Float>::infinity());
  const Bits magnitude = bits & kLargest;
  return magnitude > kInfinity ? kLargest : bits < 0 ? -magnitude : magnitude;
}

// Writes integers that sort as the numbers do, so that one sort serves every type. NaN is largest.
void NumberKeys(DType type, const std::byte* numbers, int64_t count, int64_t* keys) {
  constexpr int64_t kLargest = std::numeric_limits<int64_t>::max();
  if (type == DType::kFloat32) {
    const auto* bits = reinterpret_cast<const int32_t*>(numbers);
    for (int64_t i = 0; i < count; ++i) keys[i] = FloatKey<float>(bits[i]);
    return;
  }
  if (!IsFloat(type)) {
    simd::Convert(type, numbers, count, DType::kInt64, keys);
    for (int64_t i = 0; type == DType::kUint64 && i < count; ++i) keys[i] ^= ~kLargest;
    return;
  }

  simd::Convert(type, numbers, count, DType::kFloat64, keys);
  for (int64_t i = 0; i < count; ++i) keys[i] = FloatKey<double>(keys[i]);
}

struct Candidate {
  int64_t key;
  int64_t index;

  // Ties go to the lower index.
  bool operator<(const Candidate& other) const {
    return key != other.key ? key < other.key : index < other.index;
  }
};

// A line of keys, which are XORed with `flip` so that the best is the smallest.
struct KeyLine {
  int64_t Key(int64_t i) const { return keys[i * stride] ^ flip; }

  // The first position from `i` on that may be better than `bar`, or else `size`.
  int64_t Skip(int64_t i, const Candidate& bar) const {
    while (i < size && Key(i) >= bar.key) ++i;
    return i;
  }

  const int64_t* keys;
  int64_t stride;
  int64_t size;
  int64_t flip;
};

// Like KeyLine, for float32. Most elements are skipped without computing a key.
struct FloatLine {
  int64_t Key(int64_t i) const {
    return FloatKey<float>(std::bit_cast<int32_t>(values[i * stride])) ^ flip;
  }

  int64_t Skip(int64_t i, const Candidate& bar) const {
    const float limit = values[bar.index * stride];
    if (flip != 0) {
      while (i < size && values[i * stride] <= limit) ++i;
    } else {
      while (i < size && values[i * stride] >= limit) ++i;
    }
    return i;
  }

  const float* values;
  int64_t stride;
  int64_t size;
  int64_t flip;
};

// Writes the `count` best of a line, in order. The buffer must hold all its elements.
// False if the run was interrupted.
template <typename Line>
bool FindBest(const Line line, int64_t count, Candidate* best, WorkMeter& meter) {
  constexpr int64_t kMostToInsert = 64;
  if (count <= kMostToInsert) {
    const Candidate& worst = best[count - 1];
    for (int64_t i = 0; i < line.size; i = i + 1 < count ? i + 1 : line.Skip(i + 1, worst)) {
      const int64_t key = line.Key(i);
      if (i >= count && key >= worst.key) continue;
      int64_t place = std::min(i, count - 1);
      for (; place > 0 && key < best[place - 1].key; --place) best[place] = best[place - 1];
      best[place] = {key, i};
      if (meter.ShouldStop(count)) return false;
    }
    return !meter.ShouldStop(line.size);
  }

  // Collect twice the candidates needed, keep the best half, and use its worst as a threshold.
  int64_t held = 0;
  const auto keep_best = [&] {
    Candidate* const end = best + std::exchange(held, count);
    return end == best + count ||
           InterruptibleNthElement(best, best + count - 1, end, std::less(), 1, meter);
  };
  std::optional<Candidate> bar;
  for (int64_t i = 0; i < line.size; i = bar ? line.Skip(i + 1, *bar) : i + 1) {
    best[held++] = {line.Key(i), i};
    if (meter.ShouldStop(4)) return false;
    if (held < 2 * count) continue;
    if (!keep_best()) return false;
    bar = best[count - 1];
  }
  return keep_best() && InterruptibleSort(best, best + count, std::less(), 1, meter) &&
         !meter.ShouldStop(line.size);
}

class TopK final : public Operator {
 public:
  explicit TopK(NodeReader& node)
      : axis_(node.Int("axis", -1)), largest_(node.Bool("largest", true)) {
    if (node.version() < 10) count_ = node.Int("k");
    // Sorted results are valid for either value of the attribute.
    node.Ignore("sorted");
  }

  DType OutputType(const NodeInfo& node, int output) const override {
    return output == 0 ? node.input(0).dtype : DType::kInt64;
  }

  absl::Status Infer(InferContext& ctx) const override {
    Shape shape = ctx.input(0).shape;
    ASSIGN_OR_RETURN(const int axis, ResolveAxis(axis_, std::ssize(shape)));
    RETURN_IF_ERROR(CheckOneElement(ctx, 1, "K"));
    const std::optional<int64_t> count = ctx.constant(1) ? ctx.constant(1)->IntAt(0) : count_;
    if (count && *count < 0) return Invalid("K must not be negative, but is %d", *count);
    if (IsKnown(shape[axis]) && count > shape[axis]) {
      return Invalid("K may be %d at most, the size of axis %d, but is %d", shape[axis], axis,
                     *count);
    }
    shape[axis] = count.value_or(kUnknown);
    ctx.set_output_shape(0, shape);
    ctx.set_output_shape(1, shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const int axis = *ResolveAxis(axis_, ctx.input(0).rank());
    const AxisSplit split = SplitAt(ctx.input(0).shape, axis);
    const int64_t count = ctx.output(0).dim(axis);
    const bool needs_keys = ctx.input(0).dtype != DType::kFloat32;
    const int64_t words = split.size * (needs_keys ? split.inner + 2 : 2);
    const int64_t grain = CeilDiv(kGrain, split.size * split.inner);
    Kernel kernel = [this, split, count, words, grain](RunContext& run) {
      const auto choose = [&](int64_t begin, int64_t end, int worker) {
        WorkMeter meter(run.parallel());
        for (int64_t outer = begin; outer < end && !meter.ShouldStop(1); ++outer) {
          Choose(run, split, count, outer, run.scratch<int64_t>() + worker * words, meter);
        }
      };
      run.parallel().ForRanges(split.outer, grain, choose);
      return absl::OkStatus();
    };
    const int workers = Parallel::WorkersFor(ctx.workers(), split.outer, grain);
    return std::move(kernel).WithScratch(workers * words * kWord);
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    return BatchAxisOtherThan(ctx, axis_);
  }

 private:
  // `scratch` holds one line's candidates, and then the keys of all the lines at `outer`.
  void Choose(RunContext& run, AxisSplit split, int64_t count, int64_t outer, int64_t* scratch,
              WorkMeter& meter) const {
    const Tensor& input = run.input_tensor(0);
    const bool floats = input.dtype() == DType::kFloat32;
    const int64_t slab = split.size * split.inner;
    const int64_t flip = largest_ ? -1 : 0;
    auto* best = reinterpret_cast<Candidate*>(scratch);
    int64_t* keys = scratch + 2 * split.size;
    if (!floats)
      NumberKeys(input.dtype(), input.data() + outer * slab * ElementSize(input.dtype()), slab,
                 keys);

    for (int64_t inner = 0; inner < split.inner; ++inner) {
      const int64_t from = outer * slab + inner;
      const int64_t to = outer * count * split.inner + inner;
      const bool found =
          floats
              ? FindBest(FloatLine{input.data<float>() + from, split.inner, split.size, flip},
                         count, best, meter)
              : FindBest(KeyLine{keys + inner, split.inner, split.size, flip}, count, best, meter);
      if (!found) return;
      int64_t* indices = run.output<int64_t>(1) + to;
      VisitWidth(input.dtype(), [&]<typename T>() {
        T* values = run.output<T>(0) + to;
        for (int64_t i = 0; i < count && !meter.ShouldStop(4); ++i) {
          values[i * split.inner] = input.data<T>()[from + best[i].index * split.inner];
          indices[i * split.inner] = best[i].index;
        }
      });
    }
  }

  int64_t axis_;
  bool largest_;
  // Until opset 10, k is an attribute.
  std::optional<int64_t> count_;
};

// The slices of a tensor along one axis, as values to hash and to compare.
class Slices {
 public:
  // `keys` holds one entry for each element.
  Slices(const Tensor& tensor, AxisSplit split, int64_t* keys)
      : texts_(tensor.dtype() == DType::kString ? tensor.data<std::string>() : nullptr),
        keys_(keys),
        split_(split),
        elements_(tensor.size()),
        cost_(4 + elements_ / std::max<int64_t>(split.size, 1)) {
    if (texts_ != nullptr) cost_ += tensor.CharacterBytes() / std::max<int64_t>(split.size, 1) / 8;
    if (tensor.dtype() != DType::kString)
      NumberKeys(tensor.dtype(), tensor.data(), elements_, keys);
  }

  // About how many operations hashing or comparing takes.
  int64_t cost() const { return cost_; }

  size_t Hash(int64_t slice) const {
    size_t hash = 0;
    for (int64_t start = slice * split_.inner; start < elements_;
         start += split_.size * split_.inner) {
      for (int64_t i = start; i < start + split_.inner; ++i) {
        hash = texts_ != nullptr ? absl::HashOf(hash, texts_[i]) : absl::HashOf(hash, keys_[i]);
      }
    }
    return hash;
  }

  std::strong_ordering Compare(int64_t a, int64_t b) const {
    const int64_t distance = (b - a) * split_.inner;
    for (int64_t start = a * split_.inner; start < elements_; start += split_.size * split_.inner) {
      for (int64_t i = start; i < start + split_.inner; ++i) {
        const auto order = texts_ != nullptr ? texts_[i] <=> texts_[i + distance]
                                             : keys_[i] <=> keys_[i + distance];
        if (order != 0) return order;
      }
    }
    return std::strong_ordering::equal;
  }

 private:
  const std::string* texts_;
  const int64_t* keys_;
  AxisSplit split_;
  int64_t elements_;
  int64_t cost_;
};

// A hash table finds the distinct slices, so that only those are sorted.
class Unique final : public Operator {
 public:
  explicit Unique(NodeReader& node) : sorted_(node.Bool("sorted", true)) {
    if (node.Has("axis")) axis_ = node.Int("axis");
  }

  DType OutputType(const NodeInfo& node, int output) const override {
    return output == 0 ? node.input(0).dtype : DType::kInt64;
  }

  absl::Status Infer(InferContext& ctx) const override {
    Shape shape = Viewed(ctx.input(0).shape);
    ASSIGN_OR_RETURN(const int axis, ResolveAxis(axis_.value_or(0), std::ssize(shape)));
    ctx.set_output_shape(kInverse, Shape{std::exchange(shape[axis], kUnknown)});
    ctx.set_output_shape(0, shape);
    ctx.set_output_shape(kFirsts, Shape{kUnknown});
    ctx.set_output_shape(kCounts, Shape{kUnknown});
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const Shape shape = Viewed(ctx.input(0).shape);
    const int axis = *ResolveAxis(axis_.value_or(0), std::ssize(shape));
    Kernel kernel = [this, shape, axis](RunContext& run) { return Run(shape, axis, run); };
    return std::move(kernel).WithScratch(
        (ctx.input(0).size() + 3 * shape[axis] + TableSize(shape[axis])) * kWord);
  }

 private:
  static constexpr int kFirsts = 1;
  static constexpr int kInverse = 2;
  static constexpr int kCounts = 3;

  Shape Viewed(const Shape& shape) const { return axis_ ? shape : Shape{ElementCount(shape)}; }

  // Keeps the hash table at most half full.
  static int64_t TableSize(int64_t slices) {
    return static_cast<int64_t>(std::bit_ceil<uint64_t>(2 * slices));
  }

  absl::Status Run(Shape shape, int axis, RunContext& run) const {
    const Tensor& input = run.input_tensor(0);
    const AxisSplit split = SplitAt(shape, axis);
    auto* first_of = run.scratch<int64_t>();
    int64_t* firsts = first_of + split.size;
    int64_t* counts = firsts + split.size;
    int64_t* table = counts + split.size;
    const int64_t slots = TableSize(split.size);
    const Slices slices(input, split, table + slots);

    constexpr int64_t kFree = -1;
    std::fill_n(table, slots, kFree);
    int64_t found = 0;
    WorkMeter meter(run.parallel());
    for (int64_t i = 0; i < split.size; ++i) {
      if (meter.ShouldStop(slices.cost())) return run.CheckInterrupt();
      size_t slot = slices.Hash(i) & (slots - 1);
      while (table[slot] != kFree && slices.Compare(table[slot], i) != 0)
        slot = (slot + 1) & (slots - 1);
      if (table[slot] == kFree) table[slot] = firsts[found++] = i;
      first_of[i] = table[slot];
    }
    const auto less = [&](int64_t a, int64_t b) { return slices.Compare(a, b) < 0; };
    if (sorted_ && !InterruptibleSort(firsts, firsts + found, less, slices.cost(), meter)) {
      return run.CheckInterrupt();
    }

    int64_t* rank_of_first = table;
    for (int64_t i = 0; i < found; ++i) {
      if (meter.ShouldStop(4)) return run.CheckInterrupt();
      rank_of_first[firsts[i]] = i;
    }
    std::fill_n(counts, found, 0);
    int64_t* inverse = first_of;
    for (int64_t i = 0; i < split.size; ++i) {
      if (meter.ShouldStop(4)) return run.CheckInterrupt();
      ++counts[inverse[i] = rank_of_first[first_of[i]]];
    }

    const auto list = [](const int64_t* numbers, int64_t count) {
      return Tensor::Borrow(DType::kInt64, Shape{count}, numbers);
    };
    RETURN_IF_ERROR(run.SetOutput(kFirsts, list(firsts, found)));
    RETURN_IF_ERROR(run.SetOutput(kInverse, list(inverse, split.size)));
    RETURN_IF_ERROR(run.SetOutput(kCounts, list(counts, found)));
    shape[axis] = found;
    ASSIGN_OR_RETURN(Tensor* const values, run.AllocateOutput(0, input.dtype(), shape));
    return TakeAlongAxis(input, split, Dims(firsts, found), *values, run.parallel());
  }

  std::optional<int64_t> axis_;
  bool sorted_;
};

}  // namespace

void RegisterTopkUniqueOps(OperatorRegistry& ops) {
  ops.Add({.name = "TopK", .versions = {1, 10, 11, 24}, .make = FromNode<TopK>});
  ops.Add({.name = "Unique",
           .versions = {11, 28},
           .types = kRealTypes | DTypeSet{DType::kString},
           .make = FromNode<Unique>});
}

}  // namespace onnxd
