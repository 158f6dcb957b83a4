#include "server/servables/generation_parameters.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <string>

#include "absl/strings/cord.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/processors/text/base/unicode.h"
#include "server/servables/refused_parameters.h"

namespace onnxd {
namespace {

using Key = std::string_view;
using Options = GenerationOptions;

constexpr std::string_view kErrorMark = "onnxd/generation";
constexpr size_t kMaxStopStrings = 16;
constexpr size_t kMaxStopBytes = 1000;
constexpr int64_t kMaxTopLogprobs = 20;
// Options are read on network threads, so none may be long.
constexpr size_t kMaxBytes = 64 << 10;

// Forms send every value as a string, so these two also take a string that spells one.
std::optional<double> AsNumber(const Parameter& value) {
  return std::visit(
      []<typename T>(T content) -> std::optional<double> {
        if constexpr (std::is_same_v<T, std::string_view>) {
          double number = 0;
          if (content.size() <= kMaxBytes && absl::SimpleAtod(content, &number)) return number;
        } else if constexpr (!std::is_same_v<T, bool>) {
          return static_cast<double>(content);
        }
        return std::nullopt;
      },
      value);
}

absl::StatusOr<bool> AsFlag(Key key, const Parameter& value) {
  if (const bool* flag = std::get_if<bool>(&value)) return *flag;
  if (const auto* text = std::get_if<std::string_view>(&value)) {
    if (*text == "true" || *text == "false") return *text == "true";
  }
  return WrongParameter(key, "true or false", value);
}

absl::StatusOr<std::string_view> AsText(Key key, const Parameter& value) {
  if (const auto* text = std::get_if<std::string_view>(&value)) return *text;
  return WrongParameter(key, "a string", value);
}

// With no `most`, a number that is larger than any real one is lowered.
absl::StatusOr<int64_t> AsInteger(Key key, const Parameter& value, int64_t least,
                                  std::optional<int64_t> most = std::nullopt) {
  const std::optional<double> number = AsNumber(value);
  if (number && std::isfinite(*number) && *number == std::floor(*number)) {
    const auto whole = static_cast<int64_t>(std::clamp(*number, -0x1p53, 0x1p53));
    if (whole >= least && whole <= most.value_or(whole)) return whole;
  }
  return WrongParameter(key,
                        most ? absl::StrCat("an integer from ", least, " to ", *most)
                             : absl::StrCat("an integer of ", least, " or more"),
                        value);
}

// A gRPC parameter cannot be a list or an object, so there it is JSON in a string.
absl::StatusOr<JsonTree> ParseNested(std::string_view text) {
  if (text.size() > kMaxBytes) return Invalid("it has more than %d bytes", kMaxBytes);
  return ParseJsonFile(std::string(text));
}

template <auto field>
absl::Status SetFlag(Key key, const Parameter& value, Options& options) {
  ASSIGN_OR_RETURN(options.*field, AsFlag(key, value));
  return absl::OkStatus();
}

template <auto field, int least, int most>
absl::Status SetNumber(Key key, const Parameter& value, Options& options) {
  const double number = AsNumber(value).value_or(NAN);
  if (!(number >= least && number <= most)) {
    return WrongParameter(key, absl::StrCat("a number from ", least, " to ", most), value);
  }
  options.*field = number;
  return absl::OkStatus();
}

absl::Status SetRepetitionPenalty(Key key, const Parameter& value, Options& options) {
  const double number = AsNumber(value).value_or(0);
  if (number <= 0 || !std::isfinite(number)) return WrongParameter(key, "a number above 0", value);
  options.repetition_penalty = number;
  return absl::OkStatus();
}

absl::Status SetMaxTokens(Key key, const Parameter& value, Options& options) {
  ASSIGN_OR_RETURN(options.max_tokens, AsInteger(key, value, 1));
  return absl::OkStatus();
}

// vLLM writes -1 for no limit.
absl::Status SetTopK(Key key, const Parameter& value, Options& options) {
  ASSIGN_OR_RETURN(const int64_t count, AsInteger(key, value, -1));
  options.top_k = std::max<int64_t>(count, 0);
  return absl::OkStatus();
}

// A min_p of 1 leaves only the likeliest token, whatever temperature the request also gives.
absl::Status SetDoSample(Key key, const Parameter& value, Options& options) {
  ASSIGN_OR_RETURN(const bool samples, AsFlag(key, value));
  options.temperature = samples ? options.temperature.value_or(1) : 0;
  if (!samples) options.min_p = 1;
  return absl::OkStatus();
}

// vLLM and llama.cpp write -1 for none.
absl::Status SetSeed(Key key, const Parameter& value, Options& options) {
  int64_t seed = 0;
  const auto* text = std::get_if<std::string_view>(&value);
  if (const auto* large = std::get_if<uint64_t>(&value)) {
    options.seed = *large;
    return absl::OkStatus();
  }
  if (const auto* whole = std::get_if<int64_t>(&value)) {
    seed = *whole;
  } else if (text == nullptr || !absl::SimpleAtoi(*text, &seed)) {
    return WrongParameter(key, "an integer", value);
  }
  if (seed != -1) options.seed = static_cast<uint64_t>(seed);
  return absl::OkStatus();
}

// A flag in OpenAI's chat, and a count in its completions.
absl::Status SetLogprobs(Key key, const Parameter& value, Options& options) {
  if (const absl::StatusOr<bool> wanted = AsFlag(key, value); wanted.ok()) {
    if (*wanted) options.logprobs = options.logprobs.value_or(0);
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(options.logprobs, AsInteger(key, value, 0, kMaxTopLogprobs));
  return absl::OkStatus();
}

absl::Status SetTopLogprobs(Key key, const Parameter& value, Options& options) {
  ASSIGN_OR_RETURN(const int64_t count, AsInteger(key, value, 0, kMaxTopLogprobs));
  if (count > 0) options.logprobs = count;
  return absl::OkStatus();
}

absl::Status AddStop(Key key, std::string_view text, Options& options) {
  if (text.empty()) return absl::OkStatus();
  if (options.stop.size() == kMaxStopStrings || text.size() > kMaxStopBytes ||
      tokenizing::ValidUtf8Prefix(text) < text.size()) {
    return Invalid("parameter %s: expected up to %d strings, each of up to %d bytes of UTF-8",
                   Quoted(key), kMaxStopStrings, kMaxStopBytes);
  }
  options.stop.emplace_back(text);
  return absl::OkStatus();
}

absl::Status SetStopJson(Key key, const JsonValue& value, Options& options) {
  const auto* list = value.As<JsonValue::Array>();
  for (const JsonValue& item : list != nullptr ? std::span(*list) : std::span(&value, 1)) {
    if (item.As<std::string>() == nullptr) {
      return Invalid("parameter %s: expected a string or a list of strings, but got %s",
                     Quoted(key), item.KindName());
    }
    RETURN_IF_ERROR(AddStop(key, *item.As<std::string>(), options));
  }
  return absl::OkStatus();
}

absl::Status SetStop(Key key, const Parameter& value, Options& options) {
  ASSIGN_OR_RETURN(const std::string_view text, AsText(key, value));
  if (text.starts_with("[\"")) {
    const absl::StatusOr<JsonTree> list = ParseNested(text);
    if (list.ok()) return SetStopJson(key, list->root, options);
  }
  return AddStop(key, text, options);
}

absl::Status SetFormatName(Key key, std::string_view name, Options& options) {
  if (name == "json_object") {
    options.json_object = true;
  } else if (name == "srt" || name == "vtt" || name == "verbose_json") {
    options.timestamps = true;
  } else if (name != "text" && name != "json") {
    return Invalid(
        "parameter %s: %s is not supported. Text can be \"text\" or \"json_object\", and a "
        "transcript \"json\", \"text\", \"srt\", \"vtt\" or \"verbose_json\"",
        Quoted(key), Quoted(name));
  }
  return absl::OkStatus();
}

absl::Status SetFormatJson(Key key, const JsonValue& value, Options& options) {
  const JsonValue* type = value.As<std::string>() != nullptr ? &value : value.Find("type");
  if (type == nullptr || type->As<std::string>() == nullptr) {
    return Invalid(R"(parameter %s: expected an object such as {"type": "json_object"})",
                   Quoted(key));
  }
  const bool has_schema = value.Find("schema") != nullptr;
  return SetFormatName(key, has_schema ? "json_schema" : std::string_view(*type->As<std::string>()),
                       options);
}

absl::Status SetFormat(Key key, const Parameter& value, Options& options) {
  ASSIGN_OR_RETURN(const std::string_view text, AsText(key, value));
  if (text.starts_with('{')) {
    const absl::StatusOr<JsonTree> format = ParseNested(text);
    if (format.ok()) return SetFormatJson(key, format->root, options);
  }
  return SetFormatName(key, text, options);
}

absl::Status SetLanguage(Key key, const Parameter& value, Options& options) {
  ASSIGN_OR_RETURN(const std::string_view text, AsText(key, value));
  if (text.size() > kMaxBytes) return WrongParameter(key, "a language", value);
  options.language = text;
  return absl::OkStatus();
}

// A speech model reads only the last few hundred tokens of its prompt.
absl::Status SetPrompt(Key key, const Parameter& value, Options& options) {
  ASSIGN_OR_RETURN(std::string_view text, AsText(key, value));
  if (text.size() > kMaxBytes) {
    text.remove_prefix(text.size() - kMaxBytes);
    while (!text.empty() && tokenizing::IsContinuation(text[0])) text.remove_prefix(1);
  }
  options.prompt = text;
  return absl::OkStatus();
}

// In a request for a completion, "prompt" is the input, and may be a list.
absl::Status SetPromptJson(Key key, const JsonValue& value, Options& options) {
  const auto* text = value.As<std::string>();
  return text != nullptr ? SetPrompt(key, *text, options) : absl::OkStatus();
}

absl::Status SetAllJson(Key key, const JsonValue& value, Options& options) {
  const auto* text = value.As<std::string>();
  JsonTree parsed;
  if (text != nullptr && !text->empty()) {
    absl::StatusOr<JsonTree> tree = ParseNested(*text);
    if (!tree.ok()) return At(Quoted(key), tree.status());
    parsed = *std::move(tree);
  } else if (text != nullptr) {
    return absl::OkStatus();
  }
  const auto* members = (text != nullptr ? parsed.root : value).As<JsonValue::Object>();
  if (members == nullptr) return Invalid("%s: expected a JSON object", Quoted(key));
  for (const auto& [name, member] : *members) {
    if (name == key) return Invalid("%s cannot be nested in itself", Quoted(key));
    RETURN_IF_ERROR(SetGenerationParameter(name, member, options));
  }
  return absl::OkStatus();
}

absl::Status SetAll(Key key, const Parameter& value, Options& options) {
  ASSIGN_OR_RETURN(const std::string_view text, AsText(key, value));
  return SetAllJson(key, JsonValue{std::string(text.substr(0, kMaxBytes + 1))}, options);
}

struct GenerationOption {
  Key key;
  absl::Status (*set)(Key, const Parameter&, Options&);
  // For an option that may be a list or an object.
  absl::Status (*set_json)(Key, const JsonValue&, Options&) = nullptr;
};

constexpr auto kGenerationOptions = std::to_array<GenerationOption>({
    {"stream", SetFlag<&Options::stream>},
    {"max_tokens", SetMaxTokens},
    {"max_completion_tokens", SetMaxTokens},
    {"max_new_tokens", SetMaxTokens},
    {"temperature", SetNumber<&Options::temperature, 0, 100>},
    {"do_sample", SetDoSample},
    {"top_k", SetTopK},
    {"top_p", SetNumber<&Options::top_p, 0, 1>},
    {"min_p", SetNumber<&Options::min_p, 0, 1>},
    {"repetition_penalty", SetRepetitionPenalty},
    {"frequency_penalty", SetNumber<&Options::frequency_penalty, -2, 2>},
    {"presence_penalty", SetNumber<&Options::presence_penalty, -2, 2>},
    {"seed", SetSeed},
    {"random_seed", SetSeed},
    {"stop", SetStop, SetStopJson},
    {"stop_sequences", SetStop, SetStopJson},
    {"stop_words", SetStop, SetStopJson},
    {"ignore_eos", SetFlag<&Options::ignore_eos>},
    {"logprobs", SetLogprobs},
    {"top_logprobs", SetTopLogprobs},
    {"response_format", SetFormat, SetFormatJson},
    {"language", SetLanguage},
    {"prompt", SetPrompt, SetPromptJson},
    {"return_timestamps", SetFlag<&Options::timestamps>},
    {kSamplingParametersInput, SetAll, SetAllJson},
});

template <typename Table>
const typename Table::value_type* Find(const Table& table, Key key) {
  const auto found = std::ranges::find(table, key, &Table::value_type::key);
  return found == table.end() ? nullptr : &*found;
}

absl::Status Refuse(const RefusedParameter& refusal) {
  const std::string_view neutral = refusal.neutral[0];
  return Invalid("parameter %s is not supported%s%s", Quoted(refusal.key),
                 neutral.empty() ? "" : ", unless it is ", neutral);
}

bool IsNeutral(const RefusedParameter& refusal, const Parameter& value) {
  const auto is_listed = [&](std::string_view text) {
    return text.empty() || text == "[]" || text == "{}" ||
           std::ranges::count(refusal.neutral, text) > 0;
  };
  if (const auto* text = std::get_if<std::string_view>(&value)) return is_listed(*text);
  if (const bool* flag = std::get_if<bool>(&value)) return is_listed(*flag ? "true" : "false");
  return is_listed(absl::StrCat(AsNumber(value).value_or(NAN)));
}

std::optional<Parameter> AsParameter(const JsonValue& value) {
  return std::visit(
      []<typename T>(const T& content) -> std::optional<Parameter> {
        if constexpr (std::is_arithmetic_v<T> || std::is_same_v<T, std::string>) {
          return Parameter(content);
        }
        return std::nullopt;
      },
      value.content);
}

bool IsNeutral(const RefusedParameter& refusal, const JsonValue& value) {
  if (const auto* members = value.As<JsonValue::Object>()) return members->empty();
  const auto* list = value.As<JsonValue::Array>();
  if (list != nullptr && list->size() != 1) return list->empty();
  const std::optional<Parameter> single = AsParameter(list != nullptr ? list->front() : value);
  return single && IsNeutral(refusal, *single);
}

absl::Status SetOption(const GenerationOption& option, const Parameter& value, Options& options) {
  return option.set(option.key, value, options);
}

absl::Status SetOption(const GenerationOption& option, const JsonValue& value, Options& options) {
  if (option.set_json != nullptr) return option.set_json(option.key, value, options);
  if (const std::optional<Parameter> single = AsParameter(value)) {
    return SetOption(option, *single, options);
  }
  return Invalid("parameter %s: expected a single value, but got %s", Quoted(option.key),
                 value.KindName());
}

absl::Status SetOrRefuse(Key key, const auto& value, Options& options) {
  absl::Status status;
  if (const GenerationOption* option = Find(kGenerationOptions, key)) {
    status = SetOption(*option, value, options);
  } else if (const RefusedParameter* refusal = Find(kRefusedParameters, key)) {
    if (!IsNeutral(*refusal, value)) status = Refuse(*refusal);
  }
  if (!status.ok()) status.SetPayload(kErrorMark, absl::Cord());
  return status;
}

bool IsOptionInput(const NamedValue& input) {
  return input.name == kStreamInput || input.name == kSamplingParametersInput ||
         input.name == "exclude_input_in_output";
}

absl::Status ApplyInput(const NamedValue& input, Options& options) {
  const Tensor& tensor = input.value.tensor();
  const bool is_json = input.name == kSamplingParametersInput;
  if (tensor.size() != 1 || tensor.dtype() != (is_json ? DType::kString : DType::kBool)) {
    return Invalid("input %s: expected one element of %s, but got %s", Quoted(input.name),
                   is_json ? "BYTES" : "BOOL", tensor.TypeString());
  }
  const Parameter value =
      is_json ? Parameter(*tensor.data<std::string>()) : Parameter(*tensor.data<uint8_t>() != 0);
  return SetGenerationParameter(input.name, value, options);
}

}  // namespace

bool IsGenerationParameter(std::string_view key) {
  return Find(kGenerationOptions, key) != nullptr || Find(kRefusedParameters, key) != nullptr;
}

absl::Status SetGenerationParameter(std::string_view key, const Parameter& value,
                                    GenerationOptions& options) {
  return SetOrRefuse(key, value, options);
}

absl::Status SetGenerationParameter(std::string_view key, const JsonValue& value,
                                    GenerationOptions& options) {
  if (value.As<std::nullptr_t>() != nullptr) return absl::OkStatus();
  return SetOrRefuse(key, value, options);
}

bool IsGenerationError(const absl::Status& status) {
  return status.GetPayload(kErrorMark).has_value();
}

absl::Status ApplyOptionInputs(InferRequest& request) {
  TaskOptions& task = request.task;
  for (const NamedValue& input : request.inputs) {
    if (IsOptionInput(input)) task.malformed.Update(ApplyInput(input, task.generation));
  }
  std::erase_if(request.inputs, IsOptionInput);
  return task.malformed;
}

}  // namespace onnxd
