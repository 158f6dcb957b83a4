// What all task routes do: choose the model, submit the request, and encode the reply.
#pragma once

#include <functional>
#include <string_view>
#include <variant>

#include "absl/status/statusor.h"
#include "server/common/json_reader.h"
#include "server/http/routes/call.h"
#include "server/http/tasks/event_stream.h"
#include "server/servables/counted_json.h"

namespace onnxd::rest {

// All that it refers to lives until the reply has been written.
struct TaskCall {
  // An object.
  const JsonValue& body;
  // Set in place of `body` if the client sent a file.
  std::string_view file;
  const TaskInfo& task;
};

using ReplyWriter = std::function<absl::Status(const InferResponse& response, CountedJson& json)>;

// How to write a reply: whole, or as a stream of events.
using TaskReply = std::variant<ReplyWriter, EventWriter>;

// Fills in the request's inputs, outputs and options, and returns how to write its reply.
using TaskDecoder =
    std::function<absl::StatusOr<TaskReply>(const TaskCall& call, InferRequest& request)>;

// With `takes_files`, a body that is no JSON object is a file.
void ServeTask(Call& call, const Respond& respond, const TaskNeed& need, TaskDecoder decode,
               bool takes_files = false);
// For a route that has found the model's name and a file in the body by itself.
void ServeFile(Call& call, const Respond& respond, const TaskNeed& need, TaskDecoder decode,
               std::string_view model, std::string_view file);

// Clients name a model as its hub does: "sentence-transformers/all-MiniLM-L6-v2".
std::string_view WithoutOrganization(std::string_view name);

inline constexpr TaskNeed kAnyTask{[](TaskKind) { return true; }, "a model with a task"};
inline constexpr TaskNeed kEmbedder{[](TaskKind kind) { return kind == TaskKind::kEmbedding; },
                                    "an embedding model"};
inline constexpr TaskNeed kGenerator{[](TaskKind kind) { return kind == TaskKind::kGeneration; },
                                     "a model that generates text"};

}  // namespace onnxd::rest
