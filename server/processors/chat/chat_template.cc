#include "server/processors/chat/chat_template.h"

#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/processors/chat/evaluator.h"

namespace onnxd {
namespace jinja {
namespace {

// The result borrows its strings.
Value FromJson(Runtime& runtime, const JsonValue& json) {
  if (const auto* text = json.As<std::string>()) return Borrow(*text);
  if (const auto* flag = json.As<bool>()) return {*flag};
  if (const auto* whole = json.As<int64_t>()) return {*whole};
  if (const std::optional<double> number = json.Number()) return {*number};
  if (const auto* items = json.As<JsonValue::Array>()) {
    List& list = runtime.NewList();
    for (const JsonValue& item : *items) {
      if (!runtime.Append(list, FromJson(runtime, item))) break;
    }
    return {&list};
  }
  if (const auto* members = json.As<JsonValue::Object>()) {
    Dict& dict = runtime.NewDict();
    for (const auto& [key, value] : *members) {
      if (!runtime.Set(dict, Borrow(key), FromJson(runtime, value))) break;
    }
    return {&dict};
  }
  return {None()};
}

// Templates for text expect a string. As in vLLM, a line break goes between the parts.
absl::StatusOr<Value> JoinParts(Runtime& runtime, const JsonValue::Array& parts) {
  TextBuilder joined(runtime);
  for (const JsonValue& part : parts) {
    ASSIGN_OR_RETURN(const std::string* type, part.Required<std::string>("type"));
    if (*type != "text") {
      return Invalid("it has a part of the type %s, but the model takes only text", Quoted(*type));
    }
    ASSIGN_OR_RETURN(const std::string* text, part.Required<std::string>("text"));
    if (&part != parts.data()) joined.Add("\n");
    if (!joined.Add(*text)) break;
  }
  return joined.Finish();
}

class JinjaTemplate final : public ChatTemplate {
 public:
  JinjaTemplate(Program program, std::map<std::string, std::string> special_tokens,
                bool knows_developer)
      : program_(std::move(program)),
        special_tokens_(std::move(special_tokens)),
        knows_developer_(knows_developer) {}

  absl::StatusOr<std::string> Render(const JsonValue& messages, int64_t max_bytes,
                                     const RunControl& control) const override {
    const auto* items = messages.As<JsonValue::Array>();
    if (items == nullptr || items->empty()) {
      return Invalid("\"messages\": expected an array of one message or more");
    }
    Runtime runtime(max_bytes, control);
    List& list = runtime.NewList();
    for (size_t i = 0; i < items->size() && runtime.Step(); ++i) {
      const absl::StatusOr<Value> message = ReadMessage(runtime, (*items)[i]);
      if (!message.ok()) return At(absl::StrCat("messages[", i, "]"), message.status());
      runtime.Append(list, *message);
    }
    Variables variables = {{"messages", {&list}},
                           {"add_generation_prompt", {true}},
                           {"tools", {None()}},
                           {"documents", {None()}}};
    for (const auto& [name, token] : special_tokens_) variables.try_emplace(name, Borrow(token));
    TextBuilder out(runtime);
    Evaluate(program_, std::move(variables), out);
    std::string prompt = out.Take();
    if (std::ssize(prompt) > max_bytes) runtime.FailForLength();
    if (absl::IsInvalidArgument(runtime.status())) return At("the chat template", runtime.status());
    RETURN_IF_ERROR(runtime.status());
    return prompt;
  }

 private:
  absl::StatusOr<Value> ReadMessage(Runtime& runtime, const JsonValue& message) const {
    if (message.As<JsonValue::Object>() == nullptr) {
      return Invalid("expected an object, but got %s", message.KindName());
    }
    ASSIGN_OR_RETURN(const std::string* role, message.Required<std::string>("role"));
    Value result = FromJson(runtime, message);
    Dict& members = *std::get<Dict*>(result.content);
    // OpenAI's newer name for a system message.
    if (*role == "developer" && !knows_developer_) {
      runtime.Set(members, Borrow("role"), Borrow("system"));
    }
    const JsonValue* content = message.Find("content");
    if (content == nullptr && *role == "assistant") {
      runtime.Set(members, Borrow("content"), Borrow(""));
    } else if (content != nullptr && content->As<JsonValue::Array>() != nullptr) {
      ASSIGN_OR_RETURN(const Value text, JoinParts(runtime, *content->As<JsonValue::Array>()));
      runtime.Set(members, Borrow("content"), text);
    } else {
      RETURN_IF_ERROR(message.Required<std::string>("content").status());
    }
    return result;
  }

  Program program_;
  std::map<std::string, std::string> special_tokens_;
  bool knows_developer_;
};

}  // namespace
}  // namespace jinja

absl::StatusOr<std::unique_ptr<ChatTemplate>> ParseChatTemplate(
    std::string_view source, std::map<std::string, std::string> special_tokens) {
  ASSIGN_OR_RETURN(jinja::Program program, jinja::Parse(source));
  return std::make_unique<jinja::JinjaTemplate>(std::move(program), std::move(special_tokens),
                                                absl::StrContains(source, "developer"));
}

}  // namespace onnxd
