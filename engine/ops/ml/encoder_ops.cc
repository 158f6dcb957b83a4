// The operators of ai.onnx.ml that look values up: encoders, and those that read maps. A map comes
// as two vectors, its keys in input 0 and its values in input 1.
#include <atomic>
#include <bit>
#include <cmath>
#include <numeric>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "engine/base/text.h"
#include "engine/ops/common/interruptible_sort.h"
#include "engine/ops/common/operands.h"
#include "engine/ops/ml/predictor.h"

namespace onnxd {
namespace {

constexpr int64_t kAbsent = -1;
constexpr int64_t kLookupsPerTask = 2048;

// A float as an integer; nullopt if it is NaN or out of range.
std::optional<int64_t> Truncated(double value) {
  if (!(std::abs(value) < 0x1p63)) return std::nullopt;
  return static_cast<int64_t>(value);
}

std::string Show(const Tensor& tensor, int64_t i) {
  if (tensor.dtype() == DType::kString) return Quoted(tensor.data<std::string>()[i]);
  return IsFloat(tensor.dtype()) ? absl::StrCat(tensor.DoubleAt(i)) : absl::StrCat(tensor.IntAt(i));
}

void CopyElement(const Tensor& from, int64_t i, Tensor& to, int64_t j) {
  const int64_t width = ElementSize(from.dtype());
  CopyElements(from.dtype(), from.data() + i * width, 1, to.mutable_data() + j * width);
}

// A hash index from strings or numbers to their positions in a list. All NaNs are one key, and so
// are +0 and -0.
class KeyIndex {
 public:
  enum class Repeats : uint8_t { kFirstWins, kLastWins };

  KeyIndex(const Tensor& keys, Repeats repeats) : type_(keys.dtype()), size_(keys.size()) {
    for (int64_t n = 0; n < size_; ++n) {
      const int64_t i = repeats == Repeats::kFirstWins ? n : size_ - 1 - n;
      if (type_ == DType::kString) {
        strings_.try_emplace(keys.data<std::string>()[i], i);
      } else {
        numbers_.try_emplace(*Code(keys, i), i);
      }
    }
  }

  DType type() const { return type_; }
  int64_t size() const { return size_; }

  absl::Status CheckInput(DType input) const {
    if ((input == DType::kString) == (type_ == DType::kString)) return absl::OkStatus();
    return Invalid("the input is looked up among %v keys, but is %v", type_, input);
  }

  // kAbsent if element `i` is not in the list.
  int64_t Find(const Tensor& values, int64_t i) const {
    if (type_ == DType::kString) return Lookup(strings_, values.data<std::string>()[i]);
    const std::optional<int64_t> code = Code(values, i);
    return code ? Lookup(numbers_, *code) : kAbsent;
  }

 private:
  template <typename Key>
  static int64_t Lookup(const absl::flat_hash_map<Key, int64_t>& map, const Key& key) {
    const auto found = map.find(key);
    return found == map.end() ? kAbsent : found->second;
  }

  std::optional<int64_t> Code(const Tensor& values, int64_t i) const {
    if (!IsFloat(type_)) {
      return IsFloat(values.dtype()) ? Truncated(values.DoubleAt(i)) : values.IntAt(i);
    }
    const double value = values.DoubleAt(i);
    return std::isnan(value) ? -1 : std::bit_cast<int64_t>(value + 0.0);
  }

  DType type_;
  int64_t size_;
  absl::flat_hash_map<std::string, int64_t> strings_;
  absl::flat_hash_map<int64_t, int64_t> numbers_;
};

// LabelEncoder and CategoryMapper.
class Translate final : public Operator {
 public:
  Translate(KeyIndex keys, Tensor values, Tensor fallback)
      : keys_(std::move(keys)),
        values_(std::move(values)),
        fallback_(std::move(fallback)),
        longest_text_(std::max(LongestText(values_), LongestText(fallback_))) {}

  DType OutputType(const NodeInfo&, int) const override { return values_.dtype(); }
  bool InfersWithoutRanks() const override { return true; }

  absl::Status Infer(InferContext& ctx) const override {
    const ValueInfo& x = ctx.input(0);
    if (x.dtype != keys_.type()) {
      return Invalid("the input must be %v like the keys, but is %v", keys_.type(), x.dtype);
    }
    if (x.has_rank) ctx.set_output_shape(0, x.shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& /*ctx*/) const override {
    return [this](RunContext& run) {
      const Tensor& x = run.input_tensor(0);
      RETURN_IF_ERROR(CheckTextFits(longest_text_, x.size()));
      run.parallel().ForRanges(x.size(), kLookupsPerTask, [&](int64_t begin, int64_t end, int) {
        for (int64_t i = begin; i < end; ++i) {
          const int64_t found = keys_.Find(x, i);
          CopyElement(found == kAbsent ? fallback_ : values_, found == kAbsent ? 0 : found,
                      run.output_tensor(0), i);
        }
      });
      return absl::OkStatus();
    };
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    return ctx.SoleBatchAxis(0);
  }

 private:
  KeyIndex keys_;
  Tensor values_;
  Tensor fallback_;
  int64_t longest_text_;
};

// Translates in whichever direction the input's type calls for.
OperatorOr MakeTwoWay(NodeReader& node, const std::vector<std::string>& names,
                      const std::vector<int64_t>& numbers) {
  ASSIGN_OR_RETURN(const Tensor no_name, Tensor::Scalar(node.String("default_string")));
  ASSIGN_OR_RETURN(const Tensor no_number, Tensor::Scalar(node.Int("default_int64")));
  ASSIGN_OR_RETURN(const Tensor strings, Tensor::Vector<std::string>(names));
  ASSIGN_OR_RETURN(const Tensor ints, Tensor::Vector<int64_t>(numbers));
  const bool from_strings = node.input(0).dtype == DType::kString;
  return std::make_shared<Translate>(
      KeyIndex(from_strings ? strings : ints, KeyIndex::Repeats::kLastWins),
      from_strings ? ints : strings, from_strings ? no_number : no_name);
}

OperatorOr MakeCategoryMapper(NodeReader& node) {
  const std::vector<std::string> names = node.Strings("cats_strings");
  const std::vector<int64_t> numbers = node.Ints("cats_int64s");
  RETURN_IF_ERROR(
      CheckLength("cats_int64s", numbers.size(), std::ssize(names), "in \"cats_strings\""));
  return MakeTwoWay(node, names, numbers);
}

// The one list that is given among NAME_strings, NAME_int64s, NAME_floats and NAME_tensor.
absl::StatusOr<Tensor> ReadList(NodeReader& node, const std::string& name) {
  ASSIGN_OR_RETURN(Tensor strings, Tensor::Vector<std::string>(node.Strings(name + "_strings")));
  ASSIGN_OR_RETURN(Tensor ints, Tensor::Vector<int64_t>(node.Ints(name + "_int64s")));
  ASSIGN_OR_RETURN(Tensor floats, Tensor::Vector<float>(node.Floats(name + "_floats")));
  std::vector<Tensor> lists = {std::move(strings), std::move(ints), std::move(floats),
                               node.TensorValue(name + "_tensor")};
  std::erase_if(lists, [](const Tensor& list) { return list.size() == 0; });
  if (lists.size() != 1) {
    return Invalid("exactly one of the attributes \"%s_*\" must hold values, but %d do", name,
                   lists.size());
  }
  constexpr DTypeSet kTypes = FeatureTypes::kSet | DTypeSet{DType::kString, DType::kInt16};
  if (!kTypes.contains(lists[0].dtype())) {
    return Invalid("attribute \"%s_tensor\" must be %s, but is %v", name, kTypes.ToString(),
                   lists[0].dtype());
  }
  return lists[0];
}

absl::StatusOr<Tensor> ReadFallback(NodeReader& node, DType type) {
  const std::string text = node.String("default_string");
  const int64_t integer = node.Int("default_int64");
  const float real = node.Float("default_float");
  if (Tensor given = node.TensorValue("default_tensor")) {
    if (given.dtype() == type && given.size() == 1) return given;
    return Invalid("attribute \"default_tensor\" must be one %v like the values, but is %s", type,
                   given.TypeString());
  }
  if (type == DType::kString) return Tensor::Scalar(text);
  return TypeList<float, double, int64_t, int32_t, int16_t>::Visit(type, [&]<typename T>() {
    if constexpr (std::is_integral_v<T>) {
      return Tensor::Scalar(static_cast<T>(integer));
    } else {
      return Tensor::Scalar<T>(real);
    }
  });
}

OperatorOr MakeLabelEncoder(NodeReader& node) {
  if (node.version() == 1) {
    const std::vector<std::string> names = node.Strings("classes_strings");
    std::vector<int64_t> positions(names.size());
    std::iota(positions.begin(), positions.end(), 0);
    return MakeTwoWay(node, names, positions);
  }
  ASSIGN_OR_RETURN(const Tensor keys, ReadList(node, "keys"));
  ASSIGN_OR_RETURN(Tensor values, ReadList(node, "values"));
  ASSIGN_OR_RETURN(Tensor fallback, ReadFallback(node, values.dtype()));
  RETURN_IF_ERROR(CheckLength("values_*", values.size(), keys.size(), "key"));
  // Version 4 defines the meaning of a repeated key. For earlier versions, this follows ONNX
  // Runtime.
  const auto repeats =
      node.version() < 4 ? KeyIndex::Repeats::kFirstWins : KeyIndex::Repeats::kLastWins;
  return std::make_shared<Translate>(KeyIndex(keys, repeats), std::move(values),
                                     std::move(fallback));
}

class OneHotEncoder final : public Operator {
 public:
  OneHotEncoder(const Tensor& categories, bool allows_unknown)
      : categories_(categories, KeyIndex::Repeats::kLastWins), allows_unknown_(allows_unknown) {}

  DType OutputType(const NodeInfo&, int) const override { return DType::kFloat32; }

  absl::Status Infer(InferContext& ctx) const override {
    RETURN_IF_ERROR(categories_.CheckInput(ctx.input(0).dtype));
    Shape shape = ctx.input(0).shape;
    shape.push_back(categories_.size());
    ctx.set_output_shape(0, shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& /*ctx*/) const override {
    return [this](RunContext& run) {
      const Tensor& x = run.input_tensor(0);
      const int64_t width = categories_.size();
      float* const y = run.output<float>(0);
      std::atomic<bool> saw_unknown = false;
      const auto encode = [&](int64_t begin, int64_t end, int /*worker*/) {
        std::fill(y + begin * width, y + end * width, 0);
        for (int64_t i = begin; i < end; ++i) {
          const int64_t found = categories_.Find(x, i);
          if (found != kAbsent) y[i * width + found] = 1;
          if (found == kAbsent && !allows_unknown_) saw_unknown = true;
        }
      };
      run.parallel().ForRanges(x.size(), kLookupsPerTask / (1 + width / 32), encode);
      // One thread finds the first, so that the message is always the same.
      for (int64_t i = 0; saw_unknown && i < x.size(); ++i) {
        if (categories_.Find(x, i) != kAbsent) continue;
        return Invalid("element %d must be one of the model's %d categories, but is %s", i, width,
                       Show(x, i));
      }
      return absl::OkStatus();
    };
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    return ctx.SoleBatchAxis(0);
  }

 private:
  KeyIndex categories_;
  bool allows_unknown_;
};

OperatorOr MakeOneHotEncoder(NodeReader& node) {
  const bool allows_unknown = node.Bool("zeros");
  ASSIGN_OR_RETURN(const Tensor categories, ReadStringsOrInts(node, "cats_strings", "cats_int64s"));
  return std::make_shared<OneHotEncoder>(categories, allows_unknown);
}

absl::Status CheckMap(const NodeInfo& node) {
  if (!node.has_input(1)) return Invalid("the input must be a map, but is a tensor");
  const ValueInfo& keys = node.input(0);
  const ValueInfo& values = node.input(1);
  if (keys.rank() == 1 && values.rank() == 1 && !SurelyDiffer(keys.dim(0), values.dim(0))) {
    return absl::OkStatus();
  }
  return Invalid("a map's keys and values must be vectors of one length");
}

// The positions of a map's entries, in the order of their keys.
absl::StatusOr<std::vector<int64_t>> SortedEntries(const RunContext& run) {
  const Tensor& keys = run.input_tensor(0);
  std::vector<int64_t> order(keys.size());
  std::iota(order.begin(), order.end(), 0);
  const auto before = [&](int64_t a, int64_t b) {
    if (keys.dtype() != DType::kString) return keys.IntAt(a) < keys.IntAt(b);
    return keys.data<std::string>()[a] < keys.data<std::string>()[b];
  };
  const auto stably_before = [&](int64_t a, int64_t b) {
    return a < b ? !before(b, a) : before(a, b);
  };
  WorkMeter meter(run.parallel());
  if (!InterruptibleSort(order.data(), order.data() + order.size(), stably_before, 4, meter)) {
    return run.CheckInterrupt();
  }
  const auto repeat = std::ranges::adjacent_find(order, std::not_fn(before));
  if (repeat == order.end()) return order;
  return Invalid("a map holds each key once, but %s comes twice", Show(keys, *repeat));
}

class DictVectorizer final : public Operator {
 public:
  explicit DictVectorizer(const Tensor& vocabulary)
      : index_(vocabulary, KeyIndex::Repeats::kFirstWins) {
    for (int64_t i = 0; i < vocabulary.size(); ++i) {
      const int64_t first = index_.Find(vocabulary, i);
      if (first != i) repeats_.emplace_back(first, i);
    }
  }

  DType OutputType(const NodeInfo& node, int /*output*/) const override {
    return node.has_input(1) ? node.input(1).dtype : DType::kFloat32;
  }

  absl::Status Infer(InferContext& ctx) const override {
    RETURN_IF_ERROR(CheckMap(ctx));
    RETURN_IF_ERROR(index_.CheckInput(ctx.input(0).dtype));
    ctx.set_output_shape(0, Shape{1, index_.size()});
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& /*ctx*/) const override {
    return [this](RunContext& run) -> absl::Status {
      Tensor& y = run.output_tensor(0);
      if (y.dtype() == DType::kString) {
        std::ranges::fill(y.mutable_values<std::string>(), "");
      } else {
        std::fill_n(y.mutable_data(), y.byte_size(), std::byte{0});
      }
      ASSIGN_OR_RETURN(const auto entries, SortedEntries(run));
      for (const int64_t entry : entries) {
        const int64_t found = index_.Find(run.input_tensor(0), entry);
        if (found != kAbsent) CopyElement(run.input_tensor(1), entry, y, found);
      }
      for (const auto& [first, again] : repeats_) CopyElement(y, first, y, again);
      return absl::OkStatus();
    };
  }

 private:
  KeyIndex index_;
  // Pairs of columns that have the same key, as (earlier, later).
  std::vector<std::pair<int64_t, int64_t>> repeats_;
};

OperatorOr MakeDictVectorizer(NodeReader& node) {
  ASSIGN_OR_RETURN(const Tensor vocabulary,
                   ReadStringsOrInts(node, "string_vocabulary", "int64_vocabulary"));
  return std::make_shared<DictVectorizer>(vocabulary);
}

// A dense map gives its values in the order of their keys; a sparse one's keys are positions.
class CastMap final : public Operator {
 public:
  CastMap(DType type, std::optional<int64_t> sparse_size)
      : type_(type), sparse_size_(sparse_size) {}

  DType OutputType(const NodeInfo&, int) const override { return type_; }

  absl::Status Infer(InferContext& ctx) const override {
    RETURN_IF_ERROR(CheckMap(ctx));
    const DType values = ctx.input(1).dtype;
    if (ctx.input(0).dtype != DType::kInt64 ||
        (values != DType::kString && values != DType::kFloat32)) {
      return Invalid("the map must take int64 to string or float32");
    }
    ctx.set_output_shape(0, Shape{1, sparse_size_.value_or(ctx.input(0).dim(0))});
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& /*ctx*/) const override {
    return [this](RunContext& run) -> absl::Status {
      const Tensor& keys = run.input_tensor(0);
      Tensor& y = run.output_tensor(0);
      if (type_ == DType::kString) {
        std::ranges::fill(y.mutable_values<std::string>(), "0");
      } else {
        std::fill_n(y.mutable_data(), y.byte_size(), std::byte{0});
      }
      ASSIGN_OR_RETURN(const auto entries, SortedEntries(run));
      WorkMeter meter(run.parallel());
      for (int64_t i = 0; i < keys.size() && !meter.ShouldStop(64); ++i) {
        const int64_t to = sparse_size_ ? keys.IntAt(entries[i]) : i;
        if (to < 0) return Invalid("a sparse map's keys are positions, but one is %d", to);
        if (to < y.size() && !Convert(run.input_tensor(1), entries[i], y, to)) {
          return Invalid("the value %s is no %v", Show(run.input_tensor(1), entries[i]), type_);
        }
      }
      return absl::OkStatus();
    };
  }

 private:
  static bool Convert(const Tensor& from, int64_t i, Tensor& to, int64_t j) {
    if (from.dtype() == to.dtype()) {
      CopyElement(from, i, to, j);
    } else if (to.dtype() == DType::kString) {
      to.mutable_data<std::string>()[j] = absl::StrFormat("%f", from.DoubleAt(i));
    } else if (to.dtype() == DType::kFloat32) {
      return absl::SimpleAtof(from.data<std::string>()[i], to.mutable_data<float>() + j);
    } else if (from.dtype() == DType::kString) {
      return absl::SimpleAtoi(from.data<std::string>()[i], to.mutable_data<int64_t>() + j);
    } else {
      const std::optional<int64_t> number = Truncated(from.DoubleAt(i));
      to.mutable_data<int64_t>()[j] = number.value_or(0);
      return number.has_value();
    }
    return true;
  }

  DType type_;
  std::optional<int64_t> sparse_size_;
};

OperatorOr MakeCastMap(NodeReader& node) {
  using enum DType;
  const auto type = node.Choice<DType>(
      "cast_to", {{"TO_FLOAT", kFloat32}, {"TO_STRING", kString}, {"TO_INT64", kInt64}});
  const int64_t size = node.Int("max_map");
  if (!node.Choice<bool>("map_form", {{"DENSE", false}, {"SPARSE", true}})) {
    return std::make_shared<CastMap>(type, std::nullopt);
  }
  if (size < 1) return Invalid("attribute \"max_map\" must be positive, but is %d", size);
  return std::make_shared<CastMap>(type, size);
}

}  // namespace

void RegisterEncoderOps(OperatorRegistry& ops) {
  constexpr std::string_view kMapNote =
      "The map is served as two vectors, its keys and its values.";
  ops.Add({.name = "LabelEncoder",
           .domain = kMlDomain,
           .versions = {1, 2, 4},
           .make = MakeLabelEncoder});
  ops.Add(
      {.name = "CategoryMapper", .domain = kMlDomain, .versions = {1}, .make = MakeCategoryMapper});
  ops.Add(
      {.name = "OneHotEncoder", .domain = kMlDomain, .versions = {1}, .make = MakeOneHotEncoder});
  ops.Add({.name = "DictVectorizer",
           .domain = kMlDomain,
           .versions = {1},
           .make = MakeDictVectorizer,
           .note = kMapNote});
  ops.Add({.name = "CastMap",
           .domain = kMlDomain,
           .versions = {1},
           .make = MakeCastMap,
           .note = kMapNote});
}

}  // namespace onnxd
