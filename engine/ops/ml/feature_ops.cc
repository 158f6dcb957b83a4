// The operators of ai.onnx.ml that prepare numeric features, and ZipMap.
#include <cmath>

#include "engine/base/text.h"
#include "engine/ops/ml/predictor.h"
#include "engine/ops/movement/indexing.h"

namespace onnxd {
namespace {

constexpr int64_t kFeaturesPerTask = 16384;

// Any axis may be the batch axis but the last, which holds the features.
std::optional<int> BatchAxisBeforeFeatures(const BatchContext& ctx) {
  const std::optional<int> axis = ctx.SoleBatchAxis(0);
  return axis && *axis < ctx.input(0).rank() - 1 ? axis : std::nullopt;
}

// An operator that keeps its input's shape, and has a parameter for each feature or one for all.
class FeatureMap : public Operator {
 public:
  FeatureMap(std::string_view attribute, int64_t parameters)
      : attribute_(attribute), parameters_(parameters) {}

  absl::Status Infer(InferContext& ctx) const final {
    const ValueInfo& x = ctx.input(0);
    const int64_t features = x.rank() == 0 ? 1 : x.dim(-1);
    if (parameters_ != 1 && IsKnown(features)) {
      RETURN_IF_ERROR(CheckLength(attribute_, parameters_, features, "feature"));
    }
    ctx.set_output_shape(0, x.shape);
    return absl::OkStatus();
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    return parameters_ == 1 ? ctx.SoleBatchAxis(0) : BatchAxisBeforeFeatures(ctx);
  }

 protected:
  // `map` takes an element and the position of its parameter.
  template <typename From, typename Map>
  Kernel Apply(Map map) const {
    return [map, period = parameters_](RunContext& run) {
      const std::span<const From> x = run.input_tensor(0).values<From>();
      auto* y = run.output<decltype(map(From(), 0))>(0);
      const auto map_rows = [&](int64_t begin, int64_t end, int /*worker*/) {
        for (int64_t start = begin * period; start < end * period; start += period) {
          for (int64_t i = 0; i < period; ++i) y[start + i] = map(x[start + i], i);
        }
      };
      run.parallel().ForRanges(std::ssize(x) / period, kFeaturesPerTask / period, map_rows);
      return absl::OkStatus();
    };
  }

 private:
  std::string_view attribute_;
  int64_t parameters_;
};

class Scaler final : public FeatureMap {
 public:
  Scaler(std::vector<float> offsets, std::vector<float> scales)
      : FeatureMap("scale", std::ssize(scales)),
        offsets_(std::move(offsets)),
        scales_(std::move(scales)) {}

  DType OutputType(const NodeInfo&, int) const override { return DType::kFloat32; }

  Kernel Prepare(const PrepareContext& ctx) const override {
    return FeatureTypes::Visit(ctx.input(0).dtype, [&]<typename T>() {
      return Apply<T>([offsets = offsets_.data(), scales = scales_.data()](T x, int64_t i) {
        return static_cast<float>((x - offsets[i]) * scales[i]);
      });
    });
  }

 private:
  std::vector<float> offsets_;
  std::vector<float> scales_;
};

OperatorOr MakeScaler(NodeReader& node) {
  std::vector<float> offsets = node.Floats("offset");
  std::vector<float> scales = node.Floats("scale");
  const size_t count = std::max({offsets.size(), scales.size(), size_t{1}});
  if (offsets.size() <= 1) offsets.resize(count, offsets.empty() ? 0 : offsets[0]);
  if (scales.size() <= 1) scales.resize(count, scales.empty() ? 1 : scales[0]);
  RETURN_IF_ERROR(CheckLength("offset", offsets.size(), std::ssize(scales), "scale"));
  return std::make_shared<Scaler>(std::move(offsets), std::move(scales));
}

// Number is float for inputs of either float type, and int64_t for integers.
template <typename Number>
class Imputer final : public FeatureMap {
 public:
  static constexpr bool kFloats = std::is_floating_point_v<Number>;
  static constexpr std::string_view kAttribute =
      kFloats ? "imputed_value_floats" : "imputed_value_int64s";

  Imputer(Number replaced, std::vector<Number> imputed)
      : FeatureMap(kAttribute, std::ssize(imputed)),
        replaced_(replaced),
        imputed_(std::move(imputed)) {}

  Kernel Prepare(const PrepareContext& ctx) const override {
    using Types = std::conditional_t<kFloats, TypeList<float, double>, TypeList<int64_t, int32_t>>;
    return Types::Visit(ctx.input(0).dtype, [&]<typename T>() {
      return Apply<T>([this](T x, int64_t i) {
        const bool missing = x == replaced_ || (std::isnan(x) && std::isnan(replaced_));
        return missing ? static_cast<T>(imputed_[i]) : x;
      });
    });
  }

 private:
  Number replaced_;
  std::vector<Number> imputed_;
};

OperatorOr MakeImputer(NodeReader& node) {
  const auto make = [&]<typename Number>(Number replaced,
                                         std::vector<Number> imputed) -> OperatorOr {
    if (imputed.empty()) {
      return Invalid("attribute %s is required for a %v input, but is missing",
                     Quoted(Imputer<Number>::kAttribute), node.input(0).dtype);
    }
    return std::make_shared<Imputer<Number>>(replaced, std::move(imputed));
  };
  const std::vector<float> floats = node.Floats("imputed_value_floats");
  const std::vector<int64_t> ints = node.Ints("imputed_value_int64s");
  const float replaced_float = node.Float("replaced_value_float");
  const int64_t replaced_int = node.Int("replaced_value_int64");
  const DType type = node.input(0).dtype;
  const bool integers = type == DType::kUndefined ? floats.empty() : IsInteger(type);
  return integers ? make(replaced_int, ints) : make(replaced_float, floats);
}

class Binarizer final : public FeatureMap {
 public:
  explicit Binarizer(float threshold) : FeatureMap("threshold", 1), threshold_(threshold) {}

  Kernel Prepare(const PrepareContext& ctx) const override {
    return FeatureTypes::Visit(ctx.input(0).dtype, [&]<typename T>() {
      return Apply<T>([this](T x, int64_t) { return static_cast<T>(x > double{threshold_}); });
    });
  }

 private:
  float threshold_;
};

enum class Norm : uint8_t { kMax, kL1, kL2 };

class Normalizer final : public Operator {
 public:
  explicit Normalizer(Norm norm) : norm_(norm) {}

  DType OutputType(const NodeInfo&, int) const override { return DType::kFloat32; }

  absl::Status Infer(InferContext& ctx) const override {
    const ValueInfo& x = ctx.input(0);
    if (x.rank() != 1 && x.rank() != 2) {
      return Invalid("the input must have rank 1 or 2, but has rank %d", x.rank());
    }
    ctx.set_output_shape(0, x.shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& /*ctx*/) const override {
    return [this](RunContext& run) {
      const Tensor& x = run.input_tensor(0);
      const int64_t width = x.dim(-1);
      const auto normalize = [&](int64_t begin, int64_t end, int /*worker*/) {
        for (int64_t start = begin * width; start < end * width; start += width) {
          const std::span row(run.output<float>(0) + start, width);
          CopyAsFloats(x, start, width, row.data());
          const float norm = NormOf(row);
          if (norm == 0) continue;
          for (float& value : row) value /= norm;
        }
      };
      run.parallel().ForRanges(x.size() / width, kFeaturesPerTask / width, normalize);
      return absl::OkStatus();
    };
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    return BatchAxisBeforeFeatures(ctx);
  }

 private:
  float NormOf(std::span<const float> row) const {
    if (norm_ == Norm::kMax) return row[BestOf(row)];  // Signed, as the specification has it.
    double sum = 0;
    for (const double value : row) sum += norm_ == Norm::kL1 ? std::abs(value) : value * value;
    return norm_ == Norm::kL1 ? sum : std::sqrt(sum);
  }

  Norm norm_;
};

class ArrayFeatureExtractor final : public Operator {
 public:
  absl::Status Infer(InferContext& ctx) const override {
    Shape shape = ctx.input(0).shape;
    if (shape.empty()) return Invalid("the input must have rank 1 or more, but is a scalar");
    if (ctx.constant(1) != nullptr && IsKnown(shape.back())) {
      RETURN_IF_ERROR(CheckIndices(*ctx.constant(1), shape.back()));
    }
    shape.back() = ctx.input(1).size();
    // Converters rely on a vector coming out as one row.
    if (shape.size() == 1) shape.insert(shape.begin(), 1);
    ctx.set_output_shape(0, shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& /*ctx*/) const override { return Extract; }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    // Looking labels up in a fixed list gives one long row, in the order of the indices.
    if (ctx.SoleBatchAxis(1) == 0) return ctx.output(0).rank() - 1;
    return BatchAxisBeforeFeatures(ctx);
  }

 private:
  static absl::Status CheckIndices(const Tensor& indices, int64_t features) {
    for (const int64_t index : indices.values<int64_t>()) {
      if (index < 0 || index >= features) {
        return Invalid("index %d is outside [0, %d), the input's last axis", index, features);
      }
    }
    return absl::OkStatus();
  }

  static absl::Status Extract(RunContext& run) {
    const Tensor& x = run.input_tensor(0);
    const Tensor& indices = run.input_tensor(1);
    RETURN_IF_ERROR(CheckIndices(indices, x.dim(-1)));
    return TakeAlongAxis(x, SplitAt(x.shape(), x.rank() - 1), indices.values<int64_t>(),
                         run.output_tensor(0), run.parallel());
  }
};

// Puts the inputs' rows side by side, each truncated or zero-padded to its stated width.
class FeatureVectorizer final : public Operator {
 public:
  explicit FeatureVectorizer(std::vector<int64_t> widths) : widths_(std::move(widths)) {}

  DType OutputType(const NodeInfo&, int) const override { return DType::kFloat32; }

  absl::Status Infer(InferContext& ctx) const override {
    Shape shape = {kUnknown, 0};
    for (int i = 0; i < ctx.num_inputs(); ++i) {
      if (!ctx.has_input(i) || !FeatureTypes::kSet.contains(ctx.input(i).dtype)) {
        return Invalid("input %d must be %s", i, FeatureTypes::kSet.ToString());
      }
      const int64_t rows = ctx.input(i).rank() < 2 ? 1 : ctx.input(i).dim(0);
      if (SurelyDiffer(rows, shape[0])) {
        return Invalid("input %d must have %s like the others, but has %d", i,
                       Counted(shape[0], "row"), rows);
      }
      if (!IsKnown(shape[0])) shape[0] = rows;
      shape[1] = AddSizes(shape[1], widths_[i]);
    }
    ctx.set_output_shape(0, shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& /*ctx*/) const override {
    return [this](RunContext& run) {
      Tensor& y = run.output_tensor(0);
      std::ranges::fill(y.mutable_values<float>(), 0);
      float* column = y.mutable_data<float>();
      for (int i = 0; i < run.num_inputs(); column += widths_[i++]) {
        const int64_t width = run.input_tensor(i).size() / y.dim(0);
        for (int64_t row = 0; row < y.dim(0); ++row) {
          CopyAsFloats(run.input_tensor(i), row * width, std::min(width, widths_[i]),
                       column + row * y.dim(1));
        }
      }
      return absl::OkStatus();
    };
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    for (int i = 0; i < ctx.num_inputs(); ++i) {
      if (ctx.batch_axis(i) != 0 || ctx.input(i).rank() < 2) return std::nullopt;
    }
    return 0;
  }

 private:
  std::vector<int64_t> widths_;
};

OperatorOr MakeFeatureVectorizer(NodeReader& node) {
  std::vector<int64_t> widths = node.Ints("inputdimensions");
  RETURN_IF_ERROR(CheckLength("inputdimensions", widths.size(), node.num_inputs(), "input"));
  for (const int64_t width : widths) {
    if (width < 0)
      return Invalid("attribute \"inputdimensions\" must hold sizes, but holds %d", width);
  }
  return std::make_shared<FeatureVectorizer>(std::move(widths));
}

// The engine has no maps. The scores pass through, and the model's output carries the labels.
class ZipMap final : public Operator {
 public:
  explicit ZipMap(int64_t labels) : labels_(labels) {}

  absl::Status Infer(InferContext& ctx) const override {
    Shape shape = ctx.input(0).shape;
    if (shape.size() != 1 && shape.size() != 2) {
      return Invalid("the scores must have rank 1 or 2, but have rank %d", shape.size());
    }
    if (SurelyDiffer(shape.back(), labels_)) {
      return Invalid("there must be a score for each of the %s, but there are %d",
                     Counted(labels_, "class label"), shape.back());
    }
    shape.back() = labels_;
    ctx.set_output_shape(0, shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& /*ctx*/) const override { return Kernel::View(); }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    return BatchAxisBeforeFeatures(ctx);
  }

 private:
  int64_t labels_;
};

}  // namespace

void RegisterFeatureOps(OperatorRegistry& ops) {
  const auto add = [&](std::string_view name, OperatorOr (*make)(NodeReader&),
                       DTypeSet types = FeatureTypes::kSet, std::string_view note = {}) {
    ops.Add({.name = name,
             .domain = kMlDomain,
             .versions = {1},
             .types = types,
             .make = make,
             .note = note});
  };
  add("Scaler", MakeScaler);
  add("Imputer", MakeImputer);
  add("FeatureVectorizer", MakeFeatureVectorizer);
  add("Binarizer", [](NodeReader& node) -> OperatorOr {
    return std::make_shared<Binarizer>(node.Float("threshold"));
  });
  add("Normalizer", [](NodeReader& node) -> OperatorOr {
    return std::make_shared<Normalizer>(
        node.Choice<Norm>("norm", {{"MAX", Norm::kMax}, {"L1", Norm::kL1}, {"L2", Norm::kL2}}));
  });
  add(
      "ArrayFeatureExtractor",
      [](NodeReader&) -> OperatorOr { return std::make_shared<ArrayFeatureExtractor>(); },
      FeatureTypes::kSet | DTypeSet{DType::kString});
  add(
      "ZipMap",
      [](NodeReader& node) -> OperatorOr {
        ASSIGN_OR_RETURN(const Tensor labels,
                         ReadStringsOrInts(node, "classlabels_strings", "classlabels_int64s"));
        return std::make_shared<ZipMap>(labels.size());
      },
      {DType::kFloat32}, "Gives the scores as a tensor, in the order of the class labels.");
}

}  // namespace onnxd
