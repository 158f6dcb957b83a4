#include "server/lifecycle/version_loader.h"

#include <utf8_validity.h>

#include <algorithm>
#include <vector>

#include "absl/strings/str_split.h"
#include "engine/base/text.h"
#include "server/config/config_file.h"
#include "server/config/validate.h"
#include "server/store/findings.h"
#include "server/store/manifest.h"

namespace onnxd {
namespace {

constexpr int64_t kMaxConfigBytes = 4 << 20;
// For all of a version's outputs together, which may all name one file.
constexpr int64_t kMaxLabelBytes = 128 << 20;

FileFindings ConfigFindings(const VersionRequest& request, std::vector<Finding>& list) {
  return {request.config_json ? "config" : kConfigFile, list};
}

// The default config if there is none, and nothing if it cannot be read.
std::optional<ServingConfig> ReadConfig(const VersionRequest& request, std::vector<Finding>& list) {
  FileFindings findings = ConfigFindings(request, list);
  // A model outside a repository is named by whoever starts the server.
  const std::string_view name = request.model.in_store ? request.model.name : std::string_view();
  if (request.config_json) {
    if (std::ssize(*request.config_json) > kMaxConfigBytes) {
      findings.Error("config-malformed",
                     absl::StrCat("it is larger than ", HumanBytes(kMaxConfigBytes)));
      return std::nullopt;
    }
    return ParseConfig(*request.config_json, ConfigSyntax::kJson, name, findings);
  }
  const Path folder = ConfigFolder(request.model, request.version);
  if (folder.empty()) return ServingConfig{};
  const absl::StatusOr<std::string> text = ReadFile(folder / kConfigFile, kMaxConfigBytes);
  if (text.ok()) return ParseConfig(*text, ConfigSyntax::kText, name, findings);
  findings.Error("config-malformed", text.status().message());
  return std::nullopt;
}

// Takes what the labels cost off `bytes_left`, and reads no further once that is below zero.
void ReadLabels(const VersionRequest& request, TensorConfig& output, int64_t& bytes_left,
                std::vector<Finding>& list) {
  FileFindings findings(output.label_filename, list);
  const auto afford = [&](int64_t bytes) {
    bytes_left -= bytes;
    if (bytes_left >= 0) return true;
    findings.Error("labels-unreadable",
                   absl::StrCat("the model's labels take more than ", HumanBytes(kMaxLabelBytes)));
    return false;
  };
  // A config that came with the load call has its labels where a config.pbtxt would.
  Path folder = ConfigFolder(request.model, request.version);
  if (folder.empty()) folder = request.model.folder;
  if (folder.empty()) folder = request.model.versions.at(request.version).folder;
  const Path file = folder / output.label_filename;
  std::error_code error;
  const uintmax_t size = std::filesystem::file_size(file, error);
  if (!error && !afford(static_cast<int64_t>(size))) return;
  const absl::StatusOr<std::string> text = ReadTextFile(file);
  if (!text.ok()) {
    findings.Error(
        "labels-unreadable",
        absl::StrCat("the labels of output ", Quoted(output.name), ": ", text.status().message()),
        absl::IsNotFound(text.status()) ? "The file belongs beside config.pbtxt" : "");
    return;
  }
  const std::string_view lines = absl::StripTrailingAsciiWhitespace(*text);
  // Each label costs a string, however short its line.
  const int64_t count = std::ranges::count(lines, '\n') + 1;
  if (!afford(count * int64_t{sizeof(std::string)})) return;
  if (lines.empty()) {
    findings.Warning("config-ignored", "the label file is empty", "Classes get no labels");
    return;
  }
  output.labels.reserve(count);
  for (const std::string_view line : absl::StrSplit(lines, '\n')) {
    const std::string_view label = output.labels.emplace_back(absl::StripAsciiWhitespace(line));
    if (utf8_range::IsStructurallyValid(label)) continue;
    findings.Error(
        "labels-unreadable",
        absl::StrFormat("line %d, %s, is not UTF-8", output.labels.size(), Quoted(label)),
        "Save the file as UTF-8");
    return;
  }
}

// Where the model is, or nothing if findings say why there is none to read.
std::optional<Path> ModelFile(const VersionRequest& request, const ServingConfig& config,
                              std::vector<Finding>& list) {
  const auto source = request.model.versions.find(request.version);
  absl::StatusOr<Path> file =
      source == request.model.versions.end()
          ? absl::NotFoundError(
                "the model has no version folder, such as 1/, that its policy takes")
          : FindModelFile(source->second, config.default_model_filename);
  if (!file.ok()) {
    // A model for another backend has no ONNX file, and that was said already.
    const bool explained = std::ranges::count(list, "unsupported-config", &Finding::code) > 0;
    if (!explained)
      FileFindings(kModelFile, list).Error("model-file-missing", file.status().message());
    return std::nullopt;
  }
  if (IsFile(source->second.folder / "mapping_config.json")) {
    FileFindings("mapping_config.json", list)
        .Warning("config-ignored", "OpenVINO Model Server's tensor names are not read",
                 "Clients must use the names in the graph");
  }
  return *std::move(file);
}

void Append(std::vector<Finding>& list, const std::vector<Finding>& more) {
  list.insert(list.end(), more.begin(), more.end());
}

}  // namespace

VersionLoader::VersionLoader(LoadOptions options, TrialRunner run)
    : options_(std::move(options)), run_(std::move(run)) {
  if (run_) return;
  run_ = [](const Model& model, std::span<const NamedValue> inputs, const RunOptions& options) {
    return model.Run(inputs, options);
  };
}

ModelVersion VersionLoader::Load(const VersionRequest& request) const {
  ModelVersion loaded{.name = request.model.name, .version = request.version};
  std::vector<Finding>& findings = loaded.report.findings;
  const auto source = request.model.versions.find(request.version);
  if (request.verify && source != request.model.versions.end()) {
    findings = FindDamage(source->second.folder);
    if (!findings.empty()) return loaded;
  }
  const std::optional<ServingConfig> config = ReadConfig(request, findings);
  if (config) loaded.config = *config;
  const std::optional<Path> file = ModelFile(request, loaded.config, findings);
  if (!file) return loaded;

  const Path& folder = source->second.folder;
  const bool samples = request.run_samples && !NumberedFiles(folder, kSamplePrefix, "").empty();
  LoadResult result = (request.serve || samples) && !HasErrors(findings)
                          ? onnxd::Load(*file, options_)
                          : LoadResult{.report = Check(*file, options_)};
  const std::vector<Finding> about_config = std::exchange(findings, {});
  loaded.report = std::move(result.report);
  const bool graph_is_known = !HasErrors(findings);
  Append(findings, about_config);
  if (config && graph_is_known) {
    FileFindings config_findings = ConfigFindings(request, findings);
    FitConfigToGraph(loaded.report.summary, loaded.config, config_findings);
  }
  int64_t label_bytes_left = kMaxLabelBytes;
  for (TensorConfig& output : loaded.config.outputs) {
    if (output.label_filename.empty() || label_bytes_left < 0) continue;
    ReadLabels(request, output, label_bytes_left, findings);
  }
  if (result.model == nullptr) return loaded;
  if (samples) Append(findings, CheckSamples(*result.model, folder, run_));
  if (HasErrors(findings) || !request.serve) return loaded;
  if (!samples) WarmUp(*result.model, run_);
  loaded.model = std::move(result.model);
  return loaded;
}

Path ConfigFolder(const ModelFolder& model, int64_t version) {
  const auto source = model.versions.find(version);
  if (source != model.versions.end() && source->second.loose_file.empty() &&
      IsFile(source->second.folder / kConfigFile)) {
    return source->second.folder;
  }
  return !model.folder.empty() && IsFile(model.folder / kConfigFile) ? model.folder : Path();
}

ServingConfig PeekConfig(const VersionRequest& request) {
  std::vector<Finding> ignored;
  return ReadConfig(request, ignored).value_or(ServingConfig{});
}

}  // namespace onnxd
