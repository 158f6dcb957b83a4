// OpenAI's /v1/chat/completions and /v1/completions.
#include <algorithm>
#include <chrono>
#include <random>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_format.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/http/tasks/task_json.h"
#include "server/http/tasks/task_routes.h"

namespace onnxd::rest {
namespace {

constexpr int64_t kUsualCompletionTokens = 16;

void WriteUsage(const TokenUsage& usage, JsonWriter& json) {
  json.Key("usage").BeginObject().Key("prompt_tokens").Int(usage.tokens);
  json.Key("completion_tokens").Int(usage.generated_tokens);
  json.Key("total_tokens").Int(usage.tokens + usage.generated_tokens);
  json.Key("prompt_tokens_details").BeginObject().Key("cached_tokens").Int(usage.cached_tokens);
  json.EndObject().EndObject();
}

// The members of an item of kLogprobsOutput, which the server wrote itself.
const std::string& TokenOf(const JsonValue& item) { return *item.Find("token")->As<std::string>(); }
double LogprobOf(const JsonValue& item) { return *item.Find("logprob")->Number(); }

int64_t CountCharacters(const JsonValue& item) {
  return std::ranges::count_if(Items(*item.Find("bytes")), [](const JsonValue& byte) {
    return (*byte.As<int64_t>() & 0xc0) != 0x80;
  });
}

// The likeliest tokens and the chosen one, by their text.
void WriteAlternatives(const JsonValue& item, JsonWriter& json) {
  // Tokens that hold part of a character may have the same text.
  absl::flat_hash_set<std::string_view> seen;
  const auto write = [&](const JsonValue& each) {
    if (seen.insert(TokenOf(each)).second) json.Key(TokenOf(each)).Double(LogprobOf(each));
  };
  json.BeginObject();
  std::ranges::for_each(Items(*item.Find("top_logprobs")), write);
  write(item);
  json.EndObject();
}

// Writes one request's reply, whole or as events.
class Completion {
 public:
  Completion(bool is_chat, bool has_logprobs, bool streams_usage)
      : is_chat_(is_chat), has_logprobs_(has_logprobs), streams_usage_(streams_usage) {
    thread_local std::random_device random;
    id_ = absl::StrFormat("%s-%08x%08x%08x", is_chat ? "chatcmpl" : "cmpl", random(), random(),
                          random());
  }

  absl::Status WriteWhole(const InferResponse& response, CountedJson& json) {
    BeginChoices(response, "chat.completion", json);
    json.BeginObject().Key("index").Int(0);
    if (is_chat_) json.Key("message").BeginObject().Key("role").String("assistant");
    json.Key(is_chat_ ? "content" : "text").String(TextOf(response, kGeneratedTextOutput));
    if (is_chat_) json.EndObject();
    RETURN_IF_ERROR(WriteLogprobs(response, json));
    json.Key("finish_reason").String(TextOf(response, kFinishReasonOutput)).EndObject().EndArray();
    WriteUsage(response.usage, json);
    json.EndObject();
    return json.Count();
  }

  absl::Status WriteEvents(const InferResponse& piece, bool last, Events& events) {
    if (is_chat_ && !std::exchange(has_sent_role_, true)) {
      JsonWriter json = BeginChoiceEvent(piece);
      json.Key("delta").Raw(R"({"role":"assistant","content":""})").Key("logprobs").Raw("null");
      events.Add(EndChoiceEvent("", json));
    }
    const std::string_view text = TextOf(piece, kGeneratedTextOutput);
    // A chat's finish reason has an event of its own.
    if (!is_chat_ || !text.empty() || HasTokens(piece)) {
      JsonWriter json = BeginChoiceEvent(piece);
      is_chat_ ? json.Key("delta").BeginObject().Key("content").String(text).EndObject()
               : json.Key("text").String(text);
      RETURN_IF_ERROR(WriteLogprobs(piece, json));
      events.Add(EndChoiceEvent(is_chat_ ? "" : TextOf(piece, kFinishReasonOutput), json));
    }
    if (last) WriteLastEvents(piece, events);
    return absl::OkStatus();
  }

 private:
  static constexpr std::string_view kChatChunk = "chat.completion.chunk";

  static bool HasTokens(const InferResponse& piece) {
    const std::string_view logprobs = TextOf(piece, kLogprobsOutput);
    return !logprobs.empty() && logprobs != "[]";
  }

  void BeginChoices(const InferResponse& response, std::string_view chat_object,
                    JsonWriter& json) const {
    json.BeginObject().Key("id").String(id_);
    json.Key("object").String(is_chat_ ? chat_object : "text_completion");
    json.Key("created").Int(created_).Key("model").String(response.model->name);
    json.Key("choices").BeginArray();
  }

  JsonWriter BeginChoiceEvent(const InferResponse& piece) const {
    JsonWriter json;
    BeginChoices(piece, kChatChunk, json);
    json.BeginObject().Key("index").Int(0);
    return json;
  }

  std::string EndChoiceEvent(std::string_view finish_reason, JsonWriter& json) const {
    json.Key("finish_reason");
    (finish_reason.empty() ? json.Raw("null") : json.String(finish_reason)).EndObject().EndArray();
    if (streams_usage_) json.Key("usage").Raw("null");
    return json.EndObject().Take();
  }

  void WriteLastEvents(const InferResponse& last, Events& events) const {
    if (is_chat_) {
      JsonWriter json = BeginChoiceEvent(last);
      json.Key("delta").Raw("{}").Key("logprobs").Raw("null");
      events.Add(EndChoiceEvent(TextOf(last, kFinishReasonOutput), json));
    }
    if (streams_usage_) {
      JsonWriter json;
      BeginChoices(last, kChatChunk, json);
      WriteUsage(last.usage, json.EndArray());
      events.Add(json.EndObject().text());
    }
    events.Add("[DONE]");
  }

  absl::Status WriteLogprobs(const InferResponse& response, JsonWriter& json) {
    const std::string_view list = HasTokens(response) ? TextOf(response, kLogprobsOutput) : "[]";
    json.Key("logprobs");
    if (!has_logprobs_) {
      json.Raw("null");
    } else if (is_chat_) {
      json.BeginObject().Key("content").Raw(list).EndObject();
    } else {
      ASSIGN_OR_RETURN(const JsonTree tokens, ParseJsonFile(std::string(list)));
      WriteLogprobColumns(Items(tokens.root), json);
    }
    return absl::OkStatus();
  }

  // The older form, of /v1/completions.
  void WriteLogprobColumns(std::span<const JsonValue> items, JsonWriter& json) {
    json.BeginObject().Key("tokens").BeginArray();
    for (const JsonValue& item : items) json.String(TokenOf(item));
    json.EndArray().Key("token_logprobs").BeginArray();
    for (const JsonValue& item : items) json.Double(LogprobOf(item));
    json.EndArray().Key("top_logprobs").BeginArray();
    for (const JsonValue& item : items) WriteAlternatives(item, json);
    json.EndArray().Key("text_offset").BeginArray();
    for (const JsonValue& item : items) {
      json.Int(text_offset_);
      text_offset_ += CountCharacters(item);
    }
    json.EndArray().EndObject();
  }

  const bool is_chat_;
  const bool has_logprobs_;
  const bool streams_usage_;
  std::string id_;
  const int64_t created_ = std::chrono::system_clock::to_time_t(std::chrono::system_clock::now());
  bool has_sent_role_ = false;
  // The characters of the tokens so far.
  int64_t text_offset_ = 0;
};

absl::StatusOr<TaskReply> ReplyTo(const TaskCall& call, const InferRequest& request, bool is_chat) {
  bool streams_usage = false;
  ASSIGN_OR_RETURN(const auto* members, call.body.Optional<JsonValue::Object>("stream_options"));
  if (members != nullptr) {
    ASSIGN_OR_RETURN(streams_usage, call.body.Find("stream_options")->Get("include_usage", false));
  }
  const GenerationOptions& options = request.task.generation;
  const auto completion =
      std::make_shared<Completion>(is_chat, options.logprobs.has_value(), streams_usage);
  if (options.stream) return EventWriter(std::bind_front(&Completion::WriteEvents, completion));
  return ReplyWriter(std::bind_front(&Completion::WriteWhole, completion));
}

// Refuses a long string before it is copied.
absl::Status WriteMessages(const JsonValue& value, int64_t max_text_bytes, CountedJson& json) {
  const auto write_text = [&](const std::string& text, auto write) {
    if (std::ssize(text) > max_text_bytes) {
      return Invalid("\"messages\" has a text of %d bytes, and --max-text-bytes allows %d",
                     text.size(), max_text_bytes);
    }
    (json.*write)(text);
    return absl::OkStatus();
  };
  if (const auto* members = value.As<JsonValue::Object>()) {
    json.BeginObject();
    for (const auto& [key, member] : *members) {
      RETURN_IF_ERROR(write_text(key, &JsonWriter::Key));
      RETURN_IF_ERROR(WriteMessages(member, max_text_bytes, json));
    }
    json.EndObject();
  } else if (const auto* items = value.As<JsonValue::Array>()) {
    json.BeginArray();
    for (const JsonValue& item : *items) RETURN_IF_ERROR(WriteMessages(item, max_text_bytes, json));
    json.EndArray();
  } else if (const auto* text = value.As<std::string>()) {
    RETURN_IF_ERROR(write_text(*text, &JsonWriter::String));
  } else if (const auto* flag = value.As<bool>()) {
    json.Bool(*flag);
  } else if (const auto* whole = value.As<int64_t>()) {
    json.Int(*whole);
  } else {
    value.Number() ? json.Double(*value.Number()) : json.Raw("null");
  }
  return json.Count();
}

absl::StatusOr<TaskReply> DecodeChat(const TaskCall& call, InferRequest& request) {
  ReadOptions(call.body, request.task);
  RETURN_IF_ERROR(call.body.Required<JsonValue::Array>("messages").status());
  CountedJson messages(request.control);
  RETURN_IF_ERROR(
      WriteMessages(*call.body.Find("messages"), call.task.limits.max_text_bytes, messages));
  RETURN_IF_ERROR(AddInput(kMessagesInput, {messages.text()}, request));
  return ReplyTo(call, request, /*is_chat=*/true);
}

// A prompt is a text or a list of token ids. Clients that can batch send a list of one prompt.
absl::Status AddPrompt(const JsonValue& given, InferRequest& request) {
  const std::span<const JsonValue> items = Items(given);
  if (items.empty()) return Invalid("\"prompt\" is empty");
  const bool is_list = given.As<JsonValue::Array>() != nullptr && !items[0].Number();
  if (is_list && items.size() > 1) {
    return Invalid("\"prompt\" has %d prompts; expected one. Send each in a request of its own",
                   items.size());
  }
  const JsonValue& prompt = is_list ? items[0] : given;
  if (const auto* text = prompt.As<std::string>()) return AddInput(kPromptInput, {*text}, request);
  if (prompt.As<JsonValue::Array>() == nullptr) {
    return Invalid("\"prompt\" has %s; expected a string or an array of token ids",
                   prompt.KindName());
  }
  ASSIGN_OR_RETURN(const std::string ids, PackTokenIds(prompt, "prompt"));
  request.task.texts_are_ids = true;
  return AddInput(kPromptInput, {ids}, request);
}

absl::StatusOr<TaskReply> DecodeCompletion(const TaskCall& call, InferRequest& request) {
  ReadOptions(call.body, request.task);
  std::optional<int64_t>& max_tokens = request.task.generation.max_tokens;
  max_tokens = max_tokens.value_or(kUsualCompletionTokens);
  ASSIGN_OR_RETURN(const JsonValue* prompt, Member(call.body, "prompt"));
  RETURN_IF_ERROR(AddPrompt(*prompt, request));
  return ReplyTo(call, request, /*is_chat=*/false);
}

}  // namespace

void OpenAiChat(Call& call, const Respond& respond) {
  ServeTask(call, respond, kGenerator, DecodeChat);
}

void OpenAiCompletions(Call& call, const Respond& respond) {
  ServeTask(call, respond, kGenerator, DecodeCompletion);
}

}  // namespace onnxd::rest
