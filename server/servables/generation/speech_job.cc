#include "server/servables/generation/speech_job.h"

#include <algorithm>
#include <limits>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/processors/audio/feature_windows.h"
#include "server/processors/sampling/sampler.h"
#include "server/processors/sampling/text_stream.h"
#include "server/servables/counted_json.h"
#include "server/servables/generation/generation_config.h"
#include "server/servables/generation/job_outputs.h"
#include "server/servables/generation/speech_languages.h"
#include "server/servables/generation/speech_model.h"
#include "server/servables/generation/speech_timestamps.h"
#include "server/servables/task/base64_file.h"

namespace onnxd {
namespace {

void Suppress(std::span<const int32_t> ids, std::span<float> logits) {
  for (const int32_t id : ids) logits[id] = -std::numeric_limits<float>::infinity();
}

// It scans the audio, detects the language if it must, and then makes a pass for each window.
class SpeechJob final : public Job {
 public:
  SpeechJob(const SpeechModel& model, const TaskLimits& limits, const InferRequest& request,
            std::string language)
      : model_(model),
        tokens_(model.tokens),
        sizes_(model.mel.options()),
        limits_(limits),
        request_(request),
        options_(request.task.generation),
        language_(std::move(language)),
        sampling_(GenerationConfig().SamplingFor(options_)),
        segments_(request.control) {
    for (const RequestedOutput& output : request.outputs) output_names_.emplace_back(output.name);
    if (output_names_.empty()) {
      output_names_ = {kGeneratedTextOutput, kFinishReasonOutput};
      if (options_.timestamps) output_names_.push_back(kTranscriptOutput);
    }
  }

  absl::StatusOr<std::optional<Pass>> NextPass(const RunControl& control) override {
    if (audio_ == nullptr) RETURN_IF_ERROR(Open(control));
    if (!scanned_) {
      ASSIGN_OR_RETURN(scanned_, audio_->Scan(control));
      if (!scanned_) return Pass();
      timestamps_ = options_.timestamps || frames() > sizes_.window_frames ||
                    std::ranges::count(output_names_, kTranscriptOutput) > 0;
    }
    if (first_frame_ > 0 && first_frame_ >= frames()) return std::nullopt;

    Pass pass = {.same_source = std::exchange(detecting_, language_.empty())};
    if (!pass.same_source) {
      ASSIGN_OR_RETURN(pass.source, audio_->Window(first_frame_, control));
    }
    pass.prompt = detecting_ ? std::vector{tokens_.start} : WindowPrompt();
    const int64_t room = detecting_ ? 1 : model_.max_tokens - std::ssize(pass.prompt);
    max_written_ = std::min(options_.max_tokens.value_or(room), room);
    pass.max_length = std::ssize(pass.prompt) + max_written_;
    usage_.tokens += detecting_ ? 0 : std::ssize(pass.prompt);
    written_.clear();
    sampler_ = std::make_unique<Sampler>(sampling_, pass.prompt);
    ++sampling_.seed;
    return pass;
  }

  absl::StatusOr<std::span<const int32_t>> Advance(std::span<float> logits) override {
    if (detecting_) {
      const auto logit = [&](const auto& language) { return logits[language.second]; };
      language_ = std::ranges::max_element(tokens_.languages, {}, logit)->first;
      return std::span<const int32_t>();
    }
    Suppress(tokens_.suppressed, logits);
    if (written_.empty()) Suppress(tokens_.suppressed_at_first, logits);
    if (timestamps_) ApplyTimestampRules(tokens_, written_, logits);
    ASSIGN_OR_RETURN(const int32_t token, sampler_->Choose(logits));
    ++usage_.generated_tokens;
    if (token != tokens_.end) {
      written_.push_back(token);
      if (std::ssize(written_) < max_written_) return std::span<const int32_t>(written_).last(1);
    }
    RETURN_IF_ERROR(EndWindow(/*is_cut=*/token != tokens_.end));
    return std::span<const int32_t>();
  }

  absl::StatusOr<std::vector<InferOutput>> TakePiece() override {
    std::vector<InferOutput> outputs;
    if (taken_ == text_.size() || std::ranges::count(output_names_, kGeneratedTextOutput) == 0)
      return outputs;
    ASSIGN_OR_RETURN(outputs.emplace_back(), StringOutput(kGeneratedTextOutput, TakeText()));
    return outputs;
  }

  absl::StatusOr<InferResult> Finish() override {
    InferResult result = {.usage = usage_};
    for (const std::string_view name : output_names_) {
      std::string text = name == kGeneratedTextOutput ? TakeText()
                         : name == kTranscriptOutput  ? Transcript()
                                                      : std::string(finish_reason_);
      ASSIGN_OR_RETURN(result.outputs.emplace_back(), StringOutput(name, std::move(text)));
    }
    return result;
  }

 private:
  int64_t frames() const { return audio_->samples() / sizes_.hop; }

  // No later than the audio's end.
  double Seconds(int64_t frame) const {
    return static_cast<double>(std::min(frame * sizes_.hop, audio_->samples())) /
           static_cast<double>(sizes_.sample_rate);
  }

  absl::Status Open(const RunControl& control) {
    RETURN_IF_ERROR(TokenizePrompt(control));
    std::string_view file = *request_.inputs[0].value.tensor().data<std::string>();
    if (request_.task.base64_files) {
      ASSIGN_OR_RETURN(decoded_file_, DecodeBase64File(file, "an audio file"));
      file = *decoded_file_.data<std::string>();
    }
    ASSIGN_OR_RETURN(auto reader, AudioReader::Open(file, sizes_.sample_rate,
                                                    limits_.max_audio_seconds, control));
    ASSIGN_OR_RETURN(FeatureWindows audio, FeatureWindows::Make(model_.mel, std::move(reader)));
    audio_ = std::make_unique<FeatureWindows>(std::move(audio));
    return absl::OkStatus();
  }

  // Whisper takes the prompt for the transcript of what came before, and was trained with up to
  // half a context of that. So it is the start of a long prompt that is dropped.
  absl::Status TokenizePrompt(const RunControl& control) {
    const std::string_view text = absl::StripAsciiWhitespace(options_.prompt);
    if (text.empty()) return absl::OkStatus();
    if (!tokens_.start_of_previous) return Invalid("the model takes no prompt");
    const absl::StatusOr<Encoding> encoding =
        model_.tokenizer->Encode(absl::StrCat(" ", text), std::nullopt,
                                 {.add_special_tokens = false,
                                  .max_tokens = model_.max_tokens / 2 - 1,
                                  .truncate_left = true,
                                  .control = control});
    if (!encoding.ok()) return At("the prompt", encoding.status());
    usage_.truncated_inputs = encoding->full_length > std::ssize(encoding->tokens) ? 1 : 0;
    previous_ = {*tokens_.start_of_previous};
    for (const Token& token : encoding->tokens) {
      if (token.id >= tokens_.end) {
        return Invalid("the prompt has the special token %s",
                       Quoted(model_.tokenizer->TokenText(token.id)));
      }
      previous_.push_back(token.id);
    }
    return absl::OkStatus();
  }

  std::vector<int32_t> WindowPrompt() const {
    std::vector<int32_t> prompt = previous_;
    prompt.push_back(tokens_.start);
    if (!tokens_.languages.empty()) {
      prompt.push_back(tokens_.languages.at(language_));
      prompt.push_back(tokens_.transcribe);
    }
    if (!timestamps_) prompt.push_back(tokens_.no_timestamps);
    return prompt;
  }

  absl::Status EndWindow(bool is_cut) {
    const int64_t length = sizes_.window_frames;
    const SegmentedWindow window = timestamps_ ? SplitIntoSegments(tokens_, written_, length)
                                               : SegmentedWindow{{{0, length, written_}}, length};
    for (const Segment& segment : window.segments) AddSegment(segment);
    // Nothing is lost if the next window takes up the segment that was cut.
    if (is_cut && window.advance == length) finish_reason_ = "length";
    first_frame_ += window.advance;
    // It reserves several times the JSON's size, which covers the text too.
    return segments_.Count();
  }

  void AddSegment(const Segment& segment) {
    TextStream stream(*model_.tokenizer);
    for (const int32_t id : segment.tokens) {
      if (id < tokens_.end) stream.Add(id);
    }
    stream.Finish();
    const std::string text = stream.Take();
    if (text.empty()) return;
    text_ += text_.empty() ? absl::StripLeadingAsciiWhitespace(text) : std::string_view(text);
    segments_.BeginObject().Key("id").Int(segment_count_++);
    segments_.Key("start").Double(Seconds(first_frame_ + segment.start));
    segments_.Key("end").Double(Seconds(first_frame_ + segment.end));
    segments_.Key("text").String(text).Key("tokens").Ints(segment.tokens).EndObject();
  }

  std::string TakeText() { return text_.substr(std::exchange(taken_, text_.size())); }

  std::string Transcript() const {
    JsonWriter json;
    json.BeginObject().Key("language").String(LanguageName(language_));
    json.Key("duration").Double(Seconds(frames() + 1));
    return json.Key("segments").BeginArray().Raw(segments_.text()).EndArray().EndObject().Take();
  }

  const SpeechModel& model_;
  const SpeechTokens& tokens_;
  const MelOptions& sizes_;
  const TaskLimits& limits_;
  const InferRequest& request_;
  const GenerationOptions& options_;
  std::vector<std::string_view> output_names_;
  // Empty until it has been detected.
  std::string language_;
  SamplingOptions sampling_;
  // The request's prompt, as each window's first tokens.
  std::vector<int32_t> previous_;

  Tensor decoded_file_;
  std::unique_ptr<FeatureWindows> audio_;
  bool scanned_ = false;
  bool timestamps_ = false;

  // The current pass.
  bool detecting_ = false;
  int64_t first_frame_ = 0;
  std::unique_ptr<Sampler> sampler_;
  std::vector<int32_t> written_;
  int64_t max_written_ = 0;

  std::string text_;
  size_t taken_ = 0;
  CountedJson segments_;
  int64_t segment_count_ = 0;
  std::string_view finish_reason_ = "stop";
  TokenUsage usage_;
};

absl::Status CheckInputs(std::span<const NamedValue> inputs) {
  if (inputs.size() != 1 || inputs[0].name != kAudioInput)
    return Invalid(R"(the task transcription takes one input, "audio")");
  const Tensor& tensor = inputs[0].value.tensor();
  if (tensor.dtype() == DType::kString && tensor.size() == 1) return absl::OkStatus();
  return Invalid(R"(input "audio": expected one element of BYTES, a whole file, but got %s)",
                 tensor.TypeString());
}

absl::Status CheckOptions(const GenerationOptions& options) {
  const std::pair<std::string_view, bool> for_text[] = {
      {"stop", !options.stop.empty()},
      {"ignore_eos", options.ignore_eos},
      {"logprobs", options.logprobs.has_value()},
      {"json_object", options.json_object},
  };
  for (const auto& [name, is_set] : for_text) {
    if (is_set) return Invalid("%s is not supported for transcription", Quoted(name));
  }
  return absl::OkStatus();
}

class SpeechJobs final : public JobFactory {
 public:
  explicit SpeechJobs(const GeneratorFolder& folder)
      : model_(ReadSpeechModel(folder)),
        info_{.kind = TaskKind::kTranscription,
              .inputs = {OneElement(kAudioInput)},
              .outputs = {OneElement(kGeneratedTextOutput), OneElement(kFinishReasonOutput),
                          OneElement(kTranscriptOutput, /*optional=*/true)},
              .max_tokens = folder.max_tokens,
              .limits = folder.limits} {}

  const TaskInfo& info() const override { return info_; }

  absl::StatusOr<std::unique_ptr<Job>> Start(const InferRequest& request) const override {
    RETURN_IF_ERROR(request.task.malformed);
    RETURN_IF_ERROR(CheckInputs(request.inputs));
    RETURN_IF_ERROR(CheckOutputs(info_, request.outputs));
    RETURN_IF_ERROR(CheckOptions(request.task.generation));
    ASSIGN_OR_RETURN(std::string language, ChooseLanguage(request.task.generation.language));
    return std::make_unique<SpeechJob>(model_, info_.limits, request, std::move(language));
  }

 private:
  absl::StatusOr<std::string> ChooseLanguage(std::string_view language) const {
    const auto& known = model_.tokens.languages;
    std::string code = LanguageCode(language);
    if (code.empty()) return model_.default_language;
    if (code == model_.default_language || known.contains(code)) return code;
    if (known.empty())
      return Invalid("the language is %s, but the model knows only English", Quoted(language));
    const auto add_code = [](std::string* to, const auto& row) { *to += Printable(row.first); };
    return Invalid("the language is %s; expected the code or English name of one of: %s",
                   Quoted(language), absl::StrJoin(known, ", ", add_code));
  }

  const SpeechModel model_;
  const TaskInfo info_;
};

}  // namespace

std::shared_ptr<const JobFactory> MakeSpeechJobs(const GeneratorFolder& folder) {
  return std::make_shared<SpeechJobs>(folder);
}

}  // namespace onnxd
