#include "server/http/routes/predictions.h"

#include <utf8_validity.h>

#include <algorithm>
#include <cmath>
#include <optional>

#include "absl/strings/match.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/common/json_writer.h"
#include "server/http/routes/infer_json.h"

namespace onnxd::rest {
namespace {

// skl2onnx's option output_class_labels adds this output, which lists the classes.
constexpr std::string_view kClassesOutput = "class_labels";

// The shape of one row's part of an output. [1] counts as a scalar, as regressors give [N,1].
Dims RowShape(const Tensor& tensor, int64_t rows) {
  Dims shape = tensor.shape();
  if (!shape.empty() && shape[0] == rows) shape = shape.subspan(1);
  return shape.size() == 1 && shape[0] == 1 ? Dims() : shape;
}

bool SameValue(const Tensor& a, int64_t i, const Tensor& b, int64_t j) {
  if (a.dtype() == DType::kString && b.dtype() == DType::kString) {
    return a.data<std::string>()[i] == b.data<std::string>()[j];
  }
  return IsInteger(a.dtype()) && IsInteger(b.dtype()) && a.IntAt(i) == b.IntAt(j);
}

// What the outputs mean. The numbers are positions among a run's outputs.
struct OutputRoles {
  // The outputs that have a part for each row.
  std::vector<size_t> per_row;
  // A classifier's scores, [N,C].
  std::optional<size_t> scores;
  // The class that the model itself chose.
  std::optional<size_t> label;
  // The model's own classes, one for each score, or null.
  Tensor classes;
  // The scores' label file, which takes precedence. It may be too short.
  std::span<const std::string> class_names;
  // Whether the model gives nothing but the above, so that a prediction is just a class.
  bool predicts_class = false;
};

std::span<const std::string> LabelFile(const ModelVersion& model, std::string_view output) {
  const std::vector<TensorConfig>& listed = model.config().outputs;
  const auto found = std::ranges::find(listed, output, &TensorConfig::name);
  return found == listed.end() ? std::span<const std::string>() : std::span(found->labels);
}

Tensor ZipMapLabels(const ModelVersion& model, std::string_view output) {
  const std::vector<ValueSpec>& specs = model.report.summary.outputs;
  const auto found = std::ranges::find(specs, output, &ValueSpec::name);
  return found == specs.end() ? Tensor() : found->class_labels;
}

OutputRoles RolesOf(const ModelVersion& model, const PredictedRows& run) {
  OutputRoles roles;
  std::vector<size_t> scores;
  std::vector<size_t> labels;
  std::optional<size_t> classes;
  for (size_t i = 0; i < run.outputs.size(); ++i) {
    const auto& [name, tensor, zip_map_labels] = run.outputs[i];
    const size_t rank = RowShape(tensor, run.rows).size();
    if (IsFloat(tensor.dtype())) {
      // A clustering's "scores" are distances, so other names do not count.
      const bool has_classes = !zip_map_labels.empty() || !LabelFile(model, name).empty() ||
                               absl::StrContainsIgnoreCase(name, "probabilit");
      if (has_classes && rank == 1 && tensor.size() > 0) scores.push_back(i);
    } else if (name == kClassesOutput && tensor.rank() == 1) {
      classes = i;
    } else if (rank == 0) {
      labels.push_back(i);
    }
    roles.per_row.push_back(i);
  }
  if (scores.size() != 1) return roles;
  const InferOutput& output = run.outputs[scores[0]];
  roles.scores = scores[0];
  roles.class_names = LabelFile(model, output.name);
  roles.classes = ZipMapLabels(model, output.name);
  if (classes && run.outputs[*classes].tensor.size() == output.tensor.dim(-1)) {
    roles.classes = run.outputs[*classes].tensor;
    std::erase(roles.per_row, *classes);
  }
  if (labels.size() == 1) roles.label = labels[0];
  roles.predicts_class =
      roles.label ? roles.per_row.size() == 2
                  : roles.per_row.size() == 1 && (roles.classes || !roles.class_names.empty());
  return roles;
}

class PredictionWriter {
 public:
  PredictionWriter(const ModelVersion& model, std::span<const PredictedRows> runs)
      : runs_(runs), roles_(RolesOf(model, runs[0])) {}

  absl::Status Check(bool one_row_a_run) const {
    for (const PredictedRows& run : runs_) {
      if (!std::ranges::equal(run.outputs, runs_[0].outputs, {}, &InferOutput::name,
                              &InferOutput::name)) {
        return Invalid("the model gives some outputs only for some rows; %s", kAdvice);
      }
      for (const size_t i : roles_.per_row) RETURN_IF_ERROR(CheckOutput(run, i, one_row_a_run));
    }
    return absl::OkStatus();
  }

  // An upper bound for the reply's size.
  int64_t MaxBytes() const {
    constexpr int64_t kFixedBytes = 64;
    constexpr int64_t kIndexBytes = 24;
    // The brackets and the comma of a list or an object.
    constexpr int64_t kListBytes = 3;
    int64_t bytes = kFixedBytes;
    int64_t longest_class = 0;
    for (int64_t column = 0; column < ClassCount(); ++column) {
      int64_t class_bytes = kIndexBytes;
      if (column < std::ssize(roles_.class_names)) {
        class_bytes += MaxJsonBytes(roles_.class_names[column]);
      } else if (roles_.classes.dtype() == DType::kString && column < roles_.classes.size()) {
        class_bytes += MaxJsonBytes(roles_.classes.data<std::string>()[column]);
      }
      bytes += class_bytes;
      longest_class = std::max(longest_class, class_bytes);
    }
    for (const PredictedRows& run : runs_) {
      bytes += run.rows * (kListBytes + (roles_.predicts_class ? longest_class : 0));
      for (const size_t i : roles_.per_row) {
        const InferOutput& output = run.outputs[i];
        int64_t own = MaxJsonBytes(output.tensor);
        int64_t lists = run.rows;
        for (const int64_t size : RowShape(output.tensor, run.rows)) {
          own = AddSizes(own, kListBytes * lists);
          lists *= size;
        }
        bytes = AddSizes(bytes, own);
        if (i == roles_.scores && !roles_.predicts_class) bytes = AddSizes(bytes, own);
        if (WritesObjects()) bytes = AddSizes(bytes, run.rows * MaxJsonBytes(output.name));
      }
    }
    return bytes;
  }

  std::string Write(int64_t max_bytes) {
    json_.Reserve(max_bytes);
    json_.BeginObject().Key("predictions").BeginArray();
    for (const PredictedRows& run : runs_) {
      for (int64_t row = 0; row < run.rows; ++row) WritePrediction(run, row);
    }
    json_.EndArray();
    if (!roles_.scores) return json_.EndObject().Take();
    json_.Key("probabilities").BeginArray();
    for (const PredictedRows& run : runs_) {
      for (int64_t row = 0; row < run.rows; ++row) WriteRow(run, *roles_.scores, row);
    }
    json_.EndArray();
    if (!roles_.classes && roles_.class_names.empty()) return json_.EndObject().Take();
    json_.Key("classes").BeginArray();
    for (int64_t column = 0; column < ClassCount(); ++column) WriteClass(column);
    return json_.EndArray().EndObject().Take();
  }

 private:
  static constexpr std::string_view kAdvice = "use /v2/models/NAME/infer";

  int64_t ClassCount() const {
    return roles_.scores ? runs_[0].outputs[*roles_.scores].tensor.dim(-1) : 0;
  }
  bool WritesObjects() const { return !roles_.predicts_class && roles_.per_row.size() != 1; }

  absl::Status CheckOutput(const PredictedRows& run, size_t index, bool one_row_a_run) const {
    const InferOutput& output = run.outputs[index];
    const Tensor& tensor = output.tensor;
    const bool has_rows = one_row_a_run || (tensor.rank() > 0 && tensor.dim(0) == run.rows);
    const bool fits_role = (index != roles_.scores || tensor.size() == run.rows * ClassCount()) &&
                           (index != roles_.label || tensor.size() == run.rows);
    if (!has_rows || !fits_role) {
      return Invalid("output %s is %s, which is not one prediction for each of %s; %s",
                     Quoted(output.name), tensor.TypeString(), Counted(run.rows, "row"), kAdvice);
    }
    if (tensor.dtype() != DType::kString) return absl::OkStatus();
    for (const std::string& text : tensor.values<std::string>()) {
      if (utf8_range::IsStructurallyValid(text)) continue;
      return Invalid("output %s is not UTF-8, so JSON cannot hold it; %s with binary data",
                     Quoted(output.name), kAdvice);
    }
    return absl::OkStatus();
  }

  void WritePrediction(const PredictedRows& run, int64_t row) {
    if (WritesObjects()) {
      json_.BeginObject();
      for (const size_t i : roles_.per_row) {
        json_.Key(run.outputs[i].name);
        WriteRow(run, i, row);
      }
      json_.EndObject();
    } else if (!roles_.predicts_class) {
      WriteRow(run, roles_.per_row[0], row);
    } else if (roles_.label && roles_.class_names.empty()) {
      WriteRow(run, *roles_.label, row);
    } else if (const std::optional<int64_t> column = PredictedColumn(run, row)) {
      WriteClass(*column);
    } else {
      json_.Raw("null");
    }
  }

  // The column of the model's own choice, which for an SVM need not have the highest score. Where
  // that is unknown, the column of the highest score. nullopt if a score is NaN.
  std::optional<int64_t> PredictedColumn(const PredictedRows& run, int64_t row) const {
    const int64_t count = ClassCount();
    for (int64_t i = 0; roles_.label && i < std::min(count, roles_.classes.size()); ++i) {
      if (SameValue(roles_.classes, i, run.outputs[*roles_.label].tensor, row)) return i;
    }
    const Tensor& scores = run.outputs[*roles_.scores].tensor;
    int64_t best = 0;
    for (int64_t i = 0; i < count; ++i) {
      const double score = scores.DoubleAt(row * count + i);
      if (std::isnan(score)) return std::nullopt;
      if (score > scores.DoubleAt(row * count + best)) best = i;
    }
    return best;
  }

  void WriteClass(int64_t column) {
    if (column < std::ssize(roles_.class_names)) {
      json_.String(roles_.class_names[column]);
    } else if (column < roles_.classes.size()) {
      WriteElement(roles_.classes, column, json_);
    } else {
      json_.Int(column);
    }
  }

  void WriteRow(const PredictedRows& run, size_t output, int64_t row) {
    const Tensor& tensor = run.outputs[output].tensor;
    int64_t next = tensor.size() / run.rows * row;
    WriteNested(tensor, RowShape(tensor, run.rows), next);
  }

  void WriteNested(const Tensor& tensor, Dims shape, int64_t& next) {
    if (!shape.empty()) {
      json_.BeginArray();
      for (int64_t i = 0; i < shape[0]; ++i) WriteNested(tensor, shape.subspan(1), next);
      json_.EndArray();
      return;
    }
    // KServe writes null too, and its client cannot parse NaN or Infinity.
    if (IsFloat(tensor.dtype()) && !std::isfinite(tensor.DoubleAt(next))) {
      json_.Raw("null");
    } else {
      WriteElement(tensor, next, json_);
    }
    ++next;
  }

  std::span<const PredictedRows> runs_;
  OutputRoles roles_;
  JsonWriter json_;
};

}  // namespace

absl::StatusOr<HttpResponse> EncodePredictions(const ModelVersion& model,
                                               std::span<const PredictedRows> runs,
                                               bool one_row_a_run) {
  PredictionWriter writer(model, runs);
  RETURN_IF_ERROR(writer.Check(one_row_a_run));
  const int64_t max_bytes = writer.MaxBytes();
  ASSIGN_OR_RETURN(Reservation memory, Reservation::Make(max_bytes));
  return HttpResponse{.body = writer.Write(max_bytes), .memory = std::move(memory)};
}

}  // namespace onnxd::rest
