#include "server/api/report_format.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "engine/base/text.h"
#include "server/api/examples.h"
#include "server/api/proto_json.h"
#include "server/api/trial_report.h"
#include "server/config/task_settings.h"

namespace onnxd {
namespace {

// Findings with the same message and advice are printed once, with their places.
void AppendGroup(const FindingPointers& group, bool all, std::string& text) {
  constexpr size_t kShownMessages = 8;
  constexpr size_t kShownPlaces = 3;
  absl::StrAppend(&text, "  ", group[0]->severity(), " ", Printable(group[0]->code()),
                  group.size() > 1 ? absl::StrCat(", ", group.size(), " times") : "", "\n");
  const std::vector<FindingPointers> alike =
      GroupBy(group, [](const v1::Finding& each) { return each.message() + '\n' + each.advice(); });
  size_t printed = 0;
  for (size_t i = 0; i < alike.size() && (all || i < kShownMessages); ++i) {
    const v1::Finding& first = *alike[i][0];
    absl::StrAppend(&text, "    ", Printable(first.place()), ": ", Printable(first.message()),
                    "\n");
    const size_t shown = all ? alike[i].size() : std::min(alike[i].size(), kShownPlaces);
    for (size_t other = 1; other < shown; ++other) {
      absl::StrAppend(&text, "      also ", Printable(alike[i][other]->place()), "\n");
    }
    if (shown < alike[i].size()) {
      absl::StrAppend(&text, "      and ", alike[i].size() - shown, " more\n");
    }
    if (!first.advice().empty())
      absl::StrAppend(&text, "      -> ", Printable(first.advice()), "\n");
    printed += alike[i].size();
  }
  if (printed < group.size()) {
    absl::StrAppend(&text, "    and ", group.size() - printed, " more of this kind\n");
  }
}

std::string Scaled(double value, std::string_view unit) {
  std::string_view prefix;
  for (const std::string_view larger : {"k", "M", "G", "T"}) {
    if (value < 999.5) break;
    value /= 1000;
    prefix = larger;
  }
  return absl::StrFormat("%.3g%s%s%s", value, prefix.empty() && unit.empty() ? "" : " ", prefix,
                         unit);
}

// For a generator, the pairs of cache tensors after the first are only counted.
std::vector<std::string> SpecLines(const ValueSpecProtos& specs, bool generates) {
  constexpr int64_t kCacheTensorsShown = 2;
  size_t width = 0;
  int64_t defaults = 0;
  int64_t cache_tensors = 0;
  for (const v1::ValueSpec& spec : specs) {
    if (!spec.has_default()) width = std::max(width, Printable(spec.name()).size());
  }
  std::vector<std::string> lines;
  for (const v1::ValueSpec& spec : specs) {
    if (spec.has_default()) {
      ++defaults;
      continue;
    }
    const bool is_cache = spec.name().starts_with("past") || spec.name().starts_with("present");
    if (generates && is_cache && ++cache_tensors > kCacheTensorsShown) continue;
    const std::string& datatype = spec.datatype();
    lines.push_back(absl::StrFormat("%-*s  %s%s%s", static_cast<int>(std::min<size_t>(width, 32)),
                                    Printable(spec.name()), Printable(spec.type()),
                                    datatype.empty() ? "" : absl::StrCat(" as ", datatype),
                                    spec.optional() ? ", optional" : ""));
  }
  if (cache_tensors > kCacheTensorsShown) {
    lines.push_back(absl::StrCat("and ", cache_tensors - kCacheTensorsShown, " more of the cache"));
  }
  if (defaults > 0) {
    lines.push_back(
        absl::StrCat("and ", Counted(defaults, "initializer"), " that may be overridden"));
  }
  return lines;
}

using Counts = google::protobuf::Map<std::string, int64_t>;

std::vector<std::pair<std::string, int64_t>> SortedByKey(const Counts& counts) {
  std::vector<std::pair<std::string, int64_t>> sorted(counts.begin(), counts.end());
  std::ranges::sort(sorted);
  return sorted;
}

std::string OperatorsText(const Counts& operators) {
  constexpr size_t kWidth = 80;
  auto sorted = SortedByKey(operators);
  std::ranges::stable_sort(sorted, std::greater(), [](const auto& each) { return each.second; });
  std::string text;
  size_t line_start = 0;
  for (const auto& [type, count] : sorted) {
    const std::string item = absl::StrCat(Printable(type), " ", count);
    if (text.size() - line_start + item.size() > kWidth && !text.empty()) {
      text += ",\n              ";
      line_start = text.size();
    } else if (!text.empty()) {
      text += ", ";
    }
    text += item;
  }
  return text;
}

std::vector<std::string> TaskLines(const v1::Task& task) {
  if (task.name().empty()) return {absl::StrCat("none: ", Printable(task.missing()))};
  return {Printable(task.name()), Printable("from " + absl::StrJoin(task.files(), ", "))};
}

std::string SummaryText(const v1::Report& report) {
  const v1::ModelSummary& summary = report.summary();
  if (summary.opsets().empty() && summary.operators().empty()) return {};
  std::string text = "\n";
  const auto row = [&](std::string_view title, const std::vector<std::string>& lines) {
    for (const std::string& line : lines) {
      if (!line.empty())
        absl::StrAppendFormat(&text, "  %-12s%s\n", std::exchange(title, ""), line);
    }
  };
  row("Producer",
      {absl::StrCat(summary.producer().empty() ? "unnamed" : Printable(summary.producer()),
                    ", IR version ", summary.ir_version())});
  row("Opsets",
      {Printable(absl::StrJoin(SortedByKey(summary.opsets()), ", ", absl::PairFormatter(" ")))});
  const bool generates = report.task().name() == TaskName(TaskKind::kGeneration) ||
                         report.task().name() == TaskName(TaskKind::kTranscription);
  row("Inputs", SpecLines(summary.inputs(), generates));
  row("Outputs", SpecLines(summary.outputs(), generates));
  row("Operators", {OperatorsText(summary.operators())});
  row("Parameters", {Scaled(static_cast<double>(summary.parameters()), "")});
  if (IsRejected(report)) return text;
  row("Memory",
      {absl::StrCat(
          HumanBytes(summary.parameter_bytes()), " of weights",
          summary.activation_bytes() == 0
              ? ""
              : absl::StrCat(", and about ", HumanBytes(summary.activation_bytes()), " a run"))});
  if (summary.flops() > 0) {
    row("Work",
        {absl::StrCat("about ", Scaled(summary.flops(), "FLOP"), " with dynamic dimensions at 1")});
  }
  row("Batching", {generates ? "continuous: requests join and leave between tokens"
                   : summary.batching().rows_independent()
                       ? "yes: waiting requests may be merged, since rows are independent"
                       : absl::StrCat("no: ", Printable(summary.batching().obstacle()))});
  if (summary.batching().packs_tokens() && !generates) {
    row("Packing", {"yes: requests of different lengths share a run, without padding"});
  }
  if (report.has_task()) row("Task", TaskLines(report.task()));
  return text;
}

// An older server sends none.
v1::Example ExampleOf(const v1::UploadModelResponse& result) {
  return result.has_example() ? result.example() : GuessExample(result.report());
}

// Only a call that names its version is sure to reach a canary or a shadow.
Snippets SnippetsOf(const v1::UploadModelResponse& result, const v1::Example& example,
                    const ReportView& view) {
  return MakeSnippets(view.name, result.has_trial() ? result.version() : 0, example, view.endpoint);
}

}  // namespace

std::string VerdictText(const FindingProtos& findings) {
  const int64_t errors = std::ranges::count_if(findings, IsError);
  if (errors > 0) return absl::StrCat("is rejected for ", Counted(errors, "problem"));
  if (findings.empty()) return "runs";
  return absl::StrCat("runs with ", Counted(findings.size(), "warning"));
}

std::string FindingsText(const FindingProtos& findings, bool all) {
  std::string text;
  for (const FindingPointers& group : GroupByCode(findings)) AppendGroup(group, all, text);
  return text;
}

std::string ReportText(const v1::UploadModelResponse& result, const ReportView& view) {
  const v1::Report& report = result.report();
  std::string text =
      absl::StrCat(Printable(view.subject), " ", VerdictText(report.findings()), ".");
  if (result.version() != 0) {
    absl::StrAppend(&text,
                    result.unchanged() ? " Nothing changed: it is already" : " It is stored as",
                    " version ", result.version(), " of ", Quoted(view.name), ".");
  }
  if (result.has_trial()) {
    absl::StrAppend(&text, " It is a ", TrialName(result.trial()),
                    ", until `onnxd promote` or `onnxd rollback`.");
  }
  absl::StrAppend(&text, report.findings().empty() ? "\n" : "\n\n",
                  FindingsText(report.findings(), view.all_findings), SummaryText(report));
  if (IsRejected(report)) return text;
  if (!view.upload_command.empty()) {
    absl::StrAppend(&text, "\nServe it:\n\n", Printable(view.upload_command), "\n");
  }
  const v1::Example example = ExampleOf(result);
  return text + SnippetsText(SnippetsOf(result, example, view), example, /*all=*/false);
}

void WriteFindings(const FindingProtos& findings, JsonWriter& json) {
  json.BeginArray();
  for (const v1::Finding& finding : findings) json.Raw(ToJson(finding));
  json.EndArray();
}

void WriteReportMembers(const v1::Report& report, JsonWriter& json) {
  WriteMembers(
      report, json,
      v1::ValueSpec::descriptor()->FindFieldByNumber(v1::ValueSpec::kClassLabelsFieldNumber));
}

void WriteResultMembers(const v1::UploadModelResponse& result, const ReportView& view,
                        JsonWriter& json) {
  WriteReportMembers(result.report(), json);
  if (result.version() != 0) {
    json.Key("name").String(view.name).Key("version").Int(result.version());
    json.Key("unchanged").Bool(result.unchanged()).Key("sha256").String(result.sha256());
    if (result.has_trial()) json.Key("trial").Raw(ToJson(result.trial()));
  }
  if (IsRejected(result.report())) return;
  const v1::Example example = ExampleOf(result);
  WriteExampleMembers(SnippetsOf(result, example, view), example, json);
}

}  // namespace onnxd
