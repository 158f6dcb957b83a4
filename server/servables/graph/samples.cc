#include "server/servables/graph/samples.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "engine/base/memory.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/servables/graph/trial_run.h"
#include "server/store/findings.h"

namespace onnxd {
namespace {

constexpr auto kWarmUpTime = std::chrono::seconds(3);
constexpr int64_t kWarmUpElements = 64 << 20;
// The time limit for all the test data sets of an upload together.
constexpr auto kSampleTime = std::chrono::seconds(120);

bool IsHalf(DType type) { return type == DType::kFloat16 || type == DType::kBFloat16; }

std::string ElementText(const Tensor& tensor, int64_t index) {
  if (tensor.dtype() == DType::kString) return Quoted(tensor.data<std::string>()[index]);
  if (ComparesWithTolerance(tensor.dtype())) return absl::StrCat(tensor.DoubleAt(index));
  if (tensor.dtype() == DType::kUint64) return absl::StrCat(tensor.data<uint64_t>()[index]);
  if (IsInteger(tensor.dtype()) || tensor.dtype() == DType::kBool) {
    return absl::StrCat(tensor.IntAt(index));
  }
  const int64_t width = ElementSize(tensor.dtype());
  return "the bytes " +
         absl::BytesToHexString({tensor.data<char>() + index * width, static_cast<size_t>(width)});
}

// Floats are compared with rtol = 1e-3 and atol = 1e-4 * max|expected|; 16-bit floats with ten
// times both. In bf16, atol is 3e-2 * max|expected|.
absl::Status Compare(const Tensor& expected, const Tensor& got, Precision precision) {
  if (expected.dtype() != got.dtype() || expected.shape() != got.shape()) {
    return Invalid("expected %s, but the model gives %s", expected.TypeString(), got.TypeString());
  }
  if (Identical(expected, got)) return absl::OkStatus();
  const bool rounded = ComparesWithTolerance(expected.dtype());
  const double rtol = IsHalf(expected.dtype()) ? 1e-2 : 1e-3;
  double largest = 0;
  for (int64_t i = 0; rounded && i < expected.size(); ++i) {
    const double value = std::abs(expected.DoubleAt(i));
    if (std::isfinite(value)) largest = std::max(largest, value);
  }
  const double atol = largest * (precision == Precision::kBFloat16 ? 3e-2 : rtol / 10) + 1e-7;
  int64_t wrong = 0;
  int64_t worst = -1;
  double worst_gap = 0;
  for (int64_t i = 0; i < expected.size(); ++i) {
    double gap = 0;
    if (rounded) {
      const double a = expected.DoubleAt(i);
      const double b = got.DoubleAt(i);
      gap = std::abs(a - b);
      if (a == b || (std::isnan(a) && std::isnan(b)) ||
          (std::isfinite(gap) && gap <= rtol * std::abs(a) + atol)) {
        continue;
      }
    } else if (Identical(expected.View({}, i), got.View({}, i))) {
      continue;
    }
    if (++wrong == 1 || gap > worst_gap) std::tie(worst, worst_gap) = std::pair(i, gap);
  }
  if (wrong == 0) return absl::OkStatus();
  return Invalid("%d of %s differ; at element %d, expected %s but the model gives %s%s", wrong,
                 Counted(expected.size(), "element"), worst, ElementText(expected, worst),
                 ElementText(got, worst),
                 rounded ? absl::StrFormat(", a difference of %.3g", worst_gap) : "");
}

absl::Status Compare(const Value& expected, const Value& got, Precision precision) {
  if (expected.is_tensor() && got.is_tensor()) {
    return Compare(expected.tensor(), got.tensor(), precision);
  }
  if (expected.is_none() != got.is_none() || expected.items().size() != got.items().size()) {
    const auto kind = [](const Value& value) {
      return value.is_none()     ? "nothing"
             : value.is_tensor() ? value.tensor().TypeString()
                                 : Counted(std::ssize(value.items()), "item");
    };
    return Invalid("expected %s, but the model gives %s", kind(expected), kind(got));
  }
  for (size_t i = 0; i < expected.items().size(); ++i) {
    RETURN_IF_ERROR(
        At(absl::StrCat("item ", i), Compare(expected.items()[i], got.items()[i], precision)));
  }
  return absl::OkStatus();
}

// Like NumberedFiles, but returns listing errors. A missing folder is empty.
absl::StatusOr<std::map<int64_t, Path>> ListNumbered(const Path& folder, std::string_view prefix,
                                                     std::string_view suffix) {
  std::map<int64_t, Path> files;
  const absl::StatusOr<std::vector<std::string>> names = ListFolder(folder);
  if (absl::IsNotFound(names.status())) return files;
  RETURN_IF_ERROR(names.status());
  for (const std::string& name : *names) {
    std::string_view digits = name;
    uint32_t number = 0;
    if (absl::ConsumePrefix(&digits, prefix) && absl::ConsumeSuffix(&digits, suffix) &&
        absl::SimpleAtoi(digits, &number)) {
      files[number] = folder / name;
    }
  }
  return files;
}

absl::StatusOr<std::vector<NamedValue>> ReadValues(const Path& folder, std::string_view prefix,
                                                   std::span<const ValueSpec> specs) {
  ASSIGN_OR_RETURN(const auto files, ListNumbered(folder, prefix, ".pb"));
  std::vector<NamedValue> values;
  for (const auto& [number, file] : files) {
    ASSIGN_OR_RETURN(values.emplace_back(), ReadValueProto(file, specs, number));
  }
  return values;
}

RunControl WithTimeout(RunControl control, std::chrono::seconds time) {
  control.deadline = std::min(control.deadline, RunControl::Clock::now() + time);
  return control;
}

absl::Status CheckSample(const Model& model, Precision precision, const Path& folder,
                         const RunControl& control, Scheduler* scheduler, FileFindings& findings) {
  ASSIGN_OR_RETURN(const auto inputs, ReadValues(folder, "input_", model.inputs()));
  ASSIGN_OR_RETURN(const auto expected, ReadValues(folder, "output_", model.outputs()));
  ASSIGN_OR_RETURN(const auto outputs, RunTrial(model, inputs, control, scheduler));
  for (const NamedValue& wanted : expected) {
    const auto got = std::ranges::find(outputs, wanted.name, &NamedValue::name);
    if (got == outputs.end()) return Invalid("the model gave no output %s", Quoted(wanted.name));
    if (const absl::Status same = Compare(wanted.value, got->value, precision); !same.ok()) {
      constexpr std::string_view kBf16Advice =
          "The model ran in bf16. If it needs float32, upload it with --set precision=float32";
      findings.Error("sample-mismatch",
                     absl::StrCat("output ", Quoted(wanted.name), ": ", same.message()),
                     precision == Precision::kBFloat16 ? kBf16Advice : "");
    }
  }
  return absl::OkStatus();
}

}  // namespace

bool ComparesWithTolerance(DType type) {
  return type == DType::kFloat32 || type == DType::kFloat64 || IsHalf(type);
}

std::map<int64_t, Path> NumberedFiles(const Path& folder, std::string_view prefix,
                                      std::string_view suffix) {
  return ListNumbered(folder, prefix, suffix).value_or(std::map<int64_t, Path>());
}

absl::StatusOr<const ValueSpec*> SpecAt(std::span<const ValueSpec> specs, int64_t number) {
  int64_t position = 0;
  for (const bool has_default : {false, true}) {
    for (const ValueSpec& spec : specs) {
      if (spec.has_default == has_default && position++ == number) return &spec;
    }
  }
  return Invalid("this is number %d, counted from 0, but the model has only %d", number,
                 specs.size());
}

absl::StatusOr<NamedValue> ReadValueProto(const Path& file, std::span<const ValueSpec> specs,
                                          int64_t number) {
  const auto read = [&]() -> absl::StatusOr<NamedValue> {
    std::error_code error;
    const uintmax_t size = std::filesystem::file_size(file, error);
    ASSIGN_OR_RETURN(const Reservation reservation, Reservation::Make(error ? 0 : 2 * size));
    ASSIGN_OR_RETURN(const std::string bytes, ReadFile(file, INT32_MAX));
    if (absl::StatusOr<NamedValue> tensor = ParseTensorProto(bytes); tensor.ok()) {
      const auto named = std::ranges::find(specs, tensor->name, &ValueSpec::name);
      if (named != specs.end() && named->kind == ValueKind::kTensor) return tensor;
    }
    ASSIGN_OR_RETURN(const ValueSpec* spec, SpecAt(specs, number));
    ASSIGN_OR_RETURN(Value value, ParseValueProto(*spec, bytes));
    return NamedValue{spec->name, std::move(value)};
  };
  absl::StatusOr<NamedValue> value = read();
  RETURN_IF_ERROR(At(Printable(file.filename().native()), value.status()));
  return value;
}

absl::Status CompareOutput(const Tensor& expected, const Tensor& got) {
  return Compare(expected, got, Precision::kFloat32);
}

bool HasSamples(const Path& folder, std::vector<Finding>& findings) {
  const auto samples = ListNumbered(folder, kSamplePrefix, "");
  if (!samples.ok()) FileFindings(kSamplePrefix, findings).Fail("sample-failed", samples.status());
  return samples.ok() && !samples->empty();
}

std::vector<Finding> CheckSamples(const Model& model, Precision precision, const Path& folder,
                                  const RunControl& control, Scheduler* scheduler) {
  const RunControl limited = WithTimeout(control, kSampleTime);
  std::vector<Finding> all;
  const auto samples = ListNumbered(folder, kSamplePrefix, "");
  if (!samples.ok()) {
    FileFindings(kSamplePrefix, all).Fail("sample-failed", samples.status());
    return all;
  }
  for (const auto& [number, sample] : *samples) {
    FileFindings findings(sample.filename().native(), all);
    const absl::Status status = CheckSample(model, precision, sample, limited, scheduler, findings);
    if (!status.ok()) findings.Fail("sample-failed", status);
    if (!status.ok() && !limited.Check().ok()) break;
  }
  return all;
}

void WarmUp(const Model& model, const RunControl& control, Scheduler* scheduler) {
  std::vector<NamedValue> inputs;
  int64_t elements = 0;
  for (const ValueSpec& spec : model.inputs()) {
    if (spec.optional) continue;
    Shape shape = spec.shape;
    std::ranges::replace_if(shape, [](int64_t size) { return size < 0; }, 1);
    elements = AddSizes(elements, ElementCount(shape));
    if (spec.kind != ValueKind::kTensor || elements > kWarmUpElements) return;
    absl::StatusOr<Tensor> zeros = Tensor::Zeros(spec.dtype, shape);
    if (!zeros.ok()) return;
    inputs.push_back({spec.name, *std::move(zeros)});
  }
  RunTrial(model, inputs, WithTimeout(control, kWarmUpTime), scheduler).IgnoreError();
}

}  // namespace onnxd
