#include "server/sources/pull.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "engine/model.h"
#include "server/config/task_file_names.h"
#include "server/sources/hub_reference.h"
#include "server/store/graph_choice.h"
#include "server/store/manifest.h"

namespace onnxd {
namespace {

// "onnx/" for "onnx/model.onnx".
std::string FolderOf(const std::string& path) { return path.substr(0, path.rfind('/') + 1); }

// A repository's files as a graph sees them: those beside it, and then those at the top.
struct FilesAround {
  // Empty if there is no such file.
  std::string PathOf(std::string_view name) const {
    for (std::string path : {absl::StrCat(folder, name), std::string(name)}) {
      if (snapshot.files.contains(path)) return path;
    }
    return "";
  }
  bool operator()(std::string_view name) const { return !PathOf(name).empty(); }

  // Empty if there is no such file.
  absl::StatusOr<std::string> Read(std::string_view name) const {
    const std::string path = PathOf(name);
    if (path.empty()) return "";
    absl::StatusOr<std::string> content = hub.Read(snapshot.files.at(path));
    RETURN_IF_ERROR(At(Quoted(path), content.status()));
    return content;
  }

  void AddTo(PullPlan& plan, const std::vector<std::string>& names) const {
    for (const std::string& name : names) {
      plan.task_files.emplace(PathOf(name), snapshot.files.at(PathOf(name)));
    }
  }

  const Hub& hub;
  const HubSnapshot& snapshot;
  std::string folder;
};

// Whether `config`, a config.json, names an architecture that ends in `suffix`.
bool HasArchitecture(std::string config, std::string_view suffix) {
  const absl::StatusOr<JsonTree> tree = ParseJsonFile(std::move(config));
  if (!tree.ok()) return false;
  const auto* names = tree->root.Optional<JsonValue::Array>("architectures").value_or(nullptr);
  return names != nullptr && std::ranges::any_of(*names, [&](const JsonValue& value) {
           const auto* name = value.As<std::string>();
           return name != nullptr && name->ends_with(suffix);
         });
}

absl::Status NoGraph(const FilesAround& files) {
  const std::string& repository = files.snapshot.repository;
  // Optimum cannot infer a cross-encoder's task, and may take it for an embedding model.
  const bool classifies =
      HasArchitecture(files.Read("config.json").value_or(""), "ForSequenceClassification");
  const std::string_view flags =
      classifies ? " --task text-classification --library-name transformers" : "";
  const std::string folder = "./" + HubReference{repository}.name();
  return Invalid(
      "there is no ONNX file. Export one with `pip install \"optimum-onnx[onnxruntime]\"` and "
      "`optimum-cli export onnx --model %s%s %s`, and then run `onnxd upload %s`",
      repository, flags, folder, folder);
}

// The repository that this one was converted from, or nothing.
std::string BaseModelOf(const HubSnapshot& snapshot) {
  std::vector<std::string_view> bases;
  for (std::string_view tag : snapshot.tags) {
    if (absl::ConsumePrefix(&tag, "base_model:quantized:")) bases.push_back(tag);
  }
  return bases.size() == 1 && IsRepositoryName(bases[0]) ? std::string(bases[0]) : "";
}

// The hub tags any repository with ONNX files as a conversion of its base model, even a classifier
// that was trained from an embedding model. Pooling would turn that one into the wrong task.
bool HasTaskHead(const std::string& config) {
  return HasArchitecture(config, "Classification") ||
         HasArchitecture(config, "ForQuestionAnswering");
}

absl::Status AddBaseModelFiles(const FilesAround& own, PullPlan& plan) {
  const std::string base = BaseModelOf(own.snapshot);
  if (base.empty() || !(own("tokenizer.json") || own("vocab.txt"))) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::string config, own.Read("config.json"));
  if (HasTaskHead(config)) return absl::OkStatus();

  const absl::Status status = [&]() -> absl::Status {
    ASSIGN_OR_RETURN(const HubSnapshot snapshot, own.hub.List(base, "main"));
    const FilesAround files{own.hub, snapshot};
    if (!files(kModulesFile)) return absl::OkStatus();
    ASSIGN_OR_RETURN(const std::string modules, files.Read(kModulesFile));
    own.AddTo(plan, SentenceFileNames(modules, own));
    files.AddTo(plan, SentenceFileNames(modules, files));
    plan.notes.push_back(absl::StrCat(
        "Taking the sentence-transformers files, which say how to pool, from its base model ", base,
        "."));
    return absl::OkStatus();
  }();
  if (!absl::IsNotFound(status) && !absl::IsPermissionDenied(status)) {
    return At("its base model " + base, status);
  }
  plan.notes.push_back(absl::StrCat("Its base model ", base,
                                    " may say how to pool, but cannot be read: ", status.message(),
                                    ". For an embedding model, --set pooling=MODE says it."));
  return absl::OkStatus();
}

// Sets the plan's graph and settings.
absl::Status Choose(const Hub& hub, SettingChanges changes, PullPlan& plan) {
  std::vector<std::string> paths;
  for (const auto& [path, file] : plan.snapshot.files) paths.push_back(path);
  if (OtherGraphs(paths, "").empty()) return NoGraph({hub, plan.snapshot, ""});

  const bool at_top = plan.snapshot.files.contains(kGraphSettingFile);
  const FilesAround files{hub, plan.snapshot, at_top ? "" : absl::StrCat(kGraphFolder, "/")};
  ASSIGN_OR_RETURN(const std::string settings, files.Read(kGraphSettingFile));
  if (changes.file.empty()) changes.file = GraphSettingIn(settings);
  std::string genai_config;
  if (changes.file.empty() && !plan.snapshot.files.contains(kModelFile)) {
    ASSIGN_OR_RETURN(genai_config, (FilesAround{hub, plan.snapshot}.Read(kGenAiConfigFile)));
  }
  ASSIGN_OR_RETURN(plan.graph, ChooseGraph(paths, changes.file, std::move(genai_config)));
  if (!changes.file.empty()) {
    changes.file = plan.graph;
  } else if (const std::string others = OtherGraphs(paths, plan.graph); !others.empty()) {
    plan.notes.push_back(absl::StrCat("Taking ", Quoted(plan.graph), ". It also has ", others,
                                      ". --file PATH takes one of those."));
  }
  if (settings.empty() && changes.file.empty() && changes.values.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(plan.settings, ApplySettingChanges(settings.empty() ? "{}" : settings, changes));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<PullPlan> PlanPull(const Hub& hub, const std::string& repository,
                                  const std::string& revision, SettingChanges changes) {
  PullPlan plan;
  ASSIGN_OR_RETURN(plan.snapshot, hub.List(repository, revision));
  RETURN_IF_ERROR(Choose(hub, std::move(changes), plan));
  const FilesAround files{hub, plan.snapshot, FolderOf(plan.graph)};
  ASSIGN_OR_RETURN(std::string modules, files.Read(kModulesFile));
  files.AddTo(plan, NetworkFileNames(files));
  files.AddTo(plan, SentenceFileNames(std::move(modules), files));
  if (!files(kModulesFile)) RETURN_IF_ERROR(AddBaseModelFiles(files, plan));
  return plan;
}

absl::Status CarryOutPull(const Hub& hub, const PullPlan& plan, PullFolder& folder,
                          PullProgress progress) {
  const auto download = [&](const std::string& name, const HubFile& file) {
    const auto show = [&](int64_t done) { progress(name, done, file.bytes); };
    return At(Quoted(name), folder.Download(name, hub, file, show));
  };
  // The graph comes after them, so that an unfinished folder is not a model with the wrong task.
  for (const auto& [name, file] : plan.task_files) RETURN_IF_ERROR(download(name, file));
  if (!plan.settings.empty()) {
    RETURN_IF_ERROR(folder.Write(std::string(kGraphSettingFile), plan.settings));
  }
  const auto& files = plan.snapshot.files;
  const auto download_graph = [&](const std::string& graph) -> absl::Status {
    RETURN_IF_ERROR(download(graph, files.at(graph)));
    for (const std::string& location : ExternalFiles(folder.path() / graph)) {
      const auto data = files.find(FolderOf(graph) + location);
      if (data == files.end()) {
        return Invalid("%s keeps its data in %s, which the repository does not have", Quoted(graph),
                       Quoted(location));
      }
      RETURN_IF_ERROR(download(data->first, data->second));
    }
    return absl::OkStatus();
  };
  const auto exists = [&](std::string_view path) { return files.contains(path); };
  for (const auto& [path, name] : CompanionsOf(plan.graph, exists).names()) {
    RETURN_IF_ERROR(download_graph(path));
  }
  RETURN_IF_ERROR(download_graph(plan.graph));
  return folder.Finish();
}

}  // namespace onnxd
