// Reranking as Cohere's and Jina's clients ask for it, and as TEI's do.
#include <atomic>

#include "absl/strings/str_format.h"
#include "engine/base/status.h"
#include "server/http/tasks/task_json.h"
#include "server/http/tasks/task_routes.h"

namespace onnxd::rest {
namespace {

constexpr TaskNeed kReranker{[](TaskKind kind) { return kind == TaskKind::kRerank; }, "a reranker"};

absl::Status AddQueryAndTexts(const JsonValue& body, const Texts& texts, InferRequest& request) {
  request.task.truncate_by_default = true;
  ReadOptions(body, request.task);
  ASSIGN_OR_RETURN(const std::string* query, body.Required<std::string>("query"));
  RETURN_IF_ERROR(AddInput(kQueryInput, {*query}, request));
  return AddInput(kTextInput, texts, request);
}

absl::StatusOr<Texts> ReadDocuments(const JsonValue& body) {
  ASSIGN_OR_RETURN(const auto* documents, body.Required<JsonValue::Array>("documents"));
  Texts texts;
  for (const JsonValue& document : *documents) {
    const JsonValue* member = document.Find("text");
    const std::string* text = (member != nullptr ? *member : document).As<std::string>();
    if (text == nullptr) {
      return Invalid("document %d is %s; expected a string, or an object with \"text\"",
                     texts.size(), document.KindName());
    }
    texts.emplace_back(*text);
  }
  return texts;
}

// Ignoring a choice of other fields would give a wrong order.
absl::Status CheckRankFields(const JsonValue& body) {
  if (body.Find("rank_fields") == nullptr) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Texts fields, ReadTexts(body, "rank_fields"));
  if (fields.empty() || fields == Texts{"text"}) return absl::OkStatus();
  return Invalid("\"rank_fields\" is not supported: only a document's \"text\" is ranked");
}

std::string NewReplyId() {
  static std::atomic<uint64_t> next = std::chrono::system_clock::now().time_since_epoch().count();
  return absl::StrFormat("rerank-%x", next++);
}

absl::StatusOr<ReplyWriter> DecodeCohere(const TaskCall& call, InferRequest& request) {
  RETURN_IF_ERROR(CheckRankFields(call.body));
  ASSIGN_OR_RETURN(Texts texts, ReadDocuments(call.body));
  ASSIGN_OR_RETURN(const std::optional<int64_t> top_n, ReadCount(call.body, "top_n"));
  ASSIGN_OR_RETURN(const bool echo, call.body.Get("return_documents", false));
  RETURN_IF_ERROR(AddQueryAndTexts(call.body, texts, request));
  return [texts = std::move(texts), top_n, echo](const InferResponse& response, CountedJson& json) {
    const std::span<const float> scores = response.outputs[0].tensor.values<float>();
    json.BeginObject().Key("id").String(NewReplyId()).Key("model").String(response.model->name);
    json.Key("results").BeginArray();
    for (const int64_t i : BestFirst(scores, top_n)) {
      WriteNumber(scores[i], json.BeginObject().Key("index").Int(i).Key("relevance_score"));
      if (echo) json.Key("document").BeginObject().Key("text").String(texts[i]).EndObject();
      json.EndObject();
      RETURN_IF_ERROR(json.Count());
    }
    json.EndArray().Key("usage").BeginObject().Key("total_tokens").Int(response.usage.tokens);
    json.EndObject().EndObject();
    return absl::OkStatus();
  };
}

absl::StatusOr<ReplyWriter> DecodeTei(const TaskCall& call, InferRequest& request) {
  ASSIGN_OR_RETURN(Texts texts, ReadTexts(call.body, "texts"));
  ASSIGN_OR_RETURN(const bool echo, call.body.Get("return_text", false));
  RETURN_IF_ERROR(AddQueryAndTexts(call.body, texts, request));
  return [texts = std::move(texts), echo](const InferResponse& response, CountedJson& json) {
    const std::span<const float> scores = response.outputs[0].tensor.values<float>();
    json.BeginArray();
    for (const int64_t i : BestFirst(scores)) {
      WriteNumber(scores[i], json.BeginObject().Key("index").Int(i).Key("score"));
      if (echo) json.Key("text").String(texts[i]);
      json.EndObject();
      RETURN_IF_ERROR(json.Count());
    }
    json.EndArray();
    return absl::OkStatus();
  };
}

}  // namespace

void CohereRerank(Call& call, const Respond& respond) {
  ServeTask(call, respond, kReranker, DecodeCohere);
}

void TeiRerank(Call& call, const Respond& respond) {
  ServeTask(call, respond, kReranker, DecodeTei);
}

}  // namespace onnxd::rest
