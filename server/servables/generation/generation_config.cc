#include "server/servables/generation/generation_config.h"

#include <algorithm>
#include <random>
#include <span>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/config/task_file_names.h"
#include "server/servables/generation_parameters.h"

namespace onnxd {
namespace {

using Ids = std::vector<int32_t>;

// The items of a list, or else the value itself.
std::span<const JsonValue> ItemsOf(const JsonValue* value) {
  if (value == nullptr) return {};
  const auto* list = value->As<JsonValue::Array>();
  return list != nullptr ? std::span(*list) : std::span(value, 1);
}

// Reads the files in order of precedence: the first to give a member decides it.
class ConfigReader {
 public:
  explicit ConfigReader(int64_t vocabulary_size) : vocabulary_size_(vocabulary_size) {}

  absl::Status ReadTokens(const JsonValue& file) {
    RETURN_IF_ERROR(ReadIds(file, "eos_token_id", end_));
    RETURN_IF_ERROR(ReadIds(file, "bos_token_id", begin_));
    RETURN_IF_ERROR(ReadIds(file, "decoder_start_token_id", start_));
    RETURN_IF_ERROR(ReadIds(file, "forced_bos_token_id", forced_));
    RETURN_IF_ERROR(ReadIds(file, "suppress_tokens", suppressed_));
    // Each item is a position and the token for it.
    for (const JsonValue& item : ItemsOf(file.Find("forced_decoder_ids"))) {
      const std::span<const JsonValue> pair = ItemsOf(&item);
      if (pair.size() == 2 && pair[0].Number() == static_cast<double>(forced_.size() + 1)) {
        AddId(pair[1], forced_);
      }
    }
    for (const JsonValue& word : ItemsOf(file.Find("bad_words_ids"))) {
      if (ItemsOf(&word).size() == 1) AddId(ItemsOf(&word)[0], suppressed_);
    }
    return absl::OkStatus();
  }

  absl::Status Complete(bool has_encoder, std::optional<int32_t> tokenizer_end,
                        GenerationConfig& config) const {
    config.end_tokens = end_;
    if (tokenizer_end && *tokenizer_end < vocabulary_size_) {
      config.end_tokens.push_back(*tokenizer_end);
    }
    std::ranges::sort(config.end_tokens);
    if (!begin_.empty()) config.begin_token = begin_[0];
    config.suppressed_tokens = suppressed_;
    if (!has_encoder) return absl::OkStatus();
    if (start_.empty() && begin_.empty()) {
      return Invalid("the model has an encoder, but no file gives a \"decoder_start_token_id\"");
    }
    config.decoder_prompt = {start_.empty() ? begin_[0] : start_[0]};
    config.decoder_prompt.insert(config.decoder_prompt.end(), forced_.begin(), forced_.end());
    return absl::OkStatus();
  }

 private:
  // Files write -1 for no token, and keep a larger model's ids. The model can produce neither.
  void AddId(const JsonValue& value, Ids& ids) const {
    const int64_t* id = value.As<int64_t>();
    if (id != nullptr && *id >= 0 && *id < vocabulary_size_) {
      ids.push_back(static_cast<int32_t>(*id));
    }
  }

  absl::Status ReadIds(const JsonValue& file, std::string_view key, Ids& ids) const {
    if (!ids.empty()) return absl::OkStatus();
    for (const JsonValue& item : ItemsOf(file.Find(key))) {
      if (item.As<int64_t>() == nullptr) {
        return Invalid("%s: expected token ids, but got %s", Quoted(key), item.KindName());
      }
      AddId(item, ids);
    }
    return absl::OkStatus();
  }

  int64_t vocabulary_size_;
  Ids end_, begin_, start_, forced_, suppressed_;
};

absl::Status ReadDefaults(const JsonValue& file, bool is_genai, GenerationOptions& defaults) {
  ASSIGN_OR_RETURN(const bool samples, file.Get("do_sample", false));
  for (const std::string_view key :
       {"repetition_penalty", "temperature", "top_k", "top_p", "min_p"}) {
    // GenAI's builder fills these in for a model that has none, with a top_k of 1 or 50.
    if (is_genai && !samples && key != "repetition_penalty") continue;
    if (const JsonValue* value = file.Find(key)) {
      RETURN_IF_ERROR(SetGenerationParameter(key, *value, defaults));
    }
  }
  defaults.temperature = samples ? defaults.temperature.value_or(1) : 0;
  return absl::OkStatus();
}

void WarnOfIgnored(const JsonValue& file, TaskFolder& files) {
  constexpr std::pair<std::string_view, double> kNeutral[] = {
      {"num_beams", 1}, {"no_repeat_ngram_size", 0}, {"min_length", 0}, {"min_new_tokens", 0},
      {"typical_p", 1}, {"penalty_alpha", 0},
  };
  std::vector<std::string> ignored;
  for (const auto& [key, neutral] : kNeutral) {
    if (file.GetNumber(key, neutral).value_or(neutral) != neutral) ignored.push_back(Quoted(key));
  }
  if (ignored.empty()) return;
  files.Warn(kGenerationConfigFile, "config-ignored",
             absl::StrCat("onnxd does not apply ", absl::StrJoin(ignored, ", ")),
             "The text may differ from that of transformers");
}

uint64_t RandomSeed() {
  thread_local std::mt19937_64 seeds(std::random_device{}());
  return seeds();
}

}  // namespace

SamplingOptions GenerationConfig::SamplingFor(const GenerationOptions& request) const {
  const auto choose = [&](auto field, auto neutral) {
    return (request.*field).value_or((defaults.*field).value_or(neutral));
  };
  return {
      .repetition_penalty = choose(&GenerationOptions::repetition_penalty, 1),
      .frequency_penalty = request.frequency_penalty,
      .presence_penalty = request.presence_penalty,
      .temperature = choose(&GenerationOptions::temperature, 0),
      .top_k = choose(&GenerationOptions::top_k, 0),
      .top_p = choose(&GenerationOptions::top_p, 1),
      .min_p = choose(&GenerationOptions::min_p, 0),
      .seed = request.seed ? *request.seed : RandomSeed(),
  };
}

GenerationConfig ReadGenerationConfig(const GeneratorFolder& folder,
                                      std::optional<int32_t> tokenizer_end) {
  TaskFolder& files = folder.files;
  GenerationConfig config;
  ConfigReader reader(folder.decoder.vocabulary_size);
  const bool has_defaults = files.Has(kGenerationConfigFile);
  files.Read(kGenerationConfigFile, [&](const JsonValue& file) -> absl::Status {
    WarnOfIgnored(file, files);
    RETURN_IF_ERROR(ReadDefaults(file, /*is_genai=*/false, config.defaults));
    return reader.ReadTokens(file);
  });
  files.Read(kGenAiConfigFile, [&](const JsonValue& file) -> absl::Status {
    if (const JsonValue* search = file.Find("search"); search != nullptr && !has_defaults) {
      RETURN_IF_ERROR(ReadDefaults(*search, /*is_genai=*/true, config.defaults));
    }
    const JsonValue* model = file.Find("model");
    return model != nullptr ? reader.ReadTokens(*model) : absl::OkStatus();
  });
  files.Read(kModelConfigFile, [&](const JsonValue& file) { return reader.ReadTokens(file); });
  if (!files.ok()) return config;
  const bool has_encoder = folder.decoder.source != DecoderInfo::Source::kNone;
  files.Blame(has_defaults ? kGenerationConfigFile : kModelConfigFile,
              reader.Complete(has_encoder, tokenizer_end, config));
  return config;
}

}  // namespace onnxd
