#include "server/servables/generation/language_model.h"

#include <map>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/strip.h"
#include "engine/base/status.h"
#include "server/config/task_file_names.h"
#include "server/servables/transient_faults.h"

namespace onnxd {
namespace {

constexpr std::string_view kTokenizerConfigFile = "tokenizer_config.json";
constexpr std::string_view kSpecialTokensFile = "special_tokens_map.json";
constexpr std::string_view kTemplateFile = "chat_template.jinja";

using SpecialTokens = std::map<std::string, std::string>;
using Chat = absl::StatusOr<std::unique_ptr<ChatTemplate>>;

// A token such as bos_token is a string, or an object that has one as its "content".
SpecialTokens ReadSpecialTokens(TaskFolder& files) {
  SpecialTokens tokens;
  for (const std::string_view name : {kTokenizerConfigFile, kSpecialTokensFile}) {
    files.Read(name, [&](const JsonValue& file) {
      const auto* members = file.As<JsonValue::Object>();
      if (members == nullptr) return Invalid("expected an object, but got %s", file.KindName());
      for (const auto& [key, value] : *members) {
        const JsonValue* content = value.Find("content");
        const auto* text = (content != nullptr ? *content : value).As<std::string>();
        if (text != nullptr && key.ends_with("_token")) tokens.try_emplace(key, *text);
      }
      return absl::OkStatus();
    });
  }
  return tokens;
}

// "chat_template" is a string, or a list of named templates.
absl::StatusOr<std::string_view> DefaultTemplate(const JsonValue& member) {
  if (const auto* text = member.As<std::string>()) return *text;
  if (const auto* list = member.As<JsonValue::Array>()) {
    for (const JsonValue& item : *list) {
      if (item.Get<std::string>("name", "").value_or("") != "default") continue;
      ASSIGN_OR_RETURN(const std::string* text, item.Required<std::string>("template"));
      return *text;
    }
  }
  return Invalid(R"("chat_template" is neither a string nor a list with one named "default")");
}

Chat ParseAndTry(const absl::StatusOr<std::string_view>& source, const SpecialTokens& tokens) {
  constexpr int64_t kMaxTrialBytes = 16 << 20;
  RETURN_IF_ERROR(source.status());
  ASSIGN_OR_RETURN(std::unique_ptr<ChatTemplate> chat, ParseChatTemplate(*source, tokens));
  ASSIGN_OR_RETURN(const JsonTree trial, ParseJsonFile(R"([{"role": "user", "content": "Hi"}])"));
  absl::Status rendered = chat->Render(trial.root, kMaxTrialBytes, {}).status();
  if (rendered.ok()) return chat;
  // Some templates insist on a system message.
  ASSIGN_OR_RETURN(const JsonTree with_system, ParseJsonFile(R"([
      {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}])"));
  if (chat->Render(with_system.root, kMaxTrialBytes, {}).ok()) return chat;
  return rendered;
}

Chat ReadChatTemplate(TaskFolder& files, const SpecialTokens& tokens) {
  Chat chat = Invalid(
      "the model has no chat template, so it takes no messages. Send a prompt to /v1/completions");
  const auto use = [&](std::string_view file, const absl::StatusOr<std::string_view>& source) {
    chat = ParseAndTry(source, tokens);
    if (chat.ok() || IsMemoryShortage(chat.status().message())) return chat.status();
    files.Warn(file, "chat-template-unusable", chat.status().message(),
               "The model takes prompts, but no messages");
    chat = Invalid(
        "the model's chat template cannot be used (%s: %s). Send a prompt to "
        "/v1/completions",
        file, chat.status().message());
    return absl::OkStatus();
  };
  if (files.Has(kTemplateFile)) {
    files.ReadBytes(kTemplateFile, [&](std::string_view source) {
      return use(kTemplateFile, absl::StripPrefix(source, "\xEF\xBB\xBF"));
    });
    return chat;
  }
  files.Read(kTokenizerConfigFile, [&](const JsonValue& file) {
    const JsonValue* member = file.Find("chat_template");
    if (member == nullptr) return absl::OkStatus();
    return use(kTokenizerConfigFile, DefaultTemplate(*member));
  });
  return chat;
}

}  // namespace

LanguageModel::LanguageModel(const GeneratorFolder& folder)
    : vocabulary_size_(folder.decoder.vocabulary_size) {
  TaskFolder& files = folder.files;
  if (files.Has(kTokenizerFile)) {
    files.Read(kTokenizerFile, [&](const JsonValue& file) -> absl::Status {
      ASSIGN_OR_RETURN(tokenizer_, MakeTokenizer(file));
      return absl::OkStatus();
    });
  } else {
    files.Lacks(kTokenizerFile);
  }
  const SpecialTokens tokens = ReadSpecialTokens(files);
  std::optional<int32_t> end;
  if (tokenizer_ != nullptr && tokens.contains("eos_token")) {
    end = tokenizer_->FindToken(tokens.at("eos_token"));
  }
  config_ = ReadGenerationConfig(folder, end);
  chat_ = ReadChatTemplate(files, tokens);
}

absl::StatusOr<const JsonMask*> LanguageModel::GetJsonMask(const RunControl& control) const {
  const absl::MutexLock lock(mutex_);
  if (json_mask_ == nullptr) {
    ASSIGN_OR_RETURN(json_mask_,
                     JsonMask::Make(*tokenizer_, vocabulary_size_, config_.end_tokens, control));
  }
  return json_mask_.get();
}

}  // namespace onnxd
