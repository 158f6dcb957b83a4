#include "server/api/report_format.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "engine/base/text.h"
#include "server/api/wire_tensor.h"

namespace onnxd {
namespace {

using Group = std::vector<const Finding*>;

Group Pointers(std::span<const Finding> findings) {
  Group all;
  for (const Finding& finding : findings) all.push_back(&finding);
  return all;
}

// Groups keep the order of their first members.
std::vector<Group> GroupBy(const Group& findings, std::string (*key)(const Finding&)) {
  absl::flat_hash_map<std::string, size_t> positions;
  std::vector<Group> groups;
  for (const Finding* finding : findings) {
    const auto [position, is_new] = positions.emplace(key(*finding), groups.size());
    if (is_new) groups.emplace_back();
    groups[position->second].push_back(finding);
  }
  return groups;
}

std::vector<Group> GroupByCode(std::span<const Finding> findings) {
  Group all = Pointers(findings);
  std::ranges::stable_sort(all, std::greater(), &Finding::severity);
  return GroupBy(all, [](const Finding& each) {
    return absl::StrCat(SeverityName(each.severity), each.code);
  });
}

// Findings that say the same thing about different places are told once.
void AppendGroup(const Group& group, bool all, std::string& text) {
  constexpr size_t kShownMessages = 8;
  constexpr size_t kShownPlaces = 3;
  absl::StrAppend(&text, "  ", SeverityName(group[0]->severity), " ", Printable(group[0]->code),
                  group.size() > 1 ? absl::StrCat(", ", group.size(), " times") : "", "\n");
  const std::vector<Group> alike =
      GroupBy(group, [](const Finding& each) { return each.message + '\n' + each.advice; });
  size_t told = 0;
  for (size_t i = 0; i < alike.size() && (all || i < kShownMessages); ++i) {
    const Finding& first = *alike[i][0];
    absl::StrAppend(&text, "    ", Printable(first.place), ": ", Printable(first.message), "\n");
    const size_t shown = all ? alike[i].size() : std::min(alike[i].size(), kShownPlaces);
    for (size_t other = 1; other < shown; ++other) {
      absl::StrAppend(&text, "      also ", Printable(alike[i][other]->place), "\n");
    }
    if (shown < alike[i].size()) {
      absl::StrAppend(&text, "      and ", alike[i].size() - shown, " more\n");
    }
    if (!first.advice.empty()) absl::StrAppend(&text, "      -> ", Printable(first.advice), "\n");
    told += alike[i].size();
  }
  if (told < group.size()) {
    absl::StrAppend(&text, "    and ", group.size() - told, " more of this kind\n");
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

std::vector<std::string> SpecLines(std::span<const ValueSpec> specs) {
  size_t width = 0;
  int64_t defaults = 0;
  for (const ValueSpec& spec : specs) {
    if (!spec.has_default) width = std::max(width, Printable(spec.name).size());
  }
  std::vector<std::string> lines;
  for (const ValueSpec& spec : specs) {
    if (spec.has_default) {
      ++defaults;
      continue;
    }
    const std::string_view datatype = DatatypeName(spec.dtype);
    lines.push_back(absl::StrFormat("%-*s  %s%s%s", static_cast<int>(std::min<size_t>(width, 32)),
                                    Printable(spec.name), Printable(spec.TypeString()),
                                    datatype.empty() ? "" : absl::StrCat(" as ", datatype),
                                    spec.optional ? ", optional" : ""));
  }
  if (defaults > 0) {
    lines.push_back(
        absl::StrCat("and ", Counted(defaults, "initializer"), " that may be overridden"));
  }
  return lines;
}

std::string OperatorsText(const std::map<std::string, int64_t>& operators) {
  constexpr size_t kWidth = 80;
  std::vector<std::pair<std::string, int64_t>> sorted(operators.begin(), operators.end());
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

std::string SummaryText(const Report& report) {
  const ModelSummary& summary = report.summary;
  if (summary.opsets.empty() && summary.operators.empty()) return {};
  std::string text = "\n";
  const auto row = [&](std::string_view title, const std::vector<std::string>& lines) {
    for (const std::string& line : lines) {
      if (!line.empty())
        absl::StrAppendFormat(&text, "  %-12s%s\n", std::exchange(title, ""), line);
    }
  };
  row("Producer", {absl::StrCat(summary.producer.empty() ? "unnamed" : Printable(summary.producer),
                                ", IR version ", summary.ir_version)});
  row("Opsets", {Printable(absl::StrJoin(summary.opsets, ", ", absl::PairFormatter(" ")))});
  row("Inputs", SpecLines(summary.inputs));
  row("Outputs", SpecLines(summary.outputs));
  row("Operators", {OperatorsText(summary.operators)});
  row("Parameters", {Scaled(static_cast<double>(summary.parameters), "")});
  if (report.verdict() == Verdict::kRejected) return text;
  row("Memory", {absl::StrCat(HumanBytes(summary.parameter_bytes), " of weights",
                              summary.activation_bytes == 0
                                  ? ""
                                  : absl::StrCat(", and about ",
                                                 HumanBytes(summary.activation_bytes), " a run"))});
  if (summary.flops > 0) {
    row("Work", {absl::StrCat("about ", Scaled(summary.flops, "FLOP"), " with free sizes at 1")});
  }
  row("Batching", {summary.batching.rows_independent
                       ? "yes: waiting requests may be merged, since rows are independent"
                       : absl::StrCat("no: ", Printable(summary.batching.obstacle))});
  return text;
}

void WriteSpecs(std::span<const ValueSpec> specs, JsonWriter& json) {
  json.BeginArray();
  for (const ValueSpec& spec : specs) {
    json.BeginObject().Key("name").String(spec.name).Key("type").String(spec.TypeString());
    json.Key("kind").String(spec.kind == ValueKind::kTensor ? "tensor" : "sequence");
    json.Key("dtype")
        .String(DTypeName(spec.dtype))
        .Key("datatype")
        .String(DatatypeName(spec.dtype));
    json.Key("has_rank").Bool(spec.has_rank).Key("shape").Ints(spec.shape);
    json.Key("dim_names").BeginArray();
    for (const std::string& name : spec.dim_names) json.String(name);
    json.EndArray().Key("optional").Bool(spec.optional).Key("has_default").Bool(spec.has_default);
    json.EndObject();
  }
  json.EndArray();
}

void WriteCounts(const std::map<std::string, int64_t>& counts, JsonWriter& json) {
  json.BeginObject();
  for (const auto& [key, count] : counts) json.Key(key).Int(count);
  json.EndObject();
}

void WriteSummary(const ModelSummary& summary, JsonWriter& json) {
  json.BeginObject().Key("producer").String(summary.producer);
  WriteCounts(summary.opsets, json.Key("ir_version").Int(summary.ir_version).Key("opsets"));
  WriteSpecs(summary.inputs, json.Key("inputs"));
  WriteSpecs(summary.outputs, json.Key("outputs"));
  WriteCounts(summary.operators, json.Key("operators"));
  json.Key("parameters")
      .Int(summary.parameters)
      .Key("parameter_bytes")
      .Int(summary.parameter_bytes);
  json.Key("flops").Double(std::isfinite(summary.flops) ? summary.flops : 0);
  json.Key("activation_bytes").Int(summary.activation_bytes).Key("batching").BeginObject();
  json.Key("rows_independent").Bool(summary.batching.rows_independent);
  json.Key("obstacle").String(summary.batching.obstacle).EndObject().EndObject();
}

}  // namespace

std::string VerdictText(const Report& report) {
  const int64_t errors = std::ranges::count(report.findings, Severity::kError, &Finding::severity);
  if (errors > 0) return absl::StrCat("is rejected for ", Counted(errors, "problem"));
  if (report.findings.empty()) return "runs";
  return absl::StrCat("runs with ", Counted(std::ssize(report.findings), "warning"));
}

std::string FindingsText(std::span<const Finding> findings, bool all) {
  std::string text;
  for (const Group& group : GroupByCode(findings)) AppendGroup(group, all, text);
  return text;
}

std::string ReportText(const UploadResult& result, const ReportView& view) {
  const Report& report = result.report;
  std::string text = absl::StrCat(Printable(view.subject), " ", VerdictText(report), ".");
  if (result.version != 0) {
    absl::StrAppend(&text,
                    result.unchanged ? " Nothing changed: it is already" : " It is stored as",
                    " version ", result.version, " of ", Quoted(view.name), ".");
  }
  absl::StrAppend(&text, report.findings.empty() ? "\n" : "\n\n",
                  FindingsText(report.findings, view.all_findings), SummaryText(report));
  const std::string curl = CurlSnippet(view.name, report.summary.inputs, view.endpoint);
  if (report.verdict() == Verdict::kRejected || curl.empty()) return text;
  if (!view.upload_command.empty()) {
    absl::StrAppend(&text, "\nServe it:\n\n", Printable(view.upload_command), "\n");
  }
  // Not indented, so that they work as pasted.
  return absl::StrCat(text, "\nCall it with curl:\n\n", curl, "\n\nOr from Python:\n\n",
                      PythonSnippet(view.name, report.summary.inputs, view.endpoint), "\n");
}

void WriteFindings(std::span<const Finding> findings, JsonWriter& json) {
  json.BeginArray();
  for (const Finding& finding : findings) {
    json.BeginObject().Key("severity").String(SeverityName(finding.severity));
    json.Key("code").String(finding.code).Key("place").String(finding.place);
    json.Key("path").String(finding.path).Key("message").String(finding.message);
    json.Key("advice").String(finding.advice).EndObject();
  }
  json.EndArray();
}

void WriteReportMembers(const Report& report, JsonWriter& json) {
  json.Key("verdict").String(VerdictName(report.verdict()));
  WriteFindings(report.findings, json.Key("findings"));
  json.Key("groups").BeginArray();
  for (const Group& group : GroupByCode(report.findings)) {
    json.BeginObject().Key("severity").String(SeverityName(group[0]->severity));
    json.Key("code").String(group[0]->code).Key("count").Uint(group.size()).EndObject();
  }
  WriteSummary(report.summary, json.EndArray().Key("summary"));
}

void WriteResultMembers(const UploadResult& result, const ReportView& view, JsonWriter& json) {
  WriteReportMembers(result.report, json);
  if (result.version != 0) {
    json.Key("name").String(view.name).Key("version").Int(result.version);
    json.Key("unchanged").Bool(result.unchanged).Key("sha256").String(result.sha256);
  }
  const std::vector<ValueSpec>& inputs = result.report.summary.inputs;
  const std::string curl = CurlSnippet(view.name, inputs, view.endpoint);
  if (result.report.verdict() != Verdict::kRejected && !curl.empty()) {
    json.Key("snippets").BeginObject().Key("curl").String(curl);
    json.Key("python").String(PythonSnippet(view.name, inputs, view.endpoint)).EndObject();
  }
}

std::string DeletionJson(std::string_view name, std::span<const int64_t> versions) {
  JsonWriter json;
  json.BeginObject().Key("name").String(name).Key("versions").Ints(versions);
  return json.EndObject().Take();
}

std::string RollbackJson(std::string_view name, int64_t version, bool pinned) {
  JsonWriter json;
  json.BeginObject().Key("name").String(name).Key("version").Int(version);
  return json.Key("pinned").Bool(pinned).EndObject().Take();
}

std::string IndexJson(std::span<const IndexEntry> index) {
  JsonWriter json;
  json.BeginObject().Key("models").BeginArray();
  for (const IndexEntry& entry : index) {
    json.BeginObject().Key("name").String(entry.name).Key("version").Int(entry.version);
    json.Key("state").String(ModelStateName(entry.state)).Key("reason").String(entry.reason);
    json.Key("active").Bool(entry.active).Key("pinned").Bool(entry.pinned);
    json.Key("sha256").String(entry.sha256).Key("bytes").Int(entry.bytes);
    WriteFindings(entry.findings, json.Key("modified").Int(entry.modified).Key("findings"));
    json.EndObject();
  }
  return json.EndArray().EndObject().Take();
}

}  // namespace onnxd
