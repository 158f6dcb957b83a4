#include "server/api/report_proto.h"

#include <algorithm>
#include <cmath>

#include "absl/container/flat_hash_map.h"
#include "engine/base/text.h"
#include "server/api/wire_tensor.h"
#include "server/servables/graph/classification.h"

namespace onnxd {
namespace {

void Fill(const ValueSpec& spec, v1::ValueSpec& out) {
  out.set_name(WireName(spec.name));
  out.set_type(spec.TypeString());
  out.set_kind(spec.kind == ValueKind::kSequence ? "sequence" : "tensor");
  out.set_dtype(DTypeName(spec.dtype));
  out.set_datatype(DatatypeName(spec.dtype));
  out.set_has_rank(spec.has_rank);
  out.mutable_shape()->Add(spec.shape.begin(), spec.shape.end());
  for (const std::string& name : spec.dim_names) out.add_dim_names(WireName(name));
  out.set_optional(spec.optional);
  out.set_has_default(spec.has_default);
  for (const std::string& label : LabelTexts(spec.class_labels)) {
    out.add_class_labels(Printable(label));
  }
}

// The importer has made the producer, the domains and the operator types printable.
void Fill(const ModelSummary& summary, v1::ModelSummary& out) {
  out.set_producer(summary.producer);
  out.set_ir_version(summary.ir_version);
  out.mutable_opsets()->insert(summary.opsets.begin(), summary.opsets.end());
  for (const ValueSpec& input : summary.inputs) Fill(input, *out.add_inputs());
  for (const ValueSpec& output : summary.outputs) Fill(output, *out.add_outputs());
  out.mutable_operators()->insert(summary.operators.begin(), summary.operators.end());
  out.set_parameters(summary.parameters);
  out.set_parameter_bytes(summary.parameter_bytes);
  out.set_flops(std::isfinite(summary.flops) ? summary.flops : 0);
  out.set_activation_bytes(summary.activation_bytes);
  out.mutable_batching()->set_rows_independent(summary.batching.rows_independent);
  out.mutable_batching()->set_obstacle(WireName(summary.batching.obstacle));
  out.mutable_batching()->set_packs_tokens(summary.batching.packs_tokens);
}

}  // namespace

FindingProtos ToProto(std::span<const Finding> findings) {
  FindingProtos protos;
  for (const Finding& finding : findings) {
    v1::Finding& out = *protos.Add();
    out.set_severity(SeverityName(finding.severity));
    out.set_code(finding.code);
    out.set_place(finding.place);
    out.set_path(finding.path);
    out.set_message(finding.message);
    out.set_advice(finding.advice);
  }
  return protos;
}

v1::Report ToProto(const Report& report) {
  v1::Report out;
  out.set_verdict(VerdictName(report.verdict()));
  *out.mutable_findings() = ToProto(report.findings);
  for (const FindingPointers& findings : GroupByCode(out.findings())) {
    v1::FindingGroup& group = *out.add_groups();
    group.set_severity(findings[0]->severity());
    group.set_code(findings[0]->code());
    group.set_count(std::ssize(findings));
  }
  Fill(report.summary, *out.mutable_summary());
  if (const TaskSummary& task = report.task; !task.name.empty() || !task.missing.empty()) {
    out.mutable_task()->set_name(task.name);
    out.mutable_task()->mutable_files()->Add(task.files.begin(), task.files.end());
    out.mutable_task()->set_missing(task.missing);
  }
  return out;
}

bool IsError(const v1::Finding& finding) {
  return finding.severity() == SeverityName(Severity::kError);
}

bool IsRejected(const v1::Report& report) {
  return report.verdict() == VerdictName(Verdict::kRejected);
}

std::vector<FindingPointers> GroupBy(const FindingPointers& findings,
                                     std::string (*key)(const v1::Finding&)) {
  absl::flat_hash_map<std::string, size_t> positions;
  std::vector<FindingPointers> groups;
  for (const v1::Finding* finding : findings) {
    const auto [position, is_new] = positions.emplace(key(*finding), groups.size());
    if (is_new) groups.emplace_back();
    groups[position->second].push_back(finding);
  }
  return groups;
}

std::vector<FindingPointers> GroupByCode(const FindingProtos& findings) {
  FindingPointers all(findings.pointer_begin(), findings.pointer_end());
  std::ranges::stable_partition(all, [](const v1::Finding* each) { return IsError(*each); });
  return GroupBy(all, [](const v1::Finding& each) { return each.severity() + each.code(); });
}

}  // namespace onnxd
