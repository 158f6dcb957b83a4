#include "server/config/validate.h"

#include <algorithm>
#include <span>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "engine/base/text.h"
#include "server/config/config_file.h"

namespace onnxd {
namespace {

std::string ListText(Dims sizes) {
  return sizes.empty() ? "[ ]" : absl::StrCat("[ ", absl::StrJoin(sizes, ", "), " ]");
}

// Whether a tensor of one shape can be seen as the other, whatever its dynamic dimensions are.
bool SameElements(Dims a, Dims b) {
  const auto runs = [](Dims shape) {
    Shape products = {1};
    for (const int64_t size : shape) {
      if (size < 0) {
        products.push_back(1);
      } else {
        products.back() = MultiplySizes(products.back(), size);
      }
    }
    return products;
  };
  return runs(a) == runs(b);
}

// Fits the inputs, or the outputs.
class ListFitter {
 public:
  ListFitter(std::string_view side, std::span<const ValueSpec> specs, const ServingConfig& config,
             FileFindings& findings)
      : side_(side),
        specs_(specs),
        batched_(config.max_batch_size > 0),
        from_file_(config.from_file),
        findings_(findings) {}

  void Fit(std::vector<TensorConfig>& tensors) {
    absl::flat_hash_map<std::string_view, const ValueSpec*> by_name;
    for (const ValueSpec& spec : specs_) by_name[spec.name] = &spec;
    absl::flat_hash_set<std::string> listed;
    for (TensorConfig& tensor : tensors) {
      const auto spec = by_name.find(tensor.name);
      if (!listed.insert(tensor.name).second) {
        findings_.Error("config-malformed", absl::StrCat(Place(tensor.name), " is listed twice"));
      } else if (spec == by_name.end()) {
        ReportUnknown(tensor.name);
      } else {
        FitTensor(*spec->second, tensor);
      }
    }
    if (side_ == "output" && !tensors.empty()) return;
    for (const ValueSpec& spec : specs_) {
      if (!spec.has_default && !listed.contains(spec.name)) tensors.push_back(FromGraph(spec));
    }
  }

 private:
  std::string Place(std::string_view name) const { return absl::StrCat(side_, " ", Quoted(name)); }

  Shape GraphDims(const ValueSpec& spec) const {
    return {spec.shape.begin() + (batched_ && !spec.shape.empty() ? 1 : 0), spec.shape.end()};
  }

  TensorConfig FromGraph(const ValueSpec& spec) const {
    TensorConfig tensor{.name = spec.name,
                        .dtype = spec.dtype,
                        .dims = spec.has_rank ? GraphDims(spec) : Shape{-1},
                        .any_rank = !spec.has_rank,
                        .optional = spec.optional && side_ == "input"};
    // Triton has no empty dims, and its clients expect [1] in their place.
    if (from_file_ && tensor.dims.empty()) {
      tensor.dims = {1};
      tensor.reshape.emplace();
    }
    return tensor;
  }

  std::string Line(const ValueSpec& spec) const {
    const TensorConfig tensor = FromGraph(spec);
    return absl::StrCat(
        "{ name: ", Quoted(tensor.name), " data_type: ", ConfigTypeName(tensor.dtype),
        " dims: ", ListText(tensor.dims), tensor.reshape ? " reshape: { shape: [ ] }" : "", " }");
  }

  void ReportUnknown(std::string_view name) {
    constexpr size_t kShown = 12;
    std::vector<std::string> lines;
    for (const ValueSpec& spec : specs_) {
      if (!spec.has_default && lines.size() < kShown) lines.push_back(Line(spec));
    }
    findings_.Error("config-mismatch", absl::StrCat("the model has no ", Place(name)),
                    absl::StrCat("Write: ", side_, " [ ", absl::StrJoin(lines, ", "), " ]"));
  }

  void FitTensor(const ValueSpec& spec, TensorConfig& tensor) {
    std::vector<std::string> flaws;
    if (tensor.dtype != DType::kUndefined && tensor.dtype != spec.dtype) {
      flaws.push_back(absl::StrCat("data_type is ", ConfigTypeName(tensor.dtype)));
    }
    tensor.dtype = spec.dtype;
    if (tensor.optional && !spec.optional) flaws.emplace_back("it is marked optional");
    tensor.optional = tensor.optional || spec.has_default;
    if (std::string flaw = FitShape(spec, tensor); !flaw.empty()) flaws.push_back(std::move(flaw));
    if (flaws.empty()) return;
    findings_.Error(
        "config-mismatch",
        absl::StrFormat("%s: %s, but the model has %s%s", Place(tensor.name),
                        absl::StrJoin(flaws, " and "),
                        tensor.optional && !spec.optional ? "a required " : "", spec.TypeString()),
        absl::StrCat("Write: ", side_, " [ ", Line(spec), " ]"));
  }

  // Returns a description of the mismatch, or an empty string if the shape fits.
  std::string FitShape(const ValueSpec& spec, TensorConfig& tensor) const {
    if (tensor.any_rank) {
      TensorConfig whole = FromGraph(spec);
      tensor.dims = std::move(whole.dims);
      tensor.any_rank = whole.any_rank;
      tensor.reshape = std::move(whole.reshape);
      return {};
    }
    const Shape graph = GraphDims(spec);
    if (spec.has_rank && graph.empty() && !tensor.reshape && tensor.dims == Shape{1}) {
      tensor.reshape.emplace();
    }
    Shape& inner = tensor.reshape ? *tensor.reshape : tensor.dims;
    std::string said =
        absl::StrCat("dims is ", ListText(tensor.dims),
                     tensor.reshape ? absl::StrCat(" with reshape ", ListText(inner)) : "",
                     batched_ ? " after the batch axis" : "");
    const auto below_dynamic = [](int64_t size) { return size < -1; };
    if (std::ranges::any_of(tensor.dims, below_dynamic) ||
        std::ranges::any_of(inner, below_dynamic) || !SameElements(tensor.dims, inner)) {
      return said;
    }
    if (!spec.has_rank) return {};
    if (!std::ranges::equal(inner, graph, std::not_fn(SurelyDiffer))) return said;
    // Clients are better served by the graph's fixed size than by the file's -1.
    for (size_t axis = 0; axis < inner.size() && !tensor.reshape; ++axis) {
      if (inner[axis] < 0) inner[axis] = graph[axis];
    }
    return {};
  }

  std::string_view side_;
  std::span<const ValueSpec> specs_;
  bool batched_;
  bool from_file_;
  FileFindings& findings_;
};

// The first tensor that clients see and that has no batch axis, if there is one.
const ValueSpec* WithoutBatchAxis(const ModelSummary& graph, const ServingConfig& config) {
  const auto lacks = [&](const ValueSpec& spec) {
    if (!spec.has_rank) return false;
    return spec.shape.empty() ||
           (spec.shape[0] >= 0 && (spec.shape[0] != 1 || config.max_batch_size != 1));
  };
  for (const ValueSpec& spec : graph.inputs) {
    if (!spec.has_default && lacks(spec)) return &spec;
  }
  for (const ValueSpec& spec : graph.outputs) {
    const bool shown = config.outputs.empty() ||
                       std::ranges::count(config.outputs, spec.name, &TensorConfig::name);
    if (shown && lacks(spec)) return &spec;
  }
  return nullptr;
}

}  // namespace

void FitConfigToGraph(const ModelSummary& graph, ServingConfig& config, FileFindings& findings) {
  const ValueSpec* fixed = config.max_batch_size > 0 ? WithoutBatchAxis(graph, config) : nullptr;
  if (fixed != nullptr) {
    findings.Error(
        "config-mismatch",
        absl::StrFormat("max_batch_size is %d, but %s is %s, whose first dimension is fixed",
                        config.max_batch_size, Quoted(fixed->name), fixed->TypeString()),
        "Write: max_batch_size: 0");
    // The lines that are suggested next then agree with this advice.
    config.max_batch_size = 0;
  }
  ListFitter("input", graph.inputs, config, findings).Fit(config.inputs);
  ListFitter("output", graph.outputs, config, findings).Fit(config.outputs);
}

void CheckColumns(const ServingConfig& config, std::vector<Finding>& findings) {
  const int64_t count = std::ssize(config.settings.columns);
  if (count == 0) return;
  const auto refuse = [&](std::string_view mismatch, std::string_view advice) {
    FileFindings(kTaskSettingsFile, findings)
        .Error("config-mismatch", absl::StrCat("\"columns\" ", mismatch), advice);
  };
  const int64_t required = std::ranges::count(config.inputs, false, &TensorConfig::optional);
  if (required != 1) {
    return refuse(absl::StrCat("is for one [N,F] input, but the model has ", required, " inputs"),
                  "Remove it: columns are matched with the inputs by name");
  }
  const TensorConfig& input = *std::ranges::find(config.inputs, false, &TensorConfig::optional);
  if (input.any_rank) return;
  Shape shape = input.reshape.value_or(input.dims);
  if (config.max_batch_size > 0) shape.insert(shape.begin(), kUnknown);
  const std::string found = absl::StrCat("input ", Quoted(input.name), " is ", ShapeString(shape));
  if (shape.size() != 2) {
    refuse(absl::StrCat("is for an [N,F] input, but ", found), "Remove it");
  } else if (SurelyDiffer(shape[1], count)) {
    refuse(
        absl::StrCat("has ", Counted(count, "name"), ", but ", found),
        absl::StrCat("List ", Counted(shape[1], "name"), ", in the order of the input's values"));
  }
}

}  // namespace onnxd
