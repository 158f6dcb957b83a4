// onnxd bench: how long a model takes, and where.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <map>
#include <numeric>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/cli/commands/commands.h"
#include "server/cli/formats/value_files.h"
#include "server/cli/local_model.h"
#include "server/cli/model_files.h"
#include "server/cli/output.h"
#include "server/cli/precision.h"
#include "server/servables/example/input_search.h"

namespace onnxd {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::array<std::pair<std::string_view, double>, 5> kPercentiles = {
    {{"min", 0}, {"p50", 0.5}, {"p90", 0.9}, {"p99", 0.99}, {"max", 1}}};

struct BenchSettings {
  LocalModelOptions model;
  std::vector<std::string> shapes;
  std::string input_dir;
  double seconds = 3;
  int64_t runs = 0;
  bool profile = false;
};

struct Measurement {
  double load_seconds = 0;
  // Sorted.
  std::vector<double> run_seconds;
  // The mean time of each step, slowest first.
  Profile steps;
  // Set in bf16.
  std::optional<absl::StatusOr<PrecisionError>> error;

  double Milliseconds(double share) const {
    return 1e3 * run_seconds[std::lround(share * static_cast<double>(run_seconds.size() - 1))];
  }
  double StepSeconds() const {
    return std::accumulate(steps.begin(), steps.end(), 1e-12,
                           [](double sum, const StepProfile& step) { return sum + step.seconds; });
  }
};

double SecondsSince(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// Gives the required inputs that a --shape names, or else all of them, that shape.
absl::Status ApplyShape(std::string_view flag, std::vector<ValueSpec>& specs) {
  const size_t equals = flag.rfind('=');
  const bool named = equals != std::string_view::npos;
  Shape shape;
  for (const std::string_view size : absl::StrSplit(flag.substr(named ? equals + 1 : 0),
                                                    absl::ByAnyChar(",x"), absl::SkipEmpty())) {
    if (!absl::SimpleAtoi(size, &shape.emplace_back()) || shape.back() < 0) {
      return Invalid("--shape is %s; expected sizes, as in image=8,3,224,224", Quoted(flag));
    }
  }
  bool found = false;
  for (ValueSpec& spec : specs) {
    if (spec.optional || (named && spec.name != flag.substr(0, equals))) continue;
    spec.has_rank = found = true;
    spec.shape = shape;
  }
  return found ? absl::OkStatus() : Invalid("--shape %s names no input of the model", Quoted(flag));
}

absl::StatusOr<std::vector<NamedValue>> MakeInputs(const BenchSettings& s, const Model& model) {
  if (!s.input_dir.empty()) {
    if (!s.shapes.empty()) return Invalid("give --shape or --input-dir, but not both");
    ASSIGN_OR_RETURN(InputFolder folder, ReadInputFolder(s.input_dir, model.inputs()));
    return std::move(folder.inputs);
  }
  std::vector<ValueSpec> specs = model.inputs();
  for (const std::string& flag : s.shapes) RETURN_IF_ERROR(ApplyShape(flag, specs));
  ASSIGN_OR_RETURN(const LocalGraph graph, GraphAt(s.model.path));
  return MakeUpInputs(model, {graph.file, graph.samples_folder, model.inputs()}, specs);
}

// Calls `run` as often, or for as long, as the settings say.
absl::Status Repeat(const BenchSettings& s, double share, absl::FunctionRef<absl::Status()> run) {
  const Clock::time_point start = Clock::now();
  int64_t runs = 0;
  do {
    RETURN_IF_ERROR(run());
  } while (s.runs > 0 ? static_cast<double>(++runs) < share * static_cast<double>(s.runs)
                      : SecondsSince(start) < share * s.seconds);
  return absl::OkStatus();
}

absl::Status Measure(const BenchSettings& s, const Model& model, std::span<const NamedValue> inputs,
                     Measurement& out) {
  RETURN_IF_ERROR(Repeat(s, 0.1, [&] { return model.Run(inputs).status(); }));
  RETURN_IF_ERROR(Repeat(s, 1, [&] {
    const Clock::time_point start = Clock::now();
    absl::Status status = model.Run(inputs).status();
    out.run_seconds.push_back(SecondsSince(start));
    return status;
  }));
  std::ranges::sort(out.run_seconds);
  if (!s.profile) return absl::OkStatus();
  // Profiled in separate runs, since reading the clock at each step would slow the timed runs
  // above.
  double runs = 0;
  RETURN_IF_ERROR(Repeat(s, 0.5, [&] {
    Profile steps;
    RETURN_IF_ERROR(model.Run(inputs, {.profile = &steps}).status());
    for (size_t i = 0; i < std::min(steps.size(), out.steps.size()); ++i) {
      steps[i].seconds += out.steps[i].seconds;
    }
    out.steps = std::move(steps);
    ++runs;
    return absl::OkStatus();
  }));
  for (StepProfile& step : out.steps) step.seconds /= runs;
  std::ranges::stable_sort(out.steps, std::greater(), &StepProfile::seconds);
  return absl::OkStatus();
}

double Gigaflops(const StepProfile& step) {
  return step.flops / std::max(step.seconds, 1e-12) / 1e9;
}

void PrintSteps(const Measurement& measured) {
  const double total = measured.StepSeconds();
  const auto row = [&](const StepProfile& step) -> std::vector<std::string> {
    return {absl::StrFormat("%9.3f", 1e3 * step.seconds),
            absl::StrFormat("%5.1f%%", 100 * step.seconds / total),
            step.flops > 0 ? absl::StrFormat("%7.1f", Gigaflops(step)) : "",
            step.op_type,
            step.output,
            step.place,
            absl::StrJoin(step.rewrites, ", ")};
  };
  std::vector<std::vector<std::string>> rows = {
      {"       MS", " SHARE", "GFLOP/S", "OPERATOR", "OUTPUT", "NODE", "REWRITES"}};
  std::map<std::string, StepProfile> sums;
  for (const StepProfile& step : measured.steps) {
    rows.push_back(row(step));
    sums[step.op_type].seconds += step.seconds;
    sums[step.op_type].flops += step.flops;
  }
  PrintLine("");
  PrintTable(rows);
  Profile by_type;
  for (auto& [type, sum] : sums) {
    by_type.emplace_back(sum).op_type =
        absl::StrCat(type, " x", std::ranges::count(measured.steps, type, &StepProfile::op_type));
  }
  std::ranges::stable_sort(by_type, std::greater(), &StepProfile::seconds);
  rows.resize(1);
  rows[0].resize(4);
  for (const StepProfile& sum : by_type) rows.push_back(row(sum));
  PrintLine("");
  PrintTable(rows);
}

void PrintText(const Measurement& measured, std::span<const NamedValue> inputs, int threads) {
  std::vector<std::vector<std::string>> rows;
  for (const auto& [name, value] : inputs) {
    rows.push_back({"Input", absl::StrCat(name, " ", value.tensor().TypeString())});
  }
  std::string latency;
  for (const auto& [label, share] : kPercentiles) {
    absl::StrAppendFormat(&latency, "%s %.4g   ", label, measured.Milliseconds(share));
  }
  rows.push_back({"Load", absl::StrFormat("%.1f ms", 1e3 * measured.load_seconds)});
  rows.push_back(
      {"Runs", absl::StrCat(measured.run_seconds.size(), " on ", Counted(threads, "thread"))});
  rows.push_back({"Latency, ms", latency});
  PrintTable(rows);
  if (measured.error) PrintPrecisionError(*measured.error);
  if (!measured.steps.empty()) PrintSteps(measured);
}

void PrintJson(const Measurement& measured, const Report& report, int threads) {
  JsonWriter json;
  WriteReportMembers(ToProto(report), json.BeginObject());
  json.Key("threads").Int(threads).Key("load_ms").Double(1e3 * measured.load_seconds);
  json.Key("precision").String(measured.error ? "bf16" : "float32");
  if (measured.error) WritePrecisionError(*measured.error, json);
  json.Key("runs").Uint(measured.run_seconds.size()).Key("latency_ms").BeginObject();
  for (const auto& [label, share] : kPercentiles)
    json.Key(label).Double(measured.Milliseconds(share));
  json.EndObject().Key("steps").BeginArray();
  const double total = measured.StepSeconds();
  for (const StepProfile& step : measured.steps) {
    json.BeginObject().Key("operator").String(step.op_type).Key("place").String(step.place);
    json.Key("output").String(step.output).Key("ms").Double(1e3 * step.seconds);
    json.Key("rewrites").BeginArray();
    for (const std::string& rule : step.rewrites) json.String(rule);
    json.EndArray();
    json.Key("share")
        .Double(step.seconds / total)
        .Key("gflops")
        .Double(Gigaflops(step))
        .EndObject();
  }
  PrintLine(json.EndArray().EndObject().text());
}

int Bench(const BenchSettings& s) {
  const Clock::time_point start = Clock::now();
  const LocalModel local = LoadLocalModel(s.model);
  if (local.model == nullptr) return local.exit_code;
  Measurement measured{.load_seconds = SecondsSince(start)};
  const absl::StatusOr<std::vector<NamedValue>> inputs = MakeInputs(s, *local.model);
  if (!inputs.ok()) return Fail(inputs.status(), kExitUsage, s.model.json);
  if (absl::Status status = Measure(s, *local.model, *inputs, measured); !status.ok()) {
    if (s.input_dir.empty()) status = At("on made-up inputs (see --shape and --input-dir)", status);
    return Fail(status, kExitRefused, s.model.json);
  }
  if (local.options.precision != Precision::kFloat32) {
    measured.error = MeasurePrecisionError(*local.model, s.model.path, local.options,
                                           s.input_dir.empty() ? nullptr : &*inputs, &*inputs);
  }
  if (s.model.json) {
    PrintJson(measured, local.model->report(), local.threads);
  } else {
    PrintText(measured, *inputs, local.threads);
  }
  return 0;
}

}  // namespace

Command BenchCommand() {
  const auto s = std::make_shared<BenchSettings>();
  return {
      .name = "bench",
      .summary = "Time a model on this machine, with no server.",
      .details =
          R"(Inputs are random, with batch size 1, 224x224 images, and other dynamic dimensions at 16.
Exit codes: 0 done, 1 the model or the inputs were refused, 2 wrong usage.

Examples:
  onnxd bench resnet.onnx --threads 1 --profile
  onnxd bench bert.onnx --shape 1,128)",
      .flags = WithLocalModelFlags(
          {{"--profile", &s->profile, "Also give the time, share and GFLOP/s of each fused node"},
           {"--shape", &s->shapes, "Of one input or, with no name, of all", "[NAME=]1,3,..."},
           {"--input-dir", &s->input_dir, "Use the input_N.pb or input_N.npy from here", "DIR"},
           {"--seconds", &s->seconds, "How long to measure", "S"},
           {"--runs", &s->runs, "Measure this many runs instead", "N"}},
          s->model),
      .run = [s] { return Bench(*s); }};
}

}  // namespace onnxd
