#include "server/lifecycle/version_loader.h"

#include <algorithm>
#include <future>
#include <vector>

#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/config/config_file.h"
#include "server/config/task_files.h"
#include "server/lifecycle/member_lookup.h"
#include "server/lifecycle/residency.h"
#include "server/servables/transient_faults.h"
#include "server/store/findings.h"
#include "server/store/manifest.h"
#include "server/store/mirror.h"

namespace onnxd {
namespace {

constexpr int64_t kMaxConfigBytes = 4 << 20;
// A check does not run a model whose activations are larger.
constexpr int64_t kMaxTryOutBytes = 1 << 30;

// Both fields are empty if the version has no config.
struct ConfigLocation {
  Path folder;
  // Relative to the folder.
  std::string file;
};

absl::StatusOr<ConfigLocation> FindConfig(const ModelFolder& model, int64_t version,
                                          std::string_view config_name, UsedFiles& files) {
  std::vector<Path> folders;
  const auto source = model.versions.find(version);
  if (source != model.versions.end() && source->second.loose_file.empty()) {
    folders.push_back(source->second.folder);
  }
  if (!model.folder.empty()) folders.push_back(model.folder);
  std::vector<std::string> names;
  if (!config_name.empty()) names.push_back(absl::StrCat("configs/", config_name, ".pbtxt"));
  names.emplace_back(kConfigFile);
  for (const Path& folder : folders) {
    for (const std::string& name : names) {
      ASSIGN_OR_RETURN(const FileInfo info, files.Add(folder / name));
      if (info.is_file()) return ConfigLocation{folder, name};
    }
  }
  return ConfigLocation{};
}

struct VersionConfig {
  // The default config if the version has none, and nullopt if the config cannot be read.
  std::optional<ServingConfig> config;
  // The config's name in findings, and the folder of its label files.
  std::string name;
  Path folder;
};

VersionConfig ReadConfig(const VersionRequest& request, std::string_view config_name,
                         std::vector<Finding>& list, UsedFiles& files) {
  const ModelFolder& model = request.model;
  const absl::StatusOr<ConfigLocation> found =
      FindConfig(model, request.version, config_name, files);
  const ConfigLocation location = found.value_or(ConfigLocation{});
  VersionConfig read{.name = location.file, .folder = location.folder};
  if (read.name.empty()) read.name = kConfigFile;
  if (request.config_json) read.name = "config";
  // A config that came with the load call has its labels where a config.pbtxt would.
  if (read.folder.empty()) read.folder = model.folder;
  if (read.folder.empty() && model.versions.contains(request.version)) {
    read.folder = model.versions.at(request.version).folder;
  }

  FileFindings findings(read.name, list);
  // A model outside a repository is named by whoever starts the server.
  const std::string_view name = model.in_store ? model.name : std::string_view();
  if (!found.ok()) {
    findings.Fail("config-malformed", found.status());
  } else if (request.config_json && std::ssize(*request.config_json) > kMaxConfigBytes) {
    findings.Error("config-malformed",
                   absl::StrCat("it is larger than ", HumanBytes(kMaxConfigBytes)));
  } else if (request.config_json) {
    read.config = ParseConfig(*request.config_json, ConfigSyntax::kJson, name, findings);
  } else if (location.file.empty()) {
    read.config.emplace();
  } else if (auto text = ReadFile(location.folder / location.file, kMaxConfigBytes); text.ok()) {
    read.config = ParseConfig(*text, ConfigSyntax::kText, name, findings);
  } else {
    findings.Fail("config-malformed", text.status());
  }
  absl::StatusOr<TaskSettings> settings =
      ReadTaskSettings(TaskFiles(TaskFolders(model, request.version), files));
  if (!settings.ok()) {
    FileFindings(kTaskSettingsFile, list).Fail("config-malformed", settings.status());
  } else if (read.config) {
    read.config->settings = *std::move(settings);
  }
  return read;
}

// Misnumbered version folders are errors if the model has no other version.
void ReportMisnumbered(const ModelFolder& model, std::vector<Finding>& list) {
  constexpr std::string_view kMessage = "this folder is not a version";
  constexpr std::string_view kAdvice = "Rename it: versions start at 1, with no zero in front";
  constexpr size_t kShown = 10;
  for (size_t i = 0; i < std::min(model.misnumbered.size(), kShown); ++i) {
    FileFindings findings(model.misnumbered[i], list);
    if (model.versions.empty()) {
      findings.Error("model-file-missing", kMessage, kAdvice);
    } else {
      findings.Warning("version-not-served", kMessage, kAdvice);
    }
  }
}

// FindDamage, on another thread if there is anything to hash.
std::future<std::vector<Finding>> StartFindingDamage(const Path& folder, const RunControl& control,
                                                     UsedFiles& files) {
  files.Add(folder / kManifestFile).IgnoreError();
  const Manifest manifest = ReadManifest(folder).value_or(Manifest{});
  for (const auto& [path, hash] : manifest) files.Add(folder / path).IgnoreError();
  const std::launch when =
      manifest.empty() ? std::launch::deferred : std::launch::async | std::launch::deferred;
  return std::async(when, [folder, control] { return FindDamage(folder, control); });
}

}  // namespace

VersionLoader::VersionLoader(ServableOptions options, std::string config_name, Residency* residency,
                             std::function<Catalog*()> catalog)
    : options_(std::move(options)),
      config_name_(std::move(config_name)),
      residency_(residency),
      catalog_(std::move(catalog)) {}

LoadedVersion VersionLoader::Load(const VersionRequest& request) const {
  const auto source = request.model.versions.find(request.version);
  if (residency_ == nullptr || source == request.model.versions.end()) return LoadOnce(request);
  // An ensemble has no weights. It is never evicted, so no load waits for the requests that hold
  // it, which may themselves be waiting for that load.
  if (ReadEnsemble(request) != nullptr) return LoadOnce(request);
  const int64_t bytes =
      request.weight_bytes > 0 ? request.weight_bytes : SizeOf(source->second).bytes;
  LoadedVersion loaded;
  residency_->Load(bytes, request.held, request.control, [&] {
    loaded = LoadOnce(request);
    const std::vector<Finding>& findings = loaded.report.findings;
    return Residency::Attempt{loaded.servable,
                              HasMemoryShortage(findings) && AreTransient(findings)};
  });
  return loaded;
}

void VersionLoader::TryOut(
    const ModelFolder& model, const Report& checked, const RunControl& control,
    const std::function<void(const ModelVersion&, const VersionSource&)>& use) const {
  const VersionRequest request{.model = model, .version = 1, .verify = false, .control = control};
  if (checked.verdict() == Verdict::kRejected || !checked.task.name.empty()) return;
  if (checked.summary.activation_bytes > kMaxTryOutBytes || ReadEnsemble(request) != nullptr)
    return;
  const LoadedVersion loaded = Load(request);
  if (loaded.servable != nullptr) use(loaded, model.versions.at(1));
}

LoadedVersion VersionLoader::LoadOnce(const VersionRequest& request) const {
  LoadedVersion loaded;
  loaded.name = request.model.name;
  loaded.version = request.version;
  loaded.stats = request.stats != nullptr ? request.stats : std::make_shared<ModelStats>();
  LoadInto(request, loaded);

  std::vector<Finding>& findings = loaded.report.findings;
  if (const absl::Status stopped = request.control.Check(); !stopped.ok()) {
    // Findings made after a cancellation may be caused by the cancellation.
    loaded.servable = nullptr;
    findings.clear();
    FileFindings(kModelFile, findings).Error("load-cancelled", "the load was stopped");
  } else if (loaded.servable != nullptr && loaded.files.Changed()) {
    // The files changed during the load, so the result may mix two models, or differ from what was
    // verified.
    loaded.servable = nullptr;
    FileFindings(kModelFile, findings)
        .Error("store-unreadable", "the version's files changed while they were being read");
  }
  return loaded;
}

void VersionLoader::LoadInto(const VersionRequest& request, LoadedVersion& loaded) const {
  std::vector<Finding>& findings = loaded.report.findings;
  const auto hold = VerifyIfMirrored(request.model, request.version, request.control);
  if (!hold.ok()) return FileFindings(kModelFile, findings).Fail("store-unreadable", hold.status());
  VersionConfig read = ReadConfig(request, config_name_, findings, loaded.files);
  if (!request.report_everything && HasErrors(findings)) return;
  const auto source = request.model.versions.find(request.version);
  const bool verify = request.verify && source != request.model.versions.end();
  // Hashing may take longer than loading, and on demand a request waits for both.
  std::future<std::vector<Finding>> late_damage;
  if (verify && residency_ != nullptr) {
    late_damage = StartFindingDamage(source->second.folder, request.control, loaded.files);
  } else if (verify) {
    std::vector<Finding> damage = FindDamage(source->second.folder, request.control, &loaded.files);
    if (!damage.empty()) {
      findings = std::move(damage);
      return;
    }
  }
  ReportMisnumbered(request.model, findings);
  if (request.model.versions.empty() && !request.model.misnumbered.empty()) return;
  MemberLookup lookup(*this, catalog_ ? catalog_() : nullptr, request);
  std::vector<const MemberInfo*> members;
  if (read.config && read.config->ensemble) {
    members = (request.members != nullptr ? *request.members : lookup)
                  .Describe(*read.config->ensemble, loaded.files);
  }
  loaded.servable = LoadServable({.model = request.model,
                                  .version = request.version,
                                  .config = std::move(read.config),
                                  .config_name = read.name,
                                  .config_folder = read.folder,
                                  .run_samples = request.run_samples,
                                  .serve = request.serve,
                                  .stats = loaded.stats,
                                  .control = request.control,
                                  .members = members,
                                  .description = request.description},
                                 options_, loaded.report, loaded.files);
  if (!late_damage.valid()) return;
  if (std::vector<Finding> damage = late_damage.get(); !damage.empty()) {
    loaded.servable = nullptr;
    loaded.report = {.findings = std::move(damage)};
  }
}

absl::StatusOr<VersionPolicy> VersionLoader::ReadPolicy(const VersionRequest& request) const {
  std::vector<Finding> findings;
  UsedFiles files;
  const VersionConfig read = ReadConfig(request, config_name_, findings, files);
  if (read.config) return read.config->version_policy;
  const auto unreadable = std::ranges::find(findings, "store-unreadable", &Finding::code);
  if (unreadable != findings.end()) return absl::UnavailableError(unreadable->message);
  return VersionPolicy{};
}

std::shared_ptr<const EnsembleConfig> VersionLoader::ReadEnsemble(
    const VersionRequest& request) const {
  std::vector<Finding> findings;
  UsedFiles files;
  const VersionConfig read = ReadConfig(request, config_name_, findings, files);
  return read.config ? read.config->ensemble : nullptr;
}

Path ConfigFolder(const ModelFolder& model, int64_t version) {
  UsedFiles files;
  return FindConfig(model, version, "", files).value_or(ConfigLocation{}).folder;
}

ServingConfig PeekConfig(const VersionRequest& request) {
  std::vector<Finding> findings;
  UsedFiles files;
  return ReadConfig(request, "", findings, files).config.value_or(ServingConfig{});
}

}  // namespace onnxd
