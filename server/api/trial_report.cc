#include "server/api/trial_report.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "engine/base/text.h"
#include "server/api/wire_tensor.h"

namespace onnxd {
namespace {

void Fill(const TrialTotals::Side& side, v1::TrialSide& out) {
  out.set_version(side.version);
  out.set_requests(side.successes + side.failures);
  out.set_failures(side.failures);
  if (side.successes == 0) return;
  out.set_mean_seconds(std::chrono::duration<double>(side.time).count() / side.successes);
}

std::string SideText(const v1::TrialSide& side) {
  std::string text = absl::StrFormat("  version %d: %s, %d failed", side.version(),
                                     Counted(side.requests(), "request"), side.failures());
  if (side.requests() > side.failures()) {
    absl::StrAppendFormat(&text, ", %.3f ms on average", 1e3 * side.mean_seconds());
  }
  return text;
}

}  // namespace

v1::Trial ToProto(const TrialTotals& totals) {
  v1::Trial trial;
  trial.set_kind(totals.percent > 0 ? "canary" : "shadow");
  trial.set_percent(totals.percent);
  Fill(totals.active, *trial.mutable_active());
  Fill(totals.candidate, *trial.mutable_candidate());
  trial.set_dropped(totals.dropped);
  trial.set_mismatches(totals.mismatches);
  for (const auto& [name, mismatch] : totals.outputs) {
    v1::OutputMismatch& out = *trial.add_outputs();
    out.set_name(WireName(name));
    out.set_count(mismatch.count);
    out.set_example(WireName(mismatch.example));
  }
  trial.set_last_error(WireName(totals.last_error));
  return trial;
}

std::string TrialName(const v1::Trial& trial) {
  return trial.percent() > 0 ? absl::StrCat("canary at ", trial.percent(), "%") : "shadow";
}

std::string TrialText(const v1::Trial& trial) {
  std::string text = absl::StrCat(SideText(trial.active()), "\n", SideText(trial.candidate()));
  if (trial.percent() > 0) return text;
  absl::StrAppend(&text, "\n  ", "the outputs differ in ", Counted(trial.mismatches(), "request"));
  if (trial.dropped() > 0) absl::StrAppend(&text, "; not compared: ", trial.dropped());
  for (const v1::OutputMismatch& output : trial.outputs()) {
    absl::StrAppend(&text, "\n  output ", Quoted(output.name()), " differs in ",
                    Counted(output.count(), "request"),
                    ". In the latest: ", Printable(output.example()));
  }
  if (!trial.last_error().empty()) {
    absl::StrAppend(&text, "\n  its latest error: ", Printable(trial.last_error()));
  }
  return text;
}

}  // namespace onnxd
