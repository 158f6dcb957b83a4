#include "server/http/tasks/task_json.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <tuple>

#include "engine/base/status.h"
#include "engine/base/text.h"

namespace onnxd::rest {

absl::StatusOr<const JsonValue*> Member(const JsonValue& object, std::string_view key) {
  const JsonValue* member = object.Find(key);
  if (member == nullptr) return Invalid("%s is missing", Quoted(key));
  return member;
}

std::span<const JsonValue> Items(const JsonValue& value) {
  const auto* list = value.As<JsonValue::Array>();
  return list != nullptr ? std::span<const JsonValue>(*list) : std::span(&value, 1);
}

absl::StatusOr<Texts> ReadTexts(const JsonValue& object, std::string_view key) {
  ASSIGN_OR_RETURN(const JsonValue* member, Member(object, key));
  Texts texts;
  for (const JsonValue& item : Items(*member)) {
    if (item.As<std::string>() == nullptr) {
      return Invalid("%s has %s; expected a string or an array of strings", Quoted(key),
                     item.KindName());
    }
    texts.emplace_back(*item.As<std::string>());
  }
  return texts;
}

absl::StatusOr<std::optional<int64_t>> ReadCount(const JsonValue& object, std::string_view key) {
  ASSIGN_OR_RETURN(const int64_t* count, object.Optional<int64_t>(key));
  if (count == nullptr) return std::nullopt;
  if (*count < 1) return Invalid("%s is %d; expected 1 or more", Quoted(key), *count);
  return *count;
}

absl::StatusOr<std::string> PackTokenIds(const JsonValue& ids, std::string_view key) {
  std::string bytes;
  for (const JsonValue& item : Items(ids)) {
    const int64_t* id = item.As<int64_t>();
    if (id == nullptr || *id < 0 || *id > std::numeric_limits<int32_t>::max()) {
      return Invalid("%s mixes token ids with other values", Quoted(key));
    }
    const auto narrow = static_cast<int32_t>(*id);
    bytes.append(reinterpret_cast<const char*>(&narrow), sizeof(narrow));
  }
  return bytes;
}

void ReadOptions(const JsonValue& object, TaskOptions& options) {
  for (const auto& [key, value] : *object.As<JsonValue::Object>()) options.Set(key, value);
}

absl::Status AddInput(std::string_view name, const Texts& texts, InferRequest& request) {
  ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate(DType::kString, Shape{std::ssize(texts)}));
  std::copy(texts.begin(), texts.end(), tensor.mutable_data<std::string>());
  RETURN_IF_ERROR(tensor.ReserveCharacters());
  request.inputs.push_back({std::string(name), std::move(tensor)});
  return absl::OkStatus();
}

absl::Status AddPairs(const TaskInfo& task, const Texts& firsts, const Texts& seconds,
                      InferRequest& request) {
  const bool reranks = task.kind == TaskKind::kRerank;
  if (reranks && std::ranges::count(seconds, nullptr, &std::string_view::data) > 0) {
    return Invalid(
        "the model is a reranker, so it scores pairs of a query and a text. For single texts, set "
        "\"task\" to text-classification in its onnxd.json");
  }
  RETURN_IF_ERROR(AddInput(reranks ? kQueryInput : kTextInput, firsts, request));
  return AddInput(reranks ? kTextInput : kTextPairInput, seconds, request);
}

void AskForScores(const TaskInfo& task, InferRequest& request) {
  request.outputs = {{std::string(task.kind == TaskKind::kRerank ? kScoreOutput : kScoresOutput)}};
}

std::vector<int64_t> BestFirst(std::span<const float> scores, std::optional<int64_t> count) {
  std::vector<int64_t> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  const int64_t kept = std::min(count.value_or(std::ssize(order)), std::ssize(order));
  std::ranges::partial_sort(order, order.begin() + kept, {}, [&](int64_t i) {
    return std::tuple(std::isnan(scores[i]), std::isnan(scores[i]) ? 0 : -scores[i], i);
  });
  order.resize(kept);
  return order;
}

std::string_view TextOf(const InferResponse& response, std::string_view name) {
  const auto found = std::ranges::find(response.outputs, name, &InferOutput::name);
  if (found == response.outputs.end()) return {};
  return *found->tensor.data<std::string>();
}

std::span<const float> Row(const Tensor& output, int64_t index) {
  const int64_t size = output.size() / output.dim(0);
  return output.values<float>().subspan(index * size, size);
}

void WriteNumber(float value, JsonWriter& json) {
  std::isfinite(value) ? json.Float(value) : json.Raw("null");
}

void WriteNumbers(std::span<const float> values, JsonWriter& json) {
  json.BeginArray();
  for (const float value : values) WriteNumber(value, json);
  json.EndArray();
}

absl::Status WriteRows(const InferResponse& response, CountedJson& json) {
  const Tensor& rows = response.outputs[0].tensor;
  json.BeginArray();
  for (int64_t i = 0; i < rows.dim(0); ++i) {
    WriteNumbers(Row(rows, i), json);
    RETURN_IF_ERROR(json.Count());
  }
  json.EndArray();
  return absl::OkStatus();
}

ReplyWriter LabelsWriter(const TaskInfo& task, bool nested, std::optional<int64_t> top_k) {
  return [&task, nested, top_k](const InferResponse& response, CountedJson& json) {
    const Tensor& scores = response.outputs[0].tensor;
    if (nested) json.BeginArray();
    for (int64_t i = 0; i < scores.dim(0); ++i) {
      const std::span<const float> row = Row(scores, i);
      json.BeginArray();
      for (const int64_t label : BestFirst(row, top_k)) {
        WriteNumber(row[label],
                    json.BeginObject().Key("label").String(task.labels[label]).Key("score"));
        json.EndObject();
        RETURN_IF_ERROR(json.Count());
      }
      json.EndArray();
    }
    if (nested) json.EndArray();
    return absl::OkStatus();
  };
}

ReplyWriter JsonOutputWriter(bool nested) {
  return [nested](const InferResponse& response, CountedJson& json) {
    if (nested) json.BeginArray();
    for (const std::string& item : response.outputs[0].tensor.values<std::string>()) {
      json.Raw(item);
      RETURN_IF_ERROR(json.Count());
    }
    if (nested) json.EndArray();
    return absl::OkStatus();
  };
}

}  // namespace onnxd::rest
