// onnxd pull: a model from a Hugging Face hub, to a server or into a folder.
#include <csignal>
#include <iostream>
#include <optional>

#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/cli/client.h"
#include "server/cli/commands/commands.h"
#include "server/cli/output.h"
#include "server/cli/progress.h"
#include "server/sources/hub_reference.h"
#include "server/sources/network_settings.h"
#include "server/sources/pull.h"
#include "server/store/names.h"

namespace onnxd {
namespace {

struct PullSettings {
  std::string model;
  std::string name;
  std::string file;
  std::string revision;
  std::string output_dir;
  std::vector<std::string> set;
  bool json = false;
  bool all = false;
  TrialFlags trial;
  ClientOptions client;
};

struct Request {
  Hub hub;
  HubReference source;
  std::string name;
  SettingChanges changes;
};

void Tell(std::string_view sentence) { std::cerr << Printable(sentence) << "\n"; }

// Flags outrank what a URL says.
absl::StatusOr<Request> ReadRequest(const PullSettings& s) {
  RETURN_IF_ERROR(s.trial.Check());
  Request request;
  ASSIGN_OR_RETURN(request.hub, Hub::FromEnvironment());
  ASSIGN_OR_RETURN(request.source, ParseHubReference(s.model, request.hub.endpoint()));
  if (!s.revision.empty()) request.source.revision = s.revision;
  if (request.source.revision.empty()) request.source.revision = "main";
  request.name = s.name.empty() ? request.source.name() : s.name;
  RETURN_IF_ERROR(CheckModelName(request.name));
  ASSIGN_OR_RETURN(request.changes, ParseSettingChanges(s.set));
  std::string& file = request.changes.file;
  if (!s.file.empty() && !file.empty()) return Invalid("give --file or --set file, but not both");
  if (file.empty()) file = s.file.empty() ? request.source.file : s.file;
  if (!file.empty()) RETURN_IF_ERROR(CleanRelativePath(file).status());
  return request;
}

// Null if the model is only to go into a folder. The server is asked now, so that a wrong address
// or token does not cost a download.
absl::StatusOr<std::unique_ptr<Client>> FindServer(const PullSettings& s) {
  ClientOptions options = s.client;
  if (options.server.empty() && !s.output_dir.empty() && !s.trial.any()) return nullptr;
  if (options.server.empty()) options.server = EnvironmentValue("ONNXD_SERVER");
  const bool named = !options.server.empty();
  if (!named) options.server = ClientOptions().server;
  ASSIGN_OR_RETURN(std::unique_ptr<Client> client, Client::Create(options, Privilege::kAdmin));
  v1::ListModelsResponse models;
  absl::Status status = client->Call(v1::ListModelsRequest(), models);
  if (status.ok()) return client;
  if (named || s.trial.any()) return status;
  if (!absl::IsUnavailable(status)) {
    return At(absl::StrCat("the server at ", options.server, " (--output-dir does without it)"),
              status);
  }
  Tell(absl::StrCat("No server answers at ", options.server, ", so the model goes into a folder."));
  return nullptr;
}

// Where a download waits for its upload. It is the same each time, so that a pull can be resumed.
absl::StatusOr<Path> CacheFolder(const HubReference& source) {
  Path cache = EnvironmentValue("XDG_CACHE_HOME");
  if (cache.empty()) {
    const Path home = EnvironmentValue("HOME");
    if (home.empty()) return Invalid("set HOME or XDG_CACHE_HOME, or give --output-dir");
    cache = home / ".cache";
  }
  return cache / "onnxd" / "pull" / PercentEncode(source.repository);
}

absl::Status Download(const Hub& hub, const PullPlan& plan, PullFolder& folder) {
  std::optional<Progress> bar;
  std::string shown;
  return CarryOutPull(hub, plan, folder, [&](const std::string& name, int64_t done, int64_t total) {
    if (name != shown) bar.emplace(total, name, "verifying " + name);
    shown = name;
    bar->Show(done);
  });
}

void PrintFolder(const Request& request, const PullPlan& plan, const PullFolder& folder,
                 bool as_json) {
  const std::string path = folder.path();
  if (!as_json) {
    PrintLine(absl::StrCat(Printable(path), " has ", Counted(std::ssize(folder.files()), "file"),
                           ". To serve it, start `onnxd serve` and run:\n  onnxd upload ",
                           ShellWord(Printable(path)), " --name=", ShellWord(request.name)));
    return;
  }
  JsonWriter json;
  json.BeginObject().Key("folder").String(path).Key("commit").String(plan.snapshot.commit);
  json.Key("files").BeginArray();
  for (const std::string& file : folder.files()) json.String(file);
  PrintLine(json.EndArray().EndObject().text());
}

int UploadFolder(const PullSettings& s, const Request& request, const Path& folder,
                 Client& client) {
  const absl::StatusOr<ModelFiles> files = CollectModelFiles(folder);
  if (!files.ok()) return Fail(files.status(), kExitRefused, s.json);
  const absl::StatusOr<Client::Sent> sent = client.Send(*files, request.name, s.trial);
  if (!sent.ok()) return FailCall(sent.status(), s.json);
  return PrintResult(sent->result,
                     {.subject = request.source.repository,
                      .name = request.name,
                      .endpoint = sent->endpoint,
                      .all_findings = s.all},
                     s.json);
}

int FailPull(const Request& request, const absl::Status& status, bool json) {
  const bool refused = absl::IsInvalidArgument(status) || absl::IsNotFound(status);
  const auto& [repository, revision, file] = request.source;
  return Fail(
      At(revision == "main" ? repository : absl::StrCat(repository, " at ", revision), status),
      refused ? kExitRefused : kExitServerFailed, json);
}

int Pull(const PullSettings& s) {
  const absl::StatusOr<Request> request = ReadRequest(s);
  if (!request.ok()) return Fail(request.status(), kExitUsage, s.json);
  const absl::StatusOr<std::unique_ptr<Client>> client = FindServer(s);
  if (!client.ok()) {
    const bool our_fault = absl::IsInvalidArgument(client.status());
    return Fail(client.status(), our_fault ? kExitUsage : kExitServerFailed, s.json);
  }
  const bool temporary = *client != nullptr && s.output_dir.empty();
  const absl::StatusOr<Path> path =
      temporary ? CacheFolder(request->source)
                : Path(s.output_dir.empty() ? "./" + request->name : s.output_dir);
  if (!path.ok()) return Fail(path.status(), kExitUsage, s.json);

  std::signal(SIGPIPE, SIG_IGN);
  const HubReference& source = request->source;
  const absl::StatusOr<PullPlan> plan =
      PlanPull(request->hub, source.repository, source.revision, request->changes);
  if (!plan.ok()) return FailPull(*request, plan.status(), s.json);
  absl::StatusOr<PullFolder> folder = PullFolder::Open(*path);
  if (!folder.ok()) return Fail(folder.status(), kExitUsage, s.json);
  Tell(absl::StrCat("Pulling ", source.repository, " at commit ", plan->snapshot.commit, "."));
  for (const std::string& note : plan->notes) Tell(note);

  const absl::Status status = Download(request->hub, *plan, *folder);
  if (status.ok() && *client == nullptr) {
    PrintFolder(*request, *plan, *folder, s.json);
    return 0;
  }
  const int code =
      status.ok() ? UploadFolder(s, *request, *path, **client) : FailPull(*request, status, s.json);
  if (code != 0) {
    Tell(absl::StrCat("What was downloaded stays in ", path->native(), " for the next pull."));
  } else if (temporary) {
    RemoveTree(*path);
  }
  return code;
}

}  // namespace

Command PullCommand() {
  const auto s = std::make_shared<PullSettings>();
  s->client.server.clear();
  std::vector<Flag> flags = WithClientFlags(
      {{.names = "ORG/REPO",
        .target = &s->model,
        .help = "The model, or its URL",
        .required = true},
       {"--name", &s->name, "The name to serve it under; by default REPO", "NAME"},
       {"--file", &s->file, "The graph to take, such as onnx/model_quantized.onnx", "FILE"},
       {"--revision", &s->revision, "A branch, tag or commit; by default main", "REV"},
       {"--set", &s->set, "Change a setting of onnxd.json", "KEY=VALUE"},
       {"--output-dir", &s->output_dir, "Fill this folder, and upload only with --server", "DIR"},
       JsonFlag(s->json),
       {.names = "--all", .target = &s->all, .help = "List every finding, however many are alike"}},
      s->client);
  s->trial.AddTo(flags);
  std::ranges::find(flags, "--server", &Flag::names)->help =
      "The server's gRPC port; by default ONNXD_SERVER, or 127.0.0.1:8001";
  return {
      .name = "pull",
      .summary = "Download a model from the Hugging Face hub, and serve it.",
      .details =
          R"(Only the files that are used are downloaded, and each is verified by its hash. A pull that
was cut off goes on where it stopped. If no server is named and none answers, it fills ./NAME.
HF_TOKEN is the token for private and gated models, and HF_ENDPOINT names another hub.
Exit codes: 0 done, 1 missing or refused, 2 wrong usage, 3 the hub or the server failed.

Examples:
  onnxd pull Xenova/all-MiniLM-L6-v2
  onnxd pull Xenova/all-MiniLM-L6-v2 --file onnx/model_quantized.onnx --name small
  onnxd pull Xenova/all-MiniLM-L6-v2 --output-dir minilm)",
      .flags = std::move(flags),
      .run = [s] { return Pull(*s); }};
}

}  // namespace onnxd
