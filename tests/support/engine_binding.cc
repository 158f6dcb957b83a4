// A C interface to the engine, for tests/support/engine.py. Every call leaves its answer, a list of
// byte strings, in a reply that the caller reads and frees.
#include <chrono>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "engine/base/memory.h"
#include "engine/base/status.h"
#include "engine/inspect.h"
#include "engine/model.h"

namespace onnxd {
namespace {

using Reply = std::vector<std::string>;

struct Session {
  LoadResult loaded;
  std::vector<NamedValue> inputs;
  std::vector<std::string> wanted;
  std::vector<NamedValue> outputs;
  // If there are any, a run takes these requests together, and lists their outputs in order.
  std::vector<std::vector<NamedValue>> requests;
};

// A record is its fields and then a separator.
template <typename... Fields>
void AddRecord(Reply& reply, const Fields&... fields) {
  (reply.push_back(absl::StrCat(fields)), ...);
  reply.emplace_back("\x1e");
}

void AddSpecs(Reply& reply, std::string_view role, const std::vector<ValueSpec>& specs) {
  for (const ValueSpec& spec : specs) {
    AddRecord(reply, role, spec.name, spec.TypeString(), int{spec.kind == ValueKind::kSequence},
              int{spec.optional}, int{spec.has_default},
              spec.class_labels ? SerializeTensorProto("", spec.class_labels).value_or("") : "");
  }
}

Reply* Failure(const absl::Status& status) {
  if (status.ok()) return nullptr;
  return new Reply{absl::StatusCodeToString(status.code()), std::string(status.message())};
}

// 0 means no deadline.
RunControl Within(double seconds) {
  if (seconds <= 0) return {};
  return {RunControl::Clock::now() +
          std::chrono::microseconds(static_cast<int64_t>(seconds * 1e6))};
}

absl::Status Run(Session& session, double seconds, Profile* profile) {
  const RunOptions options = {
      .outputs = session.wanted, .control = Within(seconds), .profile = profile};
  if (!session.requests.empty()) {
    const std::vector<std::span<const NamedValue>> requests(session.requests.begin(),
                                                            session.requests.end());
    ASSIGN_OR_RETURN(const auto results, session.loaded.model->RunTogether(requests, options));
    session.outputs.clear();
    for (const auto& result : results) {
      session.outputs.insert(session.outputs.end(), result.begin(), result.end());
    }
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(session.outputs, session.loaded.model->Run(session.inputs, options));
  return absl::OkStatus();
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int64_t ReplyCount(const Reply* reply) { return std::ssize(*reply); }
int64_t ReplySize(const Reply* reply, int64_t i) { return std::ssize((*reply)[i]); }
const char* ReplyData(const Reply* reply, int64_t i) { return (*reply)[i].data(); }
void ReplyFree(Reply* reply) { delete reply; }

// `size` is -1 if `source` is a path. `limits` are those of ModelLimits in order, 0 for the
// default.
Session* SessionOpen(const char* source, int64_t size, int64_t threads, int64_t rewrites,
                     const int64_t* limits, double seconds, int64_t bf16) {
  LoadOptions options = {.rewrites = rewrites != 0,
                         .control = Within(seconds),
                         .precision = bf16 != 0 ? Precision::kBFloat16 : Precision::kFloat32};
  // Work is partitioned for this many threads, however few CPUs there are.
  const auto cpus = static_cast<int>(threads);
  if (threads > 1) options.threads = std::make_shared<ThreadPool>(cpus, cpus);
  ModelLimits& set = options.limits;
  for (int64_t* limit :
       {&set.max_nodes, &set.max_rank, &set.max_subgraph_depth, &set.max_function_depth,
        &set.max_folded_bytes, &set.max_folding_seconds}) {
    if (const int64_t given = *limits++; given != 0) *limit = given;
  }
  return new Session{size < 0 ? Load(source, options)
                              : LoadBytes(std::string(source, size), options)};
}

void SessionClose(Session* session) { delete session; }

Reply* SessionReport(const Session* session) {
  const Report& report = session->loaded.report;
  auto* reply = new Reply;
  AddRecord(*reply, "summary", VerdictName(report.verdict()),
            int{report.summary.batching.rows_independent}, report.summary.batching.obstacle,
            report.summary.parameters, report.summary.flops,
            int{report.summary.batching.packs_tokens});
  for (const Finding& finding : report.findings) {
    AddRecord(*reply, "finding", SeverityName(finding.severity), finding.code, finding.path,
              finding.ToString());
  }
  AddSpecs(*reply, "input", report.summary.inputs);
  AddSpecs(*reply, "output", report.summary.outputs);
  return reply;
}

void SessionClearInputs(Session* session) {
  session->inputs.clear();
  session->wanted.clear();
  session->requests.clear();
}

// Makes one request of the inputs that were added since the last call.
void SessionEndRequest(Session* session) {
  session->requests.push_back(std::exchange(session->inputs, {}));
}

// Until the inputs are cleared.
void SessionWantOutput(Session* session, const char* name) { session->wanted.emplace_back(name); }

// `header` is the element type, the rank, the sizes and then the name. Each argument of a call from
// Python costs more than a small node. The elements are borrowed until the inputs are cleared.
void SessionAddArray(Session* session, const int64_t* header, const void* data) {
  const Dims shape(header + 2, header[1]);
  session->inputs.push_back({reinterpret_cast<const char*>(shape.data() + shape.size()),
                             Tensor::Borrow(static_cast<DType>(header[0]), shape, data)});
}

// Null on success, as for the calls below; otherwise the status code and message. `text` is the
// strings, each ended by a zero byte.
Reply* SessionAddStrings(Session* session, const char* name, int64_t rank, const int64_t* shape,
                         const char* text) {
  absl::StatusOr<Tensor> tensor = Tensor::Allocate(DType::kString, Dims(shape, rank));
  if (!tensor.ok()) return Failure(tensor.status());
  for (std::string& element : tensor->mutable_values<std::string>()) {
    element = text;
    text += element.size() + 1;
  }
  session->inputs.push_back({name, *tensor});
  return nullptr;
}

Reply* SessionAddProto(Session* session, const char* name, int64_t sequence_of, const char* bytes,
                       int64_t size) {
  const ValueSpec spec = {.kind = sequence_of != 0 ? ValueKind::kSequence : ValueKind::kTensor,
                          .dtype = static_cast<DType>(sequence_of)};
  const absl::StatusOr<Value> value = ParseValueProto(spec, std::string_view(bytes, size));
  if (value.ok()) session->inputs.push_back({name, *value});
  return Failure(value.status());
}

Reply* SessionRun(Session* session, double seconds) {
  return Failure(Run(*session, seconds, nullptr));
}

// Each as an OptionalProto, which can hold any value.
Reply* SessionOutputs(const Session* session) {
  auto* reply = new Reply;
  for (const NamedValue& output : session->outputs) {
    reply->push_back(SerializeValueProto({.optional = true}, output.value).value_or(""));
  }
  return reply;
}

Reply* SessionProfile(Session* session) {
  Profile profile;
  auto* reply = new Reply;
  if (!Run(*session, 0, &profile).ok()) return reply;
  for (const StepProfile& step : profile) {
    AddRecord(*reply, step.op_type, step.place, step.output, step.seconds, step.flops,
              absl::StrJoin(step.rewrites, " "));
  }
  return reply;
}

Reply* ListOperators() {
  auto* reply = new Reply;
  for (const OperatorSupport& op : SupportedOperators()) {
    AddRecord(*reply, op.domain, op.name, absl::StrJoin(op.versions, ","), op.types.ToString(),
              op.note);
  }
  return reply;
}

int64_t BytesInUse() { return MemoryInUse(); }

// Returns the budget that was in force.
int64_t ExchangeMemoryBudget(int64_t bytes) {
  const int64_t before = MemoryBudget();
  SetMemoryBudget(bytes);
  return before;
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace onnxd
