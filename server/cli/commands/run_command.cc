// onnxd run: a model on files, with no server.
#include "engine/base/text.h"
#include "server/cli/commands/commands.h"
#include "server/cli/formats/value_files.h"
#include "server/cli/local_model.h"
#include "server/cli/output.h"

namespace onnxd {
namespace {

struct RunSettings {
  LocalModelOptions model;
  std::string input_dir;
  std::string output_dir;
  std::string format;
};

std::string TypeOf(const Value& value) {
  if (value.is_tensor()) return value.tensor().TypeString();
  return value.is_none() ? "nothing" : Counted(std::ssize(value.items()), "tensor");
}

void PrintOutputs(const Report& report, std::span<const NamedValue> outputs,
                  std::span<const Path> files, bool as_json) {
  std::vector<std::vector<std::string>> rows;
  for (size_t i = 0; i < outputs.size(); ++i) {
    rows.push_back({files[i].native(), outputs[i].name, TypeOf(outputs[i].value)});
  }
  if (!as_json) return PrintTable(rows);
  JsonWriter json;
  WriteReportMembers(ToProto(report), json.BeginObject());
  json.Key("outputs").BeginArray();
  for (const std::vector<std::string>& row : rows) {
    json.BeginObject().Key("file").String(row[0]).Key("name").String(row[1]);
    json.Key("type").String(row[2]).EndObject();
  }
  PrintLine(json.EndArray().EndObject().text());
}

int RunOnFiles(const RunSettings& s) {
  const bool json = s.model.json;
  const LocalModel local = LoadLocalModel(s.model);
  if (local.model == nullptr) return local.exit_code;
  const Model& model = *local.model;
  const absl::StatusOr<InputFolder> read =
      s.input_dir.empty() ? InputFolder{} : ReadInputFolder(s.input_dir, model.inputs());
  if (!read.ok()) return Fail(read.status(), kExitUsage, json);
  const absl::StatusOr<std::vector<NamedValue>> outputs = model.Run(read->inputs);
  if (!outputs.ok()) return Fail(outputs.status(), kExitRefused, json);
  const bool as_npy = s.format.empty() ? read->has_npy : s.format == "npy";
  const absl::StatusOr<std::vector<Path>> files =
      WriteOutputFolder(s.output_dir, *outputs, model.outputs(), as_npy);
  if (!files.ok()) return Fail(files.status(), kExitUsage, json);
  PrintOutputs(model.report(), *outputs, *files, json);
  return 0;
}

}  // namespace

Command RunCommand() {
  const auto s = std::make_shared<RunSettings>();
  return {.name = "run",
          .summary = "Run a model on files, with no server.",
          .details =
              R"(Files are numbered in the model's order, as in ONNX's test data. A .pb that names
an input goes to that input.
Exit codes: 0 done, 1 the model or the inputs were refused, 2 wrong usage.

Example:
  onnxd run model.onnx --input-dir test_data_set_0 --output-dir out)",
          .flags = WithLocalModelFlags(
              {{"--input-dir", &s->input_dir, "Holds input_N.pb or input_N.npy", "DIR"},
               {"--output-dir", &s->output_dir, "Gets output_N.pb or output_N.npy", "DIR", true},
               {.names = "--format",
                .target = &s->format,
                .help = "Of the outputs; by default that of the inputs",
                .choices = {"pb", "npy"}}},
              s->model),
          .run = [s] { return RunOnFiles(*s); }};
}

}  // namespace onnxd
