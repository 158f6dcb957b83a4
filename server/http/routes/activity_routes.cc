#include "server/http/routes/activity_routes.h"

#include "engine/base/status.h"
#include "server/common/json_writer.h"

namespace onnxd::rest {
namespace {

void WriteTrafficTotals(const ModelTotals& totals, JsonWriter& json) {
  using Seconds = std::chrono::duration<double>;
  json.Key("successes").Int(totals.successes).Key("failures").Int(totals.failures);
  json.Key("waiting").Int(totals.waiting);
  json.Key("seconds").Double(Seconds(totals.request_time.sum).count());
  json.Key("queue_seconds").Double(Seconds(totals.queue_time.sum).count());
  if (totals.generation) json.Key("generated_tokens").Int(totals.generation->generated_tokens);
}

void WriteProfiledNode(const NodeTotals& node, JsonWriter& json) {
  const StepProfile& sum = node.sum;
  json.BeginObject().Key("op_type").String(sum.op_type).Key("place").String(sum.place);
  json.Key("output").String(sum.output).Key("calls").Int(node.calls);
  json.Key("seconds").Double(sum.seconds).Key("flops").Double(sum.flops);
  json.Key("rewrites").BeginArray();
  for (const std::string& rule : sum.rewrites) json.String(rule);
  json.EndArray().EndObject();
}

}  // namespace

absl::StatusOr<HttpResponse> Traffic(Call& call) {
  const bool named = !call.name.empty();
  const std::vector<ModelVersionPtr> versions = call.api.LoadedVersions(call.name);
  // An unknown name is an error, and a model that is not loaded has no traffic.
  if (named && versions.empty()) RETURN_IF_ERROR(call.api.ModelReady(call.name, "").status());
  JsonWriter json;
  json.BeginObject().Key("versions").BeginArray();
  for (const ModelVersionPtr& model : versions) {
    const ModelTotals totals = model->stats->Totals();
    if (totals.successes + totals.failures + totals.waiting == 0) continue;
    json.BeginObject().Key("name").String(model->name).Key("version").Int(model->version);
    WriteTrafficTotals(totals, json);
    if (named) json.Key("latency_counts").Ints(totals.request_time.counts);
    json.EndObject();
  }
  json.EndArray().Key("latency_bounds").BeginArray();
  for (const double bound : DurationHistogram::kBoundsSeconds) json.Double(bound);
  return HttpResponse{.body = json.EndArray().EndObject().Take()};
}

absl::StatusOr<HttpResponse> NodeProfile(Call& call) {
  ASSIGN_OR_RETURN(const ModelVersionPtr model, call.api.Find(call.name, call.version));
  NodeProfiler& profiler = model->stats->profiler();
  if (call.request.method == "POST") profiler.Start();
  const Recording recording = profiler.Read();
  JsonWriter json;
  json.BeginObject().Key("name").String(model->name).Key("version").Int(model->version);
  json.Key("recording").Bool(recording.in_progress).Key("runs").Int(recording.runs);
  json.Key("nodes").BeginArray();
  for (const NodeTotals& node : recording.nodes) WriteProfiledNode(node, json);
  return HttpResponse{.body = json.EndArray().EndObject().Take()};
}

}  // namespace onnxd::rest
