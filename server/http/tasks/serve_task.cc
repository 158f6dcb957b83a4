#include "server/http/tasks/serve_task.h"

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/api/retry_request.h"
#include "server/api/worker_pool.h"
#include "server/http/routes/infer_json.h"
#include "server/servables/transient_faults.h"

namespace onnxd::rest {
namespace {

struct ParsedBody {
  JsonTree tree{.root = {JsonValue::Object()}};
  std::string_view file;
  std::string model;
};

absl::Status Parse(const Call& call, bool takes_files, ParsedBody& parsed) {
  const std::string_view start =
      absl::StripLeadingAsciiWhitespace(absl::StripPrefix(call.body, "\xEF\xBB\xBF"));
  parsed.model = call.name;
  if (takes_files && !start.empty() && !start.starts_with('{')) {
    parsed.file = call.body;
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(parsed.tree, ParseJson(call.body));
  ASSIGN_OR_RETURN(const std::string model, parsed.tree.root.Get<std::string>("model", ""));
  if (parsed.tree.root.As<JsonValue::Object>() == nullptr) {
    return Invalid("expected a JSON object, but got an array");
  }
  if (parsed.model.empty()) parsed.model = WithoutOrganization(model);
  return absl::OkStatus();
}

absl::StatusOr<HttpResponse> Encode(const Call& call, const InferResponse& result,
                                    const ReplyWriter& write) {
  CountedJson json({.cancelled = call.cancelled});
  RETURN_IF_ERROR(write(result, json));
  HttpResponse response{.body = json.Take(), .memory = json.TakeMemory()};
  if (result.usage.truncated_inputs > 0) {
    response.headers.emplace_back("Onnxd-Truncated", absl::StrCat(result.usage.truncated_inputs));
  }
  return response;
}

bool IsSlowReply(const Call& call, const InferResponse& result) {
  // A reply may repeat the request's texts.
  constexpr size_t kSlowBodyBytes = 64 << 10;
  return call.body.size() > kSlowBodyBytes || IsSlowToEncode(result.outputs, {}, true);
}

// `write` is used only if the request succeeds, and must then be a ReplyWriter.
InferCallback Replier(Call& call, const Respond& respond, std::shared_ptr<const ParsedBody> parsed,
                      absl::StatusOr<TaskReply> write) {
  return [&call, respond, parsed = std::move(parsed),
          write = std::move(write)](absl::StatusOr<InferResponse> result) {
    if (!result.ok()) return respond(ErrorResponse(result.status()));
    const bool is_slow = IsSlowReply(call, *result);
    auto reply = [&call, respond, parsed, write = std::get<ReplyWriter>(*write),
                  response = *std::move(result)] {
      respond(ResponseOrError(Encode(call, response, write)));
    };
    is_slow ? call.api.codec_threads().Run(std::move(reply)) : reply();
  };
}

// For a request that lacked memory in on-demand mode, where Api::Infer can evict busy models. It
// must hold no weights while it waits, so it is decoded for the version's `stand_in`.
void SubmitAgain(Call& call, const Respond& respond, const ModelVersionPtr& stand_in,
                 const std::shared_ptr<const ParsedBody>& parsed, const TaskDecoder& decode) {
  InferRequest request{.model_name = stand_in->name,
                       .model_version = absl::StrCat(stand_in->version),
                       .control = {.cancelled = call.cancelled},
                       .trace = {call.request.record}};
  absl::StatusOr<TaskReply> write =
      decode({parsed->tree.root, parsed->file, *stand_in->servable->task()}, request);
  request.malformed = write.status();
  if (write.ok()) {
    *write = ReplyWriter([stand_in, write = std::get<ReplyWriter>(*write)](
                             const InferResponse& response, CountedJson& json) {
      const TaskInfo& expected = *stand_in->servable->task();
      const TaskInfo* ran = response.model->servable->task();
      if (ran != nullptr && ran->kind == expected.kind && ran->labels == expected.labels) {
        return write(response, json);
      }
      return absl::UnavailableError("model " + Quoted(stand_in->name) + " has just changed");
    });
  }
  call.api.Infer(std::move(request), Replier(call, respond, parsed, std::move(write)));
}

void Submit(Call& call, const Respond& respond, const ModelVersionPtr& model,
            std::shared_ptr<const ParsedBody> parsed, const TaskDecoder& decode) {
  InferRequest request{.control = {.cancelled = call.cancelled}, .trace = {call.request.record}};
  absl::StatusOr<TaskReply> write =
      decode({parsed->tree.root, parsed->file, *model->servable->task()}, request);
  request.malformed = write.status();
  if (write.ok() && std::holds_alternative<EventWriter>(*write)) {
    request.task.generation.stream = true;
    const auto events = std::make_shared<EventStream>(respond, call.error_form,
                                                      std::get<EventWriter>(*std::move(write)));
    auto done = [events, parsed](const absl::StatusOr<InferResponse>& last) {
      events->Finish(last);
    };
    return SubmitRequest(model, std::move(request), std::move(done), events);
  }
  auto retry = [&call, respond, parsed, decode, name = model->name,
                version = model->version](const absl::Status& failure) {
    if (!absl::IsResourceExhausted(failure) || !IsMemoryShortage(failure.message())) return false;
    const ModelVersionPtr found = call.api.Find(name, absl::StrCat(version)).value_or(nullptr);
    if (found == nullptr || found->slot == nullptr || found->servable->task() == nullptr) {
      return false;
    }
    call.api.codec_threads().Run([=, &call] { SubmitAgain(call, respond, found, parsed, decode); });
    return true;
  };
  SubmitWithRetry(model, std::move(request),
                  Replier(call, respond, std::move(parsed), std::move(write)), nullptr,
                  std::move(retry));
}

void AwaitAndSubmit(Call& call, const Respond& respond, const TaskNeed& need, TaskDecoder decode,
                    const std::shared_ptr<const ParsedBody>& parsed) {
  call.api.AcquireForTask(parsed->model, need, call.version, {.cancelled = call.cancelled},
                          [&call, respond, decode = std::move(decode),
                           parsed](const absl::StatusOr<ModelVersionPtr>& model) {
                            if (!model.ok()) return respond(ErrorResponse(model.status()));
                            Submit(call, respond, *model, parsed, decode);
                          });
}

}  // namespace

std::string_view WithoutOrganization(std::string_view name) {
  return name.substr(name.rfind('/') + 1);
}

void ServeTask(Call& call, const Respond& respond, const TaskNeed& need, TaskDecoder decode,
               bool takes_files) {
  const auto parsed = std::make_shared<ParsedBody>();
  if (const absl::Status status = Parse(call, takes_files, *parsed); !status.ok()) {
    return respond(ErrorResponse(status));
  }
  AwaitAndSubmit(call, respond, need, std::move(decode), parsed);
}

void ServeFile(Call& call, const Respond& respond, const TaskNeed& need, TaskDecoder decode,
               std::string_view model, std::string_view file) {
  const auto parsed = std::make_shared<ParsedBody>();
  parsed->model = call.name.empty() ? model : call.name;
  parsed->file = file;
  AwaitAndSubmit(call, respond, need, std::move(decode), parsed);
}

}  // namespace onnxd::rest
