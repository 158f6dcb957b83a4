// onnxd check and onnxd upload, which differ in whether the model is kept.
#include <spdlog/spdlog.h>

#include <algorithm>
#include <iostream>

#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/api/examples.h"
#include "server/cli/client.h"
#include "server/cli/commands/check_fix.h"
#include "server/cli/commands/commands.h"
#include "server/cli/output.h"
#include "server/cli/precision.h"
#include "server/lifecycle/repository_check.h"
#include "server/scheduler/scheduler.h"
#include "server/store/export_folder.h"
#include "server/store/names.h"

namespace onnxd {
namespace {

struct CheckSettings {
  std::string model;
  std::string name;
  std::string fix;
  std::vector<std::string> set;
  std::optional<Precision> precision;
  bool json = false;
  bool all = false;
  TrialFlags trial;
  ClientOptions client;
};

std::vector<Flag> CommonFlags(CheckSettings& s, std::string model_help) {
  return {
      {.names = "MODEL", .target = &s.model, .help = std::move(model_help), .required = true},
      JsonFlag(s.json),
      {.names = "--all", .target = &s.all, .help = "List every finding, however many are alike"}};
}

ReportView ViewOf(const CheckSettings& s, const Endpoint& endpoint) {
  ReportView view{.subject = s.model, .name = s.name, .endpoint = endpoint, .all_findings = s.all};
  if (!s.name.empty()) return view;
  view.name = DefaultModelName(s.model);
  view.upload_command = absl::StrCat(
      "onnxd upload ", ShellWord(s.model), " --name=", ShellWord(view.name),
      s.precision == Precision::kBFloat16 ? " --set precision=bf16" : "",
      s.client.server.empty() ? "" : absl::StrCat(" --server=", ShellWord(s.client.server)));
  return view;
}

// Uploads the model or, with no name, only has the server check it.
int SendToServer(const CheckSettings& s) {
  const absl::StatusOr<SettingChanges> changes = ParseSettingChanges(s.set);
  if (!changes.ok()) return Fail(changes.status(), kExitUsage, s.json);
  const absl::StatusOr<ModelFiles> files = CollectModelFiles(s.model, *changes);
  if (!files.ok()) return Fail(files.status(), kExitUsage, s.json);
  if (changes->file.empty()) MentionOtherGraphs(s.model);
  const auto client = Client::Create(s.client, Privilege::kAdmin);
  if (!client.ok()) return Fail(client.status(), kExitUsage, s.json);
  const absl::StatusOr<Client::Sent> sent = (*client)->Send(*files, s.name, s.trial);
  if (!sent.ok()) {
    const bool our_fault = absl::IsInvalidArgument(sent.status());
    return Fail(sent.status(), our_fault ? kExitUsage : kExitServerFailed, s.json);
  }
  return PrintResult(sent->result, ViewOf(s, sent->endpoint), s.json);
}

// The findings of all models, each with its model's name added to its place.
Report Combined(const CheckedRepository& repository) {
  Report all{.findings = repository.findings};
  for (const CheckedVersion& checked : repository.versions) {
    for (Finding finding : checked.report.findings) {
      finding.place = absl::StrCat("model ", Quoted(checked.name), ", ", finding.place);
      all.findings.push_back(std::move(finding));
    }
  }
  return all;
}

std::string RepositoryJson(const CheckedRepository& repository, const Report& all) {
  JsonWriter json;
  json.BeginObject().Key("verdict").String(VerdictName(all.verdict()));
  WriteFindings(ToProto(all.findings), json.Key("findings"));
  json.Key("models").BeginArray();
  for (const CheckedVersion& checked : repository.versions) {
    json.BeginObject().Key("name").String(checked.name).Key("version").Int(checked.version);
    WriteReportMembers(ToProto(checked.report), json);
    json.EndObject();
  }
  return json.EndArray().EndObject().Take();
}

std::string RepositoryText(const CheckedRepository& repository, const CheckSettings& s) {
  int64_t accepted = 0;
  std::string text = FindingsText(ToProto(repository.findings), s.all);
  for (const auto& [name, version, report] : repository.versions) {
    if (report.verdict() != Verdict::kRejected) ++accepted;
    const FindingProtos findings = ToProto(report.findings);
    absl::StrAppend(&text, Quoted(name), version == 0 ? "" : absl::StrCat(" version ", version),
                    " ", VerdictText(findings), ".\n", FindingsText(findings, s.all));
  }
  return absl::StrCat(Printable(s.model), ": ", accepted, " of ",
                      Counted(std::ssize(repository.versions), "model version"),
                      " can be served.\n\n", text);
}

ServableOptions CheckOptionsOf(const CheckSettings& s) {
  return {.load = {.precision = UsablePrecision(s.precision.value_or(Precision::kFloat32))}};
}

// Whether running the model for its example would double a check's time and memory, and show
// nothing new. It takes only floats, and the check has inferred its shapes for a batch of 1.
bool TrialIsWasted(const ModelSummary& model) {
  constexpr int64_t kLargeModelBytes = 64 << 20;
  const auto is_plain = [&](const ValueSpec& input) {
    if (input.optional) return true;
    if (input.kind != ValueKind::kTensor || input.dtype != DType::kFloat32) return false;
    return input.shape.size() >= 2 && IsKnown(Dims(input.shape).subspan(1)) &&
           (input.shape[0] != kUnknown || model.batching.rows_independent);
  };
  return model.parameter_bytes >= kLargeModelBytes && std::ranges::all_of(model.inputs, is_plain);
}

// The report, with an example if the model can be run here.
v1::UploadModelResponse WithExample(const Report& report, const ModelFolder& model,
                                    ServableOptions options) {
  v1::UploadModelResponse result;
  *result.mutable_report() = ToProto(report);
  // A model's folder may have a config, which can change the shapes that clients send.
  if (model.folder.empty() && report.verdict() != Verdict::kRejected &&
      TrialIsWasted(report.summary)) {
    *result.mutable_example() = GuessExample(result.report());
    result.mutable_example()->clear_problem();
    return result;
  }
  // What a load logs for a server would end up in the report.
  spdlog::set_level(spdlog::level::off);
  Scheduler scheduler({}, /*capacity=*/1);
  options.scheduler = &scheduler;
  options.warm_up = false;
  VersionLoader(options).TryOut(model, report, {},
                                [&](const ModelVersion& loaded, const VersionSource& source) {
                                  *result.mutable_example() = FindExample(loaded, source, {});
                                });
  return result;
}

// Prints the report and, for a model that runs in bf16, its error.
int PrintChecked(const CheckSettings& s, const v1::UploadModelResponse& result) {
  const ReportView view = ViewOf(s, {});
  const absl::StatusOr<LocalGraph> graph = GraphAt(s.model);
  if (!graph.ok()) return PrintResult(result, view, s.json);
  const LoadOptions load = {
      .precision = graph->precision.value_or(s.precision.value_or(Precision::kFloat32))};
  // The error explains a mismatch of the samples, so it is measured then too.
  const bool runs = std::ranges::all_of(result.report().findings(), [](const v1::Finding& finding) {
    return !IsError(finding) || finding.code() == "sample-mismatch";
  });
  if (load.precision == Precision::kFloat32 || !CpuSupports(load.precision) || !runs) {
    return PrintResult(result, view, s.json);
  }
  const LoadResult loaded = Load(graph->file, load);
  if (loaded.model == nullptr) return PrintResult(loaded.report, view, s.json);
  const auto error = MeasurePrecisionError(*loaded.model, s.model, load);
  if (s.json) {
    JsonWriter json;
    WriteResultMembers(result, view, json.BeginObject());
    WritePrecisionError(error, json);
    PrintLine(json.EndObject().text());
  } else {
    std::cout << ReportText(result, view);
    PrintPrecisionError(error);
  }
  return IsRejected(result.report()) ? kExitRefused : 0;
}

int CheckFolder(const CheckSettings& s) {
  const absl::StatusOr<CheckedRepository> repository =
      CheckRepository(s.model, VersionLoader(CheckOptionsOf(s)));
  if (!repository.ok()) return Fail(repository.status(), kExitRefused, s.json);
  if (repository->versions.empty() && HasTaskFiles(s.model).value_or(false)) {
    return Fail(Invalid("%s has no .onnx file. Export one with `optimum-cli export onnx --model %s "
                        "--task TASK OUTPUT`",
                        Quoted(s.model), ShellWord(s.model)),
                kExitUsage, s.json);
  }
  if (repository->versions.empty()) {
    return Fail(Invalid("%s holds no model; expected NAME/VERSION/model.onnx, VERSION/NAME.onnx or "
                        "an .onnx file",
                        Quoted(s.model)),
                kExitUsage, s.json);
  }
  const Report all = Combined(*repository);
  std::cout << (s.json ? RepositoryJson(*repository, all) + "\n" : RepositoryText(*repository, s));
  return all.verdict() == Verdict::kRejected ? kExitRefused : 0;
}

int RunCheck(const CheckSettings& s) {
  if (s.precision && !(s.client.server.empty() && s.fix.empty())) {
    return Fail(Invalid("--precision is for a local check, so leave --server and --fix out"),
                kExitUsage, s.json);
  }
  if (!s.fix.empty()) {
    if (s.client.server.empty()) return WriteRepairedCopy(s.model, s.fix, s.all, s.json);
    return Fail(Invalid("--fix works on a local file, so leave --server out"), kExitUsage, s.json);
  }
  if (!s.client.server.empty()) return SendToServer(s);
  if (IsRepository(s.model)) return CheckFolder(s);
  const absl::StatusOr<ModelFolder> model = ReadModelAt("", s.model);
  if (!model.ok()) return Fail(NoSuchFile(s.model), kExitUsage, s.json);
  const bool is_folder = IsFolder(s.model);
  MentionOtherGraphs(s.model);
  const ServableOptions options = CheckOptionsOf(s);
  const ModelVersion checked = VersionLoader(options).Load({.model = *model,
                                                            .version = 1,
                                                            .verify = is_folder,
                                                            .run_samples = is_folder,
                                                            .serve = false});
  return PrintChecked(s, WithExample(checked.report, *model, options));
}

int UploadModel(CheckSettings& s) {
  if (s.name.empty()) s.name = DefaultModelName(s.model);
  absl::Status status = CheckModelName(s.name);
  status.Update(s.trial.Check());
  return status.ok() ? SendToServer(s) : Fail(status, kExitUsage, s.json);
}

}  // namespace

Command CheckCommand() {
  const auto s = std::make_shared<CheckSettings>();
  s->client.server.clear();
  std::vector<Flag> flags = CommonFlags(*s, "An .onnx file, its folder, or a repository");
  flags.push_back(
      {"--fix", &s->fix, "Write a standard copy, with each warning's repair made", "FILE"});
  flags.push_back(PrecisionFlag(
      s->precision, "Check as a server with this --precision would, and give the error of bf16"));
  return {.name = "check",
          .summary = "Say whether a model runs, and what is wrong with it if not.",
          .details =
              R"(A model's folder also has its task files, config.pbtxt, labels and samples checked.
A model repository is checked model by model. Nothing is stored.
Exit codes: 0 accepted, 1 refused, 2 wrong usage, 3 the server failed.

Examples:
  onnxd check resnet.onnx
  onnxd check resnet.onnx --fix standard.onnx
  onnxd check /models --json
  onnxd check resnet.onnx --server models.example.com:8001)",
          .flags = WithClientFlags(std::move(flags), s->client),
          .run = [s] { return RunCheck(*s); }};
}

Command UploadCommand() {
  const auto s = std::make_shared<CheckSettings>();
  std::vector<Flag> flags = CommonFlags(*s, "An .onnx file, or its folder");
  flags.insert(flags.begin() + 1,
               {"--name", &s->name, "The name to serve it under; by default the file's", "NAME"});
  flags.insert(
      flags.begin() + 2,
      {"--set", &s->set, "Change a setting of onnxd.json, in the upload only", "KEY=VALUE"});
  s->trial.AddTo(flags);
  return {.name = "upload",
          .summary = "Send a model to a server, which checks, stores and serves it.",
          .details =
              R"(A file brings its external data. A folder also brings its tokenizer and other task
files, config.pbtxt, labels and test_data_set_N; the model is then refused unless it gives those
samples' outputs.
Exit codes: 0 accepted, 1 refused, 2 wrong usage, 3 the server failed.

Examples:
  onnxd upload resnet.onnx --name resnet
  onnxd upload resnet-v2.onnx --name resnet --canary 10
  onnxd upload e5-small-v2/ --set prompt="query: " --set file=onnx/model_quantized.onnx
  onnxd upload exports/bert/ --name bert --server models.example.com:8001 --tls)",
          .flags = WithClientFlags(std::move(flags), s->client),
          .run = [s] { return UploadModel(*s); }};
}

}  // namespace onnxd
