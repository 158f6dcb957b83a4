#include "server/cli/precision.h"

#include <algorithm>
#include <cmath>
#include <iostream>
#include <limits>

#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/cli/formats/value_files.h"
#include "server/cli/model_files.h"
#include "server/cli/output.h"
#include "server/servables/example/input_search.h"
#include "server/servables/graph/samples.h"
#include "server/servables/precision.h"
#include "server/store/findings.h"

namespace onnxd {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

double FloatError(const Tensor& exact, const Tensor& got) {
  double largest = 0;
  double gap = 0;
  for (int64_t i = 0; i < exact.size(); ++i) {
    const double a = exact.DoubleAt(i);
    const double b = got.DoubleAt(i);
    if (std::isfinite(a)) largest = std::max(largest, std::abs(a));
    if (a == b || (std::isnan(a) && std::isnan(b))) continue;
    if (!std::isfinite(a - b)) return kInfinity;
    gap = std::max(gap, std::abs(a - b));
  }
  return gap == 0 ? 0 : largest == 0 ? kInfinity : gap / largest;
}

double ErrorOf(const Value& exact, const Value& got) {
  if (!exact.is_tensor() || !got.is_tensor()) {
    if (exact.is_none() != got.is_none() || exact.items().size() != got.items().size()) {
      return kInfinity;
    }
    double worst = 0;
    for (size_t i = 0; i < exact.items().size(); ++i) {
      worst = std::max(worst, ErrorOf(exact.items()[i], got.items()[i]));
    }
    return worst;
  }
  const Tensor& a = exact.tensor();
  const Tensor& b = got.tensor();
  if (a.shape() != b.shape()) return kInfinity;
  if (ComparesWithTolerance(a.dtype())) return FloatError(a, b);
  if (Identical(a, b)) return 0;
  double different = 0;
  for (int64_t i = 0; i < a.size(); ++i) {
    if (!Identical(a.View({}, i), b.View({}, i))) ++different;
  }
  return different / static_cast<double>(a.size());
}

}  // namespace

Flag PrecisionFlag(std::optional<Precision>& precision, std::string help) {
  return ChoiceFlag("--precision", precision, std::move(help),
                    {{"float32", Precision::kFloat32}, {"bf16", Precision::kBFloat16}});
}

Precision UsablePrecision(Precision wanted) {
  if (CpuSupports(wanted)) return wanted;
  std::cerr << "onnxd: " << kNoBf16 << "\n";
  return Precision::kFloat32;
}

absl::StatusOr<PrecisionError> MeasurePrecisionError(const Model& model, const std::string& path,
                                                     LoadOptions options,
                                                     const std::vector<NamedValue>* given,
                                                     const std::vector<NamedValue>* made_up) {
  ASSIGN_OR_RETURN(const LocalGraph graph, GraphAt(path));
  options.precision = Precision::kFloat32;
  const LoadResult exact = Load(graph.file, options);
  if (exact.model == nullptr) return Invalid("in float32, %s", ErrorSummary(exact.report.findings));
  PrecisionError measured;
  for (const ValueSpec& spec : model.outputs()) {
    measured.outputs.push_back({spec.name, ComparesWithTolerance(spec.dtype)});
  }
  const auto compare = [&](std::span<const NamedValue> inputs) -> absl::Status {
    ASSIGN_OR_RETURN(const auto wanted, exact.model->Run(inputs));
    ASSIGN_OR_RETURN(const auto got, model.Run(inputs));
    for (size_t i = 0; i < measured.outputs.size(); ++i) {
      double& worst = measured.outputs[i].error;
      worst = std::max(worst, ErrorOf(wanted[i].value, got[i].value));
    }
    return absl::OkStatus();
  };
  if (given != nullptr) {
    measured.inputs = "the given inputs";
    RETURN_IF_ERROR(compare(*given));
  } else if (const auto samples = NumberedFiles(graph.samples_folder, kSamplePrefix, "");
             !graph.samples_folder.empty() && !samples.empty()) {
    measured.inputs = Counted(std::ssize(samples), "sample");
    for (const auto& [number, folder] : samples) {
      ASSIGN_OR_RETURN(const InputFolder sample, ReadInputFolder(folder, model.inputs()));
      RETURN_IF_ERROR(At(Printable(folder.filename().native()), compare(sample.inputs)));
    }
  } else {
    measured.inputs = "made-up inputs";
    ASSIGN_OR_RETURN(const auto inputs,
                     made_up != nullptr ? *made_up : MakeUpInputs(model, {.graph = graph.file}));
    RETURN_IF_ERROR(At("on made-up inputs", compare(inputs)));
  }
  return measured;
}

void PrintPrecisionError(const absl::StatusOr<PrecisionError>& measured) {
  if (!measured.ok()) {
    return PrintLine(absl::StrCat("\nThe error of bf16 could not be measured: ",
                                  Printable(measured.status().message())));
  }
  PrintLine(absl::StrCat("\nError of bf16 against float32, on ", measured->inputs, ":"));
  std::vector<std::vector<std::string>> rows;
  for (const auto& [name, is_float, error] : measured->outputs) {
    rows.push_back({"", name,
                    std::isinf(error)
                        ? "unbounded: its shape, its zeros or its non-finite values differ"
                        : absl::StrFormat("%.3g%% of %s", 100 * error,
                                          is_float ? "its largest value" : "its elements")});
  }
  PrintTable(rows);
}

void WritePrecisionError(const absl::StatusOr<PrecisionError>& measured, JsonWriter& json) {
  json.Key("precision_error").BeginObject();
  if (!measured.ok()) {
    json.Key("failure").String(measured.status().message()).EndObject();
    return;
  }
  json.Key("inputs").String(measured->inputs).Key("outputs").BeginObject();
  for (const OutputError& output : measured->outputs) {
    json.Key(output.name);
    std::isinf(output.error) ? json.Raw("null") : json.Double(output.error);
  }
  json.EndObject().EndObject();
}

}  // namespace onnxd
