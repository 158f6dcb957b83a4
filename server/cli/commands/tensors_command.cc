// onnxd tensors: the constants of a model, whether or not the model runs.
#include <cmath>
#include <iostream>
#include <limits>

#include "absl/strings/str_cat.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "engine/inspect.h"
#include "server/cli/commands/commands.h"
#include "server/cli/formats/npy.h"
#include "server/cli/formats/npz.h"
#include "server/cli/model_files.h"
#include "server/cli/output.h"
#include "server/http/routes/infer_json.h"
#include "server/store/findings.h"

namespace onnxd {
namespace {

struct TensorsSettings {
  std::string model;
  std::string name;
  std::string output;
  bool all = false;
  bool json = false;
};

constexpr int64_t kValuesShown = 200;

// A complex tensor as its real and imaginary parts, on a last axis of 2.
Tensor AsReal(const Tensor& tensor) {
  if (tensor.dtype() != DType::kComplex64 && tensor.dtype() != DType::kComplex128) return tensor;
  Shape shape = tensor.shape();
  shape.push_back(2);
  return Tensor::Borrow(tensor.dtype() == DType::kComplex64 ? DType::kFloat32 : DType::kFloat64,
                        shape, tensor.data());
}

struct Statistics {
  // The elements that hold the least and the greatest finite value; -1 if there is none.
  int64_t least = -1;
  int64_t greatest = -1;
  int64_t nans = 0;
  int64_t infinities = 0;
};

template <typename Read>
Statistics Gather(int64_t count, Read read) {
  Statistics found;
  decltype(read(0)) least = {};
  decltype(read(0)) greatest = {};
  for (int64_t i = 0; i < count; ++i) {
    const auto value = read(i);
    if (!std::isfinite(static_cast<double>(value))) {
      ++(std::isnan(static_cast<double>(value)) ? found.nans : found.infinities);
      continue;
    }
    if (found.least < 0 || value < least) std::tie(least, found.least) = std::pair(value, i);
    if (found.greatest < 0 || value > greatest)
      std::tie(greatest, found.greatest) = std::pair(value, i);
  }
  return found;
}

Statistics StatisticsOf(const Tensor& values) {
  const int64_t count = values.size();
  if (values.dtype() == DType::kString) return {};
  if (values.dtype() == DType::kFloat32)
    return Gather(count, [&](int64_t i) { return values.data<float>()[i]; });
  if (values.dtype() == DType::kUint64)
    return Gather(count, [&](int64_t i) { return values.data<uint64_t>()[i]; });
  if (IsFloat(values.dtype())) return Gather(count, [&](int64_t i) { return values.DoubleAt(i); });
  return Gather(count, [&](int64_t i) { return values.IntAt(i); });
}

std::string ElementText(const Tensor& values, int64_t index) {
  JsonWriter json;
  WriteElement(values, index, json);
  return json.Take();
}

// Prints one line for each vector along the last axis, or for each string.
void PrintValues(const Tensor& values, bool all) {
  const int64_t shown = all ? values.size() : std::min(values.size(), kValuesShown);
  const int64_t per_line =
      values.rank() == 0 || values.dtype() == DType::kString ? 1 : values.dim(-1);
  for (int64_t i = 0; i < shown; ++i) {
    std::cout << ElementText(values, i) << ((i + 1) % per_line == 0 || i + 1 == shown ? "\n" : " ");
  }
  if (shown < values.size())
    PrintLine(absl::StrCat("... and ", values.size() - shown, " more, which --all prints"));
}

class Listing {
 public:
  explicit Listing(const TensorsSettings& settings) : s_(settings) {
    json_.BeginObject().Key("tensors").BeginArray();
  }

  void Add(const StoredConstant& constant) {
    if (!s_.name.empty() && constant.name != s_.name && Printable(constant.name) != s_.name) return;
    ++matches_;
    findings_.insert(findings_.end(), constant.findings.begin(), constant.findings.end());
    const absl::StatusOr<Tensor> common = InCommonType(constant.tensor);
    status_.Update(common.status());
    const Tensor tensor = common.value_or(Tensor());
    const Tensor values = AsReal(tensor);
    s_.json ? AddJson(constant, values) : AddRow(constant, values);
    if (!tensor) return;
    if (!s_.name.empty() || s_.output.ends_with(".npy")) named_.push_back(tensor);
    if (s_.output.ends_with(".npz")) status_.Update(archive_.Add(constant.name, tensor));
  }

  int Finish() {
    if (matches_ == 0 && !s_.name.empty()) {
      return Fail(
          Invalid("the model has no constant %s; leave the name out to list them", Quoted(s_.name)),
          kExitUsage, s_.json);
    }
    if (!s_.output.empty()) status_.Update(Export());
    if (!status_.ok()) return Fail(status_, kExitRefused, s_.json);
    if (s_.json) {
      WriteFindings(ToProto(findings_), json_.EndArray().Key("findings"));
      PrintLine(json_.EndObject().text());
    } else {
      PrintTable(rows_);
      for (const Tensor& tensor : s_.output.empty() ? named_ : std::vector<Tensor>()) {
        PrintLine("");
        PrintValues(AsReal(tensor), s_.all);
      }
      if (!findings_.empty()) std::cout << "\n" << FindingsText(ToProto(findings_), s_.all);
    }
    return HasErrors(findings_) ? kExitRefused : 0;
  }

 private:
  void AddRow(const StoredConstant& constant, const Tensor& values) {
    if (!values)
      return rows_.push_back(
          {constant.name, "unreadable", "", constant.field, "", "", "", constant.path});
    const auto [least, greatest, nans, infinities] = StatisticsOf(values);
    rows_.push_back(
        {constant.name, std::string(DTypeName(constant.tensor.dtype())),
         ShapeString(constant.tensor.shape()), constant.field.empty() ? "-" : constant.field,
         least < 0 ? "-" : ElementText(values, least) + " to " + ElementText(values, greatest),
         absl::StrCat(nans), absl::StrCat(infinities), constant.path});
  }

  void AddJson(const StoredConstant& constant, const Tensor& values) {
    json_.BeginObject().Key("name").String(constant.name).Key("path").String(constant.path);
    json_.Key("field").String(constant.field).Key("readable").Bool(static_cast<bool>(values));
    if (values) {
      const auto [least, greatest, nans, infinities] = StatisticsOf(values);
      json_.Key("type")
          .String(DTypeName(constant.tensor.dtype()))
          .Key("shape")
          .Ints(constant.tensor.shape());
      if (least >= 0) {
        WriteElement(values, least, json_.Key("min"));
        WriteElement(values, greatest, json_.Key("max"));
      }
      json_.Key("nan").Int(nans).Key("inf").Int(infinities);
    }
    if (values && !s_.name.empty() && s_.output.empty()) {
      json_.Key("values").BeginArray();
      for (int64_t i = 0; i < values.size(); ++i) WriteElement(values, i, json_);
      json_.EndArray();
    }
    json_.EndObject();
  }

  absl::Status Export() const {
    if (s_.output.ends_with(".npz")) return archive_.Save(s_.output);
    if (named_.size() != 1) {
      return Invalid(
          "an .npy file holds one tensor, but %d can be read; name one, or write an .npz%s",
          named_.size(), HasErrors(findings_) ? ". " + ErrorSummary(findings_) : "");
    }
    ASSIGN_OR_RETURN(const std::string bytes, SerializeNpy(named_[0]));
    return WriteFile(s_.output, bytes);
  }

  const TensorsSettings& s_;
  int64_t matches_ = 0;
  std::vector<std::vector<std::string>> rows_ = {
      {"NAME", "TYPE", "SHAPE", "FIELD", "RANGE", "NAN", "INF", "WHERE"}};
  JsonWriter json_;
  std::vector<Tensor> named_;
  NpzArchive archive_;
  std::vector<Finding> findings_;
  absl::Status status_;
};

int ListTensors(const TensorsSettings& s) {
  if (!IsFile(s.model)) return Fail(NoSuchFile(s.model), kExitUsage, s.json);
  if (!s.output.empty() && !s.output.ends_with(".npy") && !s.output.ends_with(".npz")) {
    return Fail(Invalid("--output must end in .npy or .npz, but is %s", Quoted(s.output)),
                kExitUsage, s.json);
  }
  Listing listing(s);
  const std::vector<Finding> faults =
      ForEachConstant(s.model, {}, [&](const StoredConstant& constant) { listing.Add(constant); });
  if (faults.empty()) return listing.Finish();
  return PrintResult(Report{.findings = faults}, {.subject = s.model}, s.json);
}

}  // namespace

Command TensorsCommand() {
  const auto s = std::make_shared<TensorsSettings>();
  return {
      .name = "tensors",
      .summary = "List, print or export the constants of a model, even of one that is refused.",
      .details =
          R"(The range leaves NaN and infinity out. Types that NumPy lacks are exported as float32,
int8 or uint8, which hold them exactly, and strings as bytes.
Exit codes: 0 all were read, 1 some could not be, 2 wrong usage.

Examples:
  onnxd tensors resnet.onnx
  onnxd tensors resnet.onnx class_names
  onnxd tensors resnet.onnx fc.weight --output weight.npy
  onnxd tensors resnet.onnx --output weights.npz)",
      .flags = {{.names = "MODEL", .target = &s->model, .help = "An .onnx file", .required = true},
                {"NAME", &s->name, "The constant to print or export; by default all are listed"},
                {"--output,-o", &s->output, "Export to an .npy file, or to an .npz of several",
                 "FILE"},
                {"--all", &s->all, "Print every value and every finding, however many"},
                JsonFlag(s->json)},
      .run = [s] { return ListTensors(*s); }};
}

}  // namespace onnxd
