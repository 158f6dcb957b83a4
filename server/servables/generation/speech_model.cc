#include "server/servables/generation/speech_model.h"

#include <algorithm>

#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/config/task_file_names.h"
#include "server/servables/generation/speech_languages.h"

namespace onnxd {
namespace {

constexpr std::string_view kPreprocessorFile = "preprocessor_config.json";
// Half of them must hold the special tokens of the prompt, and some text.
constexpr int64_t kLeastTokens = 16;

// Reads generation_config.json.
class TokenReader {
 public:
  TokenReader(const JsonValue& file, int64_t vocabulary_size)
      : file_(file), vocabulary_size_(vocabulary_size) {}

  absl::Status Read(SpeechModel& model) const {
    SpeechTokens& tokens = model.tokens;
    ASSIGN_OR_RETURN(tokens.start, Id(file_, "decoder_start_token_id"));
    ASSIGN_OR_RETURN(tokens.end, Id(file_, "eos_token_id"));
    ASSIGN_OR_RETURN(tokens.no_timestamps, Id(file_, "no_timestamps_token_id"));
    if (tokens.end >= tokens.no_timestamps || tokens.first_timestamp() >= vocabulary_size_) {
      return Invalid(
          R"("no_timestamps_token_id" must come after the end token, and before the timestamps)");
    }
    ASSIGN_OR_RETURN(tokens.suppressed, Ids("suppress_tokens"));
    ASSIGN_OR_RETURN(tokens.suppressed_at_first, Ids("begin_suppress_tokens"));
    ASSIGN_OR_RETURN(const int64_t latest,
                     file_.Get("max_initial_timestamp_index", tokens.max_initial_timestamp));
    tokens.max_initial_timestamp = std::clamp<int64_t>(latest, 0, vocabulary_size_);

    ASSIGN_OR_RETURN(const bool is_multilingual,
                     file_.Get("is_multilingual", file_.Find("lang_to_id") != nullptr));
    model.default_language = "en";
    if (!is_multilingual) return absl::OkStatus();
    RETURN_IF_ERROR(ReadLanguages(tokens));
    ASSIGN_OR_RETURN(model.default_language, DefaultLanguage(tokens));
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<int32_t> Id(const JsonValue& object, std::string_view key) const {
    const JsonValue* value = object.Find(key);
    if (value == nullptr) {
      return Invalid("it lacks %s. Take the file from the model that this one was trained from",
                     Quoted(key));
    }
    return CheckedId(*value, key);
  }

  absl::StatusOr<int32_t> CheckedId(const JsonValue& value, std::string_view key) const {
    const int64_t* id = value.As<int64_t>();
    if (id != nullptr && *id >= 0 && *id < vocabulary_size_) return static_cast<int32_t>(*id);
    return Invalid("%s: expected a token id from 0 to %d", Quoted(key), vocabulary_size_ - 1);
  }

  // Ids that the model cannot produce are left out.
  absl::StatusOr<std::vector<int32_t>> Ids(std::string_view key) const {
    ASSIGN_OR_RETURN(const auto* list, file_.Optional<JsonValue::Array>(key));
    std::vector<int32_t> ids;
    if (list == nullptr) return ids;
    for (const JsonValue& item : *list) {
      const absl::StatusOr<int32_t> id = CheckedId(item, key);
      if (item.As<int64_t>() == nullptr) return id.status();
      if (id.ok()) ids.push_back(*id);
    }
    return ids;
  }

  absl::Status ReadLanguages(SpeechTokens& tokens) const {
    ASSIGN_OR_RETURN(const auto* languages, file_.Required<JsonValue::Object>("lang_to_id"));
    if (languages->empty()) return Invalid(R"("lang_to_id" is empty)");
    for (const auto& [token, id] : *languages) {
      ASSIGN_OR_RETURN(tokens.languages[LanguageCode(token)], CheckedId(id, token));
    }
    RETURN_IF_ERROR(file_.Required<JsonValue::Object>("task_to_id").status());
    ASSIGN_OR_RETURN(tokens.transcribe, Id(*file_.Find("task_to_id"), "transcribe"));
    return absl::OkStatus();
  }

  // A model that was tuned for one language names it or, in older files, forces its token.
  absl::StatusOr<std::string> DefaultLanguage(const SpeechTokens& tokens) const {
    ASSIGN_OR_RETURN(const std::string name, file_.Get<std::string>("language", ""));
    if (tokens.languages.contains(LanguageCode(name))) return LanguageCode(name);
    if (!name.empty())
      return Invalid(R"("language" is %s, which "lang_to_id" lacks)", Quoted(name));
    ASSIGN_OR_RETURN(const auto* forced, file_.Optional<JsonValue::Array>("forced_decoder_ids"));
    if (forced == nullptr || forced->empty()) return "";
    const auto* place_and_id = forced->front().As<JsonValue::Array>();
    if (place_and_id == nullptr || place_and_id->size() != 2) return "";
    for (const auto& [code, id] : tokens.languages) {
      if (place_and_id->back().Number() == id) return code;
    }
    return "";
  }

  const JsonValue& file_;
  int64_t vocabulary_size_;
};

// config.json describes the graphs.
absl::Status CheckSizes(const JsonValue& config, const MelOptions& mel) {
  ASSIGN_OR_RETURN(const int64_t bands, config.Get("num_mel_bins", mel.bands));
  ASSIGN_OR_RETURN(const int64_t positions,
                   config.Get("max_source_positions", mel.window_frames / 2));
  if (bands == mel.bands && positions == mel.window_frames / 2) return absl::OkStatus();
  return Invalid("the model takes %d mel bands at %d positions, but %s gives %d at %d", bands,
                 positions, kPreprocessorFile, mel.bands, mel.window_frames / 2);
}

}  // namespace

SpeechModel ReadSpeechModel(const GeneratorFolder& folder) {
  TaskFolder& files = folder.files;
  const auto require = [&](std::string_view name, absl::FunctionRef<absl::Status(JsonValue&)> use) {
    files.Has(name) ? files.Read(name, use) : files.Lacks(name);
  };
  SpeechModel model{.max_tokens = folder.max_tokens};
  require(kTokenizerFile, [&](const JsonValue& file) -> absl::Status {
    ASSIGN_OR_RETURN(model.tokenizer, MakeTokenizer(file));
    const std::optional<int32_t> id = model.tokenizer->FindToken("<|startofprev|>");
    if (id && *id < folder.decoder.vocabulary_size) model.tokens.start_of_previous = id;
    return absl::OkStatus();
  });
  require(kPreprocessorFile, [&](const JsonValue& file) -> absl::Status {
    ASSIGN_OR_RETURN(const MelOptions options, MelOptions::Read(file));
    ASSIGN_OR_RETURN(model.mel, MelSpectrogram::Make(options));
    return absl::OkStatus();
  });
  require(kGenerationConfigFile, [&](const JsonValue& file) {
    return TokenReader(file, folder.decoder.vocabulary_size).Read(model);
  });
  if (!files.ok()) return model;
  files.Read(kModelConfigFile,
             [&](const JsonValue& file) { return CheckSizes(file, model.mel.options()); });
  if (model.max_tokens < kLeastTokens) {
    files.BlameGraph(Invalid("a context of %d tokens is too short for a transcript; it needs %d",
                             model.max_tokens, kLeastTokens));
  }
  return model;
}

}  // namespace onnxd
