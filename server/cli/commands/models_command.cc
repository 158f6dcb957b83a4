// The subcommands that make one small call: models, promote, rollback and delete.
#include <functional>
#include <iostream>

#include "absl/strings/str_join.h"
#include "absl/time/time.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/api/proto_json.h"
#include "server/api/trial_report.h"
#include "server/cli/client.h"
#include "server/cli/commands/commands.h"
#include "server/cli/output.h"

namespace onnxd {
namespace {

struct ModelsSettings {
  std::string name;
  int64_t version = 0;
  bool unpin = false;
  bool every_version = false;
  bool json = false;
  ClientOptions client;
};

// The reason of a version that is ready, but not in memory.
constexpr std::string_view kOnDemand = "on demand";

using Action = absl::Status (*)(Client&, const ModelsSettings&);

int Call(const ModelsSettings& s, Privilege needed, Action action) {
  const auto client = Client::Create(s.client, needed);
  if (!client.ok()) return Fail(client.status(), kExitUsage, s.json);
  const absl::Status status = action(**client, s);
  return status.ok() ? 0 : FailCall(status, s.json);
}

std::string NoteOn(const v1::ModelVersion& model) {
  std::vector<std::string> notes;
  if (model.active()) notes.emplace_back("active");
  if (model.pinned()) notes.emplace_back("pinned");
  if (model.has_trial()) notes.push_back(TrialName(model.trial()));
  if (model.reason() == kOnDemand) notes.emplace_back(kOnDemand);
  if (!model.findings().empty()) notes.push_back(VerdictText(model.findings()));
  if (notes.empty()) notes.push_back(model.reason());
  return absl::StrJoin(notes, ", ");
}

// Prints nothing if the server is too old to have examples, or the version has just gone.
void PrintCalls(Client& client, const v1::ModelVersion& model) {
  v1::GetExampleRequest request;
  request.set_name(model.name());
  v1::GetExampleResponse found;
  if (!client.Call(request, found).ok()) return;
  const Snippets snippets =
      MakeSnippets(model.name(), 0, found.example(), client.EndpointAt(found.http_port()));
  std::cout << SnippetsText(snippets, found.example(), /*all=*/true);
}

absl::Status List(Client& client, const ModelsSettings& s) {
  constexpr size_t kHashDigits = 12;
  v1::ListModelsRequest request;
  request.set_name(s.name);
  v1::ListModelsResponse response;
  RETURN_IF_ERROR(client.Call(request, response));
  if (s.json || response.models().empty()) {
    PrintLine(s.json ? ToJson(response) : "There are no models. `onnxd upload MODEL` adds one.");
    return absl::OkStatus();
  }
  std::vector<std::vector<std::string>> rows = {
      {"NAME", "VERSION", "STATE", "SIZE", "WRITTEN (UTC)", "SHA-256", "NOTE"}};
  for (const v1::ModelVersion& model : response.models()) {
    const absl::Time written = absl::FromUnixSeconds(model.modified());
    rows.push_back(
        {model.name(), model.version() == 0 ? "-" : absl::StrCat(model.version()), model.state(),
         HumanBytes(model.bytes()),
         model.modified() == 0 ? "-" : absl::FormatTime("%F %R", written, absl::UTCTimeZone()),
         model.sha256().empty() ? "-" : model.sha256().substr(0, kHashDigits), NoteOn(model)});
  }
  PrintTable(rows);
  // Warnings are listed only for a model that was named.
  for (const v1::ModelVersion& model : response.models()) {
    if (model.has_trial() && !s.name.empty()) {
      PrintLine(absl::StrCat("\nVersion ", model.version(), " is a ", TrialName(model.trial()),
                             ". On this replica:\n", TrialText(model.trial())));
    }
    const bool failed = !model.reason().empty() && model.reason() != kOnDemand;
    if (model.findings().empty() || (!failed && s.name.empty())) continue;
    PrintLine(absl::StrCat("\n", Quoted(model.name()), " version ", model.version(), ":\n",
                           absl::StripSuffix(FindingsText(model.findings(), false), "\n")));
  }
  // A listing loads no model.
  for (const v1::ModelVersion& model : response.models()) {
    if (!s.name.empty() && model.active() && model.reason() != kOnDemand) PrintCalls(client, model);
  }
  return absl::OkStatus();
}

absl::Status Rollback(Client& client, const ModelsSettings& s) {
  v1::RollbackModelRequest request;
  request.set_name(s.name);
  request.set_version(s.version);
  request.set_unpin(s.unpin);
  v1::RollbackModelResponse response;
  RETURN_IF_ERROR(client.Call(request, response));
  // Older servers leave these fields out.
  response.set_name(s.name);
  response.set_pinned(!s.unpin);
  const std::string pinned = absl::StrCat(", until the next upload or `onnxd rollback ",
                                          ShellWord(Printable(s.name)), " --unpin`.");
  PrintLine(s.json ? ToJson(response)
                   : absl::StrCat(Quoted(s.name), " serves version ", response.version(),
                                  s.unpin ? ", and is not pinned." : pinned));
  return absl::OkStatus();
}

absl::Status Promote(Client& client, const ModelsSettings& s) {
  v1::PromoteModelRequest request;
  request.set_name(s.name);
  v1::PromoteModelResponse response;
  RETURN_IF_ERROR(client.Call(request, response));
  PrintLine(s.json ? ToJson(response)
                   : absl::StrCat(Quoted(s.name), " serves version ", response.version(), "."));
  return absl::OkStatus();
}

absl::Status Delete(Client& client, const ModelsSettings& s) {
  v1::DeleteModelRequest request;
  request.set_name(s.name);
  request.set_version(s.version);
  v1::DeleteModelResponse response;
  RETURN_IF_ERROR(client.Call(request, response));
  // Older servers leave the name out.
  response.set_name(s.name);
  PrintLine(s.json ? ToJson(response)
                   : absl::StrCat("Deleted version", response.versions_size() == 1 ? " " : "s ",
                                  absl::StrJoin(response.versions(), ", "), " of ", Quoted(s.name),
                                  "."));
  return absl::OkStatus();
}

Flag NameFlag(ModelsSettings& s) {
  return {.names = "NAME", .target = &s.name, .help = "The model", .required = true};
}

Flag VersionFlag(ModelsSettings& s, std::string names, std::string help) {
  return {.names = std::move(names),
          .target = &s.version,
          .help = std::move(help),
          .value_name = "N",
          .min = 1};
}

constexpr std::string_view kExitCodes =
    "Exit codes: 0 done, 1 refused, 2 wrong usage, 3 the server failed.";

Command ModelsCommand() {
  const auto s = std::make_shared<ModelsSettings>();
  return {.name = "models",
          .summary = "List a server's models and their versions.",
          .details = absl::StrCat("A version that did not load is listed with its findings.\n"
                                  "With a NAME, it also prints calls that the model accepts.\n",
                                  kExitCodes),
          .flags = WithClientFlags(
              {{.names = "NAME", .target = &s->name, .help = "Only this model"}, JsonFlag(s->json)},
              s->client),
          .run = [s] { return Call(*s, Privilege::kAdmin, List); }};
}

Command PromoteCommand() {
  const auto s = std::make_shared<ModelsSettings>();
  return {.name = "promote",
          .summary = "Give a canary or a shadow all of a model's requests.",
          .details = absl::StrCat("`onnxd rollback` ends the trial the other way.\n", kExitCodes),
          .flags = WithClientFlags({NameFlag(*s), JsonFlag(s->json)}, s->client),
          .run = [s] { return Call(*s, Privilege::kAdmin, Promote); }};
}

Command RollbackCommand() {
  const auto s = std::make_shared<ModelsSettings>();
  return {.name = "rollback",
          .summary = "Serve an earlier version of a model.",
          .details = absl::StrCat(
              "The version stays pinned, across restarts, until the next upload.\nWith a canary or "
              "a shadow, it ends that and keeps the active version.\n",
              kExitCodes, R"(

Examples:
  onnxd rollback resnet
  onnxd rollback resnet --to 3
  onnxd rollback resnet --unpin)"),
          .flags = WithClientFlags(
              {NameFlag(*s),
               VersionFlag(*s, "--to,--version", "This version, not the one before the active one"),
               {.names = "--unpin", .target = &s->unpin, .help = "Go back to the newest version"},
               JsonFlag(s->json)},
              s->client),
          .run = [s] {
            if (!s->unpin || s->version == 0) return Call(*s, Privilege::kAdmin, Rollback);
            return Fail(Invalid("give --to or --unpin, but not both"), kExitUsage, s->json);
          }};
}

Command DeleteCommand() {
  const auto s = std::make_shared<ModelsSettings>();
  return {.name = "delete",
          .summary = "Remove a model, or one version, from a server's store.",
          .details = absl::StrCat(
              "This cannot be undone. The version numbers are not used again.\n", kExitCodes, R"(

Examples:
  onnxd delete resnet --version 3
  onnxd delete resnet --all)"),
          .flags = WithClientFlags(
              {NameFlag(*s),
               VersionFlag(*s, "--version", "Remove this version"),
               {.names = "--all", .target = &s->every_version, .help = "Remove every version"},
               JsonFlag(s->json)},
              s->client),
          .run = [s] {
            if (s->every_version == (s->version == 0)) return Call(*s, Privilege::kAdmin, Delete);
            return Fail(Invalid("give either --version N or --all"), kExitUsage, s->json);
          }};
}

}  // namespace

std::vector<Command> AdminCommands() {
  return {ModelsCommand(), PromoteCommand(), RollbackCommand(), DeleteCommand()};
}

}  // namespace onnxd
