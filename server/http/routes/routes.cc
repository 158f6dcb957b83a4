#include "server/http/routes/routes.h"

#include <algorithm>
#include <deque>
#include <span>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/api/admin_verbs.h"
#include "server/api/worker_pool.h"
#include "server/common/json_writer.h"
#include "server/http/routes/activity_routes.h"
#include "server/http/routes/admin_routes.h"
#include "server/http/routes/extension_routes.h"
#include "server/http/routes/page_route.h"
#include "server/http/routes/predict_route.h"
#include "server/http/routes/v2_routes.h"
#include "server/http/tasks/task_routes.h"
#include "server/http/transport/compression.h"
#include "server/metrics/call_record.h"

namespace onnxd {
namespace {

using enum Privilege;
using Answer = absl::StatusOr<HttpResponse> (*)(Call&);

template <Answer answer>
void Inline(Call& call, const Respond& respond) {
  respond(ResponseOrError(answer(call)));
}

template <Answer answer>
void InBackground(Call& call, const Respond& respond) {
  RespondFromBackground(call.api, respond, [&call] { return answer(call); });
}

// For an answer that reads the store's folders, or grows with the number of models or nodes.
template <Answer answer>
void OffNetworkThread(Call& call, const Respond& respond) {
  call.api.codec_threads().Run([&call, respond] { Inline<answer>(call, respond); });
}

// For an answer about the model in the path.
template <Answer answer>
void AboutModel(Call& call, const Respond& respond) {
  call.api.AwaitModel(call.name, call.version, [&call, respond](const absl::Status& status) {
    respond(ResponseOrError(status.ok() ? answer(call) : status));
  });
}

// For an answer that shows the tensors or the task of that model.
template <Answer answer>
void Describing(Call& call, const Respond& respond) {
  call.api.AwaitDescription(call.name, call.version, {.cancelled = call.cancelled},
                            [&call, respond](const absl::Status& status) {
                              respond(ResponseOrError(status.ok() ? answer(call) : status));
                            });
}

absl::StatusOr<HttpResponse> ListRoutes(Call&);

absl::StatusOr<HttpResponse> NoCudaMemory(Call&) {
  return Unsupported("onnxd has no CUDA shared memory");
}

struct Route {
  std::string_view method;
  // {name} and {version} take one segment each, less any suffix, and * takes all the rest.
  std::string_view path;
  Privilege privilege;
  // Exactly one of the two handlers is set.
  CallHandler with_body = nullptr;
  Admission (*streaming)(Call) = nullptr;
  const AdminVerb* verb = nullptr;
  ErrorForm error_form = ErrorForm::kPlain;
};

// The first route that matches wins. kTaskRoutes and the routes of AdminVerbs() follow these.
constexpr Route kRoutes[] = {
    {"GET", "/metrics", kNone, Inline<rest::Metrics>},
    {"GET", "/v2/health/live", kNone, Inline<rest::Live>},
    {"GET", "/v2/health/ready", kNone, Inline<rest::Ready>},
    // The metrics port has only the routes above.
    {"POST", "/v2/models/{name}/infer", kInference, rest::Infer},
    {"POST", "/v2/models/{name}/versions/{version}/infer", kInference, rest::Infer},
    {"POST", "/v2/models/{name}/generate", kInference, rest::TritonGenerate},
    {"POST", "/v2/models/{name}/versions/{version}/generate", kInference, rest::TritonGenerate},
    {"POST", "/v2/models/{name}/generate_stream", kInference, rest::TritonGenerateStream},
    {"POST", "/v2/models/{name}/versions/{version}/generate_stream", kInference,
     rest::TritonGenerateStream},
    {"GET", "/v2", kInference, Inline<rest::ServerMetadata>},
    {"GET", "/v2/models/stats", kInference, Inline<rest::ModelStatistics>},
    {"GET", "/v2/models/{name}", kInference, Describing<rest::ModelMetadata>},
    {"GET", "/v2/models/{name}/versions/{version}", kInference, Describing<rest::ModelMetadata>},
    {"GET", "/v2/models/{name}/ready", kInference, AboutModel<rest::ModelReady>},
    {"GET", "/v2/models/{name}/versions/{version}/ready", kInference, AboutModel<rest::ModelReady>},
    {"GET", "/v2/models/{name}/config", kInference, Describing<rest::ModelConfig>},
    {"GET", "/v2/models/{name}/versions/{version}/config", kInference,
     Describing<rest::ModelConfig>},
    {"GET", "/v2/models/{name}/stats", kInference, AboutModel<rest::ModelStatistics>},
    {"GET", "/v2/models/{name}/versions/{version}/stats", kInference,
     AboutModel<rest::ModelStatistics>},
    {"POST", "/v2/repository/index", kInference, OffNetworkThread<rest::RepositoryIndex>},
    {"POST", "/v2/repository/models/{name}/load", kAdmin, InBackground<rest::Load>},
    {"POST", "/v2/repository/models/{name}/unload", kAdmin, InBackground<rest::Unload>},
    {"GET", "/v2/trace/setting", kInference, Inline<rest::TraceSettingsRoute>},
    {"GET", "/v2/models/{name}/trace/setting", kInference, Inline<rest::TraceSettingsRoute>},
    {"GET", "/v2/logging", kInference, Inline<rest::LogSettingsRoute>},
    // These three are admin calls if they change something.
    {"POST", "/v2/trace/setting", kInference, Inline<rest::TraceSettingsRoute>},
    {"POST", "/v2/models/{name}/trace/setting", kInference, Inline<rest::TraceSettingsRoute>},
    {"POST", "/v2/logging", kInference, Inline<rest::LogSettingsRoute>},
    {"GET", "/v2/systemsharedmemory/status", kInference, Inline<rest::SharedMemoryStatus>},
    {"GET", "/v2/systemsharedmemory/region/{name}/status", kInference,
     Inline<rest::SharedMemoryStatus>},
    {"POST", "/v2/systemsharedmemory/region/{name}/register", kAdmin,
     InBackground<rest::RegisterSharedMemory>},
    {"POST", "/v2/systemsharedmemory/region/{name}/unregister", kAdmin,
     InBackground<rest::UnregisterSharedMemory>},
    {"POST", "/v2/systemsharedmemory/unregister", kAdmin,
     InBackground<rest::UnregisterSharedMemory>},
    {"POST", "/v2/cudasharedmemory/unregister", kInference, Inline<rest::UnregisterAllCudaMemory>},
    {"*", "/v2/cudasharedmemory/*", kInference, Inline<NoCudaMemory>},

    {"POST", "/v1/models/{name}:predict", kInference, rest::Predict},
    {"GET", "/v1/models/{name}", kInference, AboutModel<rest::DescribeModel>, nullptr, nullptr,
     ErrorForm::kOpenAi},
    {"POST", "/models/{name}", kInference, rest::HubInference, nullptr, nullptr, ErrorForm::kTei},
    {"POST", "/", kInference, rest::HubInference, nullptr, nullptr, ErrorForm::kTei},
    {"GET", "/health", kNone, Inline<rest::Ready>},
    {"GET", "/models/{name}/health", kInference, AboutModel<rest::ModelReady>},

    {"GET", "/onnxd/v1/traffic", kAdmin, OffNetworkThread<rest::Traffic>},
    {"GET", "/onnxd/v1/models/{name}/traffic", kAdmin, Inline<rest::Traffic>},
    {"GET", "/onnxd/v1/models/{name}/profile", kAdmin, OffNetworkThread<rest::NodeProfile>},
    {"POST", "/onnxd/v1/models/{name}/profile", kAdmin, OffNetworkThread<rest::NodeProfile>},

    {"GET", "/", kNone, Inline<rest::PageFile>},
    {"GET", "/page/{name}", kNone, Inline<rest::PageFile>},
    {"GET", "/onnxd/v1", kInference, Inline<ListRoutes>},
    {"GET", "/onnxd/v1/models/{name}/example", kInference, InBackground<rest::ModelExample>},
    {"GET", "/onnxd/v1/models/{name}/versions/{version}/example", kInference,
     InBackground<rest::ModelExample>},
};
constexpr size_t kMetricsRoutes = 3;

struct TaskRoute {
  std::string_view method;
  std::string_view path;
  CallHandler handler;
  ErrorForm error_form;
};

// Each takes the inference token, and also answers under /models/{name}.
constexpr TaskRoute kTaskRoutes[] = {
    {"GET", "/v1/models", AboutModel<rest::ListModels>, ErrorForm::kOpenAi},
    {"POST", "/v1/embeddings", rest::OpenAiEmbeddings, ErrorForm::kOpenAi},
    {"POST", "/v1/chat/completions", rest::OpenAiChat, ErrorForm::kOpenAi},
    {"POST", "/v1/completions", rest::OpenAiCompletions, ErrorForm::kOpenAi},
    {"POST", "/v1/audio/transcriptions", rest::OpenAiTranscription, ErrorForm::kOpenAi},
    {"POST", "/v1/rerank", rest::CohereRerank, ErrorForm::kPlain},
    {"POST", "/v2/rerank", rest::CohereRerank, ErrorForm::kPlain},
    {"POST", "/embed", rest::TeiEmbed, ErrorForm::kTei},
    {"POST", "/rerank", rest::TeiRerank, ErrorForm::kTei},
    {"POST", "/predict", rest::TeiPredict, ErrorForm::kTei},
    {"POST", "/tokenize", rest::TeiTokenize, ErrorForm::kTei},
    {"GET", "/info", Describing<rest::TeiInfo>, ErrorForm::kTei},
};

std::span<const Route> AllRoutes() {
  static const auto* const routes = [] {
    auto* all = new std::vector<Route>(std::begin(kRoutes), std::end(kRoutes));
    static auto* const paths = new std::deque<std::string>;
    for (const auto& [method, path, handler, error_form] : kTaskRoutes) {
      for (const char* prefix : {"", "/models/{name}"}) {
        all->push_back({method, paths->emplace_back(absl::StrCat(prefix, path)), kInference,
                        handler, nullptr, nullptr, error_form});
      }
    }
    for (const AdminVerb& verb : AdminVerbs()) {
      const bool is_unary = verb.kind == AdminVerb::Kind::kUnary;
      for (const auto& [method, path] : verb.routes) {
        all->push_back({method, path, verb.privilege,
                        is_unary ? &InBackground<rest::CallAdminVerb> : nullptr,
                        is_unary ? nullptr : &rest::ReceiveModel, &verb});
      }
    }
    return all;
  }();
  return *routes;
}

absl::StatusOr<HttpResponse> ListRoutes(Call&) {
  JsonWriter json;
  json.BeginObject().Key("routes").BeginArray();
  for (const Route& route : AllRoutes()) {
    json.BeginObject().Key("method").String(route.method).Key("path").String(route.path);
    json.Key("token").String(route.privilege == kNone    ? "none"
                             : route.privilege == kAdmin ? "admin"
                                                         : "inference");
    json.EndObject();
  }
  return HttpResponse{.body = json.EndArray().EndObject().Take()};
}

absl::StatusOr<std::string> PercentDecoded(std::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    std::string byte(1, text[i]);
    if (text[i] == '%') {
      if (i + 2 >= text.size() || !absl::HexStringToBytes(text.substr(i + 1, 2), &byte)) {
        return Invalid("the path has a %% that two hex digits do not follow, in %s", Quoted(text));
      }
      i += 2;
    }
    decoded += byte;
  }
  return decoded;
}

// The path is split before it is decoded, so an encoded slash stays within its segment.
struct Match {
  std::string_view name;
  std::string_view version;
};

std::string_view TakeSegment(std::string_view& path) {
  const std::string_view segment = path.substr(0, path.find('/', 1));
  path.remove_prefix(segment.size());
  return segment;
}

std::optional<Match> MatchPath(std::string_view pattern, std::string_view path) {
  Match match;
  while (!pattern.empty()) {
    const std::string_view wanted = TakeSegment(pattern);
    const std::string_view found = TakeSegment(path);
    if (wanted == "/*") return match;
    const std::string_view suffix = wanted.substr(wanted.find('}') + 1);
    if (wanted.starts_with("/{") && found.size() > 1 + suffix.size() && found.ends_with(suffix)) {
      (wanted.starts_with("/{name}") ? match.name : match.version) =
          found.substr(1, found.size() - 1 - suffix.size());
    } else if (wanted != found) {
      return std::nullopt;
    }
  }
  return path.empty() || path == "/" ? std::optional(match) : std::nullopt;
}

Admission Admit(Api& api, const Route& route, const Match& match, int64_t max_bytes,
                HttpRequest& request) {
  Caller caller{.peer = request.peer,
                .authorization = std::string(request.Header("Authorization")),
                .host = std::string(request.Header("Host")),
                .origin = std::string(request.Header("Origin"))};
  absl::Status status = api.Authorize(caller, route.privilege);
  absl::StatusOr<std::string> name = PercentDecoded(match.name);
  absl::StatusOr<std::string> version = PercentDecoded(match.version);
  if (request.record != nullptr && absl::StrContains(route.path, "/models/{name}")) {
    request.record->NameModel(name.value_or(""), version.value_or(""));
  }
  status.Update(name.status());
  status.Update(version.status());
  if (!status.ok()) return InForm(route.error_form, ErrorResponse(status));

  const std::string encoding(request.Header("Content-Encoding"));
  Call call{
      api,        std::move(request), std::move(caller), *std::move(name), *std::move(version),
      route.verb, route.error_form};
  // Routes that need no token refuse a body, so that anonymous clients cannot make the server
  // buffer one.
  if (route.privilege == kNone && call.request.content_length != 0) {
    return ErrorResponse(Invalid("this route takes no body"));
  }
  Admission admission = route.streaming != nullptr
                            ? route.streaming(std::move(call))
                            : WholeBody(std::move(call), max_bytes, route.with_body);
  auto* exchange = std::get_if<std::unique_ptr<Exchange>>(&admission);
  return exchange == nullptr ? std::move(admission) : WithInflation(encoding, std::move(*exchange));
}

}  // namespace

HttpHandler RestHandler(Api& api, const TransportOptions& options, HttpRole role) {
  const std::span<const Route> routes =
      role == HttpRole::kMetrics ? AllRoutes().first(kMetricsRoutes) : AllRoutes();
  return [&api, routes, max_bytes = options.max_request_bytes](HttpRequest request) -> Admission {
    const std::string path = request.target.substr(0, request.target.find('?'));
    std::vector<std::string_view> allowed;
    for (const Route& route : routes) {
      const std::optional<Match> match = MatchPath(route.path, path);
      if (!match) continue;
      if (route.method == request.method || route.method == "*") {
        return Admit(api, route, *match, max_bytes, request);
      }
      if (std::ranges::count(allowed, route.method) == 0) allowed.push_back(route.method);
    }
    if (allowed.empty()) {
      return ErrorResponse(absl::NotFoundError(absl::StrCat("there is no route ", Quoted(path),
                                                            routes.size() == kMetricsRoutes
                                                                ? " on the metrics port"
                                                                : "; GET /onnxd/v1 lists them")));
    }
    HttpResponse response =
        ErrorResponse(Invalid("%s takes %s, but got %s", Quoted(path),
                              absl::StrJoin(allowed, " or "), Printable(request.method)),
                      405);
    response.headers.emplace_back("Allow", absl::StrJoin(allowed, ", "));
    return response;
  };
}

}  // namespace onnxd
