#include "server/servables/generation/text_job.h"

#include <algorithm>
#include <array>
#include <limits>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "engine/base/status.h"
#include "server/common/json_writer.h"
#include "server/processors/sampling/sampler.h"
#include "server/processors/sampling/text_stream.h"
#include "server/processors/text/base/unicode.h"
#include "server/servables/generation/job_outputs.h"
#include "server/servables/generation/language_model.h"
#include "server/servables/generation/text_prompt.h"
#include "server/servables/generation_parameters.h"

namespace onnxd {
namespace {

constexpr auto kOutputs =
    std::to_array({kGeneratedTextOutput, kFinishReasonOutput, kLogprobsOutput});
// A token of the prompt or the reply, and the sampler's count of it.
constexpr int64_t kBytesPerToken = 32;

class TextJob final : public Job {
 public:
  TextJob(const LanguageModel& model, const TaskInfo& info, const InferRequest& request,
          TextPrompt prompt)
      : model_(model),
        info_(info),
        request_(request),
        options_(request.task.generation),
        prompt_(prompt) {}

  absl::StatusOr<std::optional<Pass>> NextPass(const RunControl& control) override {
    if (writer_ != nullptr) return std::nullopt;
    ASSIGN_OR_RETURN(std::vector<int32_t> ids, TokenizePrompt(prompt_, model_, info_, control));
    usage_.tokens = std::ssize(ids);
    Pass pass = {.prompt = model_.config().decoder_prompt};
    // A completion continues its prompt, so its first space is kept.
    std::optional<int32_t> previous;
    if (pass.prompt.empty()) {
      if (prompt_.form != TextPrompt::Form::kMessages) previous = LastTextToken(ids);
      pass.prompt = std::move(ids);
    } else {
      const std::vector<int64_t> source(ids.begin(), ids.end());
      ASSIGN_OR_RETURN(pass.source, Tensor::Of<int64_t>(Shape{1, usage_.tokens}, source));
    }
    const int64_t room = info_.max_tokens - std::ssize(pass.prompt);
    max_tokens_ = std::min(options_.max_tokens.value_or(room), room);
    pass.max_length = std::ssize(pass.prompt) + max_tokens_;

    if (options_.json_object) {
      ASSIGN_OR_RETURN(json_mask_, model_.GetJsonMask(control));
    }
    if (options_.logprobs) {
      ASSIGN_OR_RETURN(logprobs_, Buffer::Allocate(model_.vocabulary_size() * sizeof(float)));
    }
    writer_ = std::make_unique<Writer>(Sampler(model_.config().SamplingFor(options_), pass.prompt),
                                       TextStream(model_.tokenizer(), options_.stop, previous));
    RETURN_IF_ERROR(CountMemory());
    return pass;
  }

  absl::StatusOr<std::span<const int32_t>> Advance(std::span<float> logits) override {
    const GenerationConfig& config = model_.config();
    const std::span<float> logprobs(logprobs_.data<float>(), logprobs_.size() / sizeof(float));
    if (options_.logprobs) LogSoftmax(logits, logprobs);
    for (const int32_t id : config.suppressed_tokens) {
      logits[id] = -std::numeric_limits<float>::infinity();
    }
    if (json_mask_ != nullptr) json_mask_->Apply(json_, logits);
    ASSIGN_OR_RETURN(token_, writer_->sampler.Choose(logits));
    ++usage_.generated_tokens;

    if (!options_.ignore_eos && std::ranges::binary_search(config.end_tokens, token_)) {
      return End("stop");
    }
    writer_->text.Add(token_);
    if (options_.logprobs) AddLogprobs(logprobs);
    if (json_mask_ != nullptr) json_.Add(json_mask_->Bytes(token_));
    RETURN_IF_ERROR(CountMemory());
    if (writer_->text.stopped() || json_.complete()) return End("stop");
    if (usage_.generated_tokens >= max_tokens_) return End("length");
    return std::span<const int32_t>(&token_, 1);
  }

  absl::StatusOr<std::vector<InferOutput>> TakePiece() override {
    const std::string text = writer_ != nullptr ? writer_->text.Take() : "";
    if (text.empty()) return std::vector<InferOutput>();
    return Outputs(text, /*is_last=*/false);
  }

  absl::StatusOr<InferResult> Finish() override {
    InferResult result = {.usage = usage_};
    ASSIGN_OR_RETURN(result.outputs,
                     Outputs(writer_ != nullptr ? writer_->text.Take() : "", /*is_last=*/true));
    return result;
  }

 private:
  // What can be made only once the prompt has been tokenized.
  struct Writer {
    Sampler sampler;
    TextStream text;
  };

  std::optional<int32_t> LastTextToken(std::span<const int32_t> ids) const {
    const auto last = std::find_if(ids.rbegin(), ids.rend(),
                                   [&](int32_t id) { return !model_.tokenizer().IsSpecial(id); });
    if (last == ids.rend()) return std::nullopt;
    return *last;
  }

  std::span<const int32_t> End(std::string_view reason) {
    writer_->text.Finish();
    finish_reason_ = writer_->text.stopped() ? "stop" : reason;
    return {};
  }

  absl::Status CountMemory() {
    // While a string doubles, it takes three times its size.
    const auto text = static_cast<int64_t>(writer_->text.buffered_bytes() + entries_.text().size());
    const int64_t bytes = 3 * text + kBytesPerToken * (usage_.tokens + usage_.generated_tokens);
    if (bytes <= memory_.bytes()) return absl::OkStatus();
    memory_ = {};
    ASSIGN_OR_RETURN(memory_, Reservation::Make(bytes + bytes / 2));
    return absl::OkStatus();
  }

  void AddLogprobs(std::span<const float> logprobs) {
    const auto add_members = [&](int32_t id) {
      // JSON has no -infinity, and this is what OpenAI writes for it.
      constexpr float kLeast = -9999;
      const std::string bytes = model_.tokenizer().TokenBytes(id, /*previous=*/id);
      entries_.Key("token").String(tokenizing::RepairUtf8(bytes));
      entries_.Key("logprob").Float(logprobs[id] > kLeast ? logprobs[id] : kLeast);
      entries_.Key("bytes").Ints(std::vector<uint8_t>(bytes.begin(), bytes.end()));
    };
    entries_.BeginObject();
    add_members(token_);
    entries_.Key("top_logprobs").BeginArray();
    for (const int32_t id : Likeliest(logprobs, options_.logprobs.value_or(0))) {
      entries_.BeginObject();
      add_members(id);
      entries_.EndObject();
    }
    entries_.EndArray().EndObject();
  }

  absl::StatusOr<std::vector<InferOutput>> Outputs(const std::string& text, bool is_last) {
    const std::string entries = std::exchange(entries_, {}).Take();
    std::vector<std::string_view> names;
    for (const RequestedOutput& output : request_.outputs) names.emplace_back(output.name);
    if (names.empty()) names.assign(kOutputs.begin(), kOutputs.end());
    std::vector<InferOutput> outputs;
    for (const std::string_view name : names) {
      if (name == kFinishReasonOutput && !is_last) continue;
      if (name == kLogprobsOutput && !options_.logprobs) continue;
      std::string value = name == kGeneratedTextOutput ? text
                          : name == kLogprobsOutput    ? absl::StrCat("[", entries, "]")
                                                       : std::string(finish_reason_);
      ASSIGN_OR_RETURN(outputs.emplace_back(), StringOutput(name, std::move(value)));
    }
    return outputs;
  }

  const LanguageModel& model_;
  const TaskInfo& info_;
  const InferRequest& request_;
  const GenerationOptions& options_;
  const TextPrompt prompt_;

  int64_t max_tokens_ = 0;
  std::unique_ptr<Writer> writer_;
  // Null unless the reply must be JSON.
  const JsonMask* json_mask_ = nullptr;
  JsonPrefix json_;
  // Those of the current step, and the JSON objects for the tokens that have not been sent.
  Buffer logprobs_;
  JsonWriter entries_;

  int32_t token_ = 0;
  std::string_view finish_reason_ = "length";
  TokenUsage usage_;
  Reservation memory_;
};

class TextJobs final : public JobFactory {
 public:
  explicit TextJobs(const GeneratorFolder& folder)
      : model_(folder),
        info_{.kind = TaskKind::kGeneration,
              .inputs = {OneElement(kPromptInput, false), OneElement(kMessagesInput, true),
                         OneElement(kStreamInput, true, DType::kBool),
                         OneElement(kSamplingParametersInput, true)},
              .max_tokens = folder.max_tokens,
              .limits = folder.limits} {
    // Clients see from this input whether the model can chat.
    if (!model_.chat().ok()) {
      std::erase_if(info_.inputs, [](const auto& input) { return input.name == kMessagesInput; });
    }
    for (const std::string_view name : kOutputs) {
      info_.outputs.push_back(OneElement(name, /*optional=*/name == kLogprobsOutput));
    }
    if (std::ssize(model_.config().decoder_prompt) >= folder.max_tokens) {
      folder.files.BlameGraph(
          Invalid("a context of %d tokens leaves no room for a reply", folder.max_tokens));
    }
  }

  const TaskInfo& info() const override { return info_; }

  absl::StatusOr<std::unique_ptr<Job>> Start(const InferRequest& request) const override {
    RETURN_IF_ERROR(request.task.malformed);
    ASSIGN_OR_RETURN(const TextPrompt prompt, FindPrompt(request, info_.limits));
    if (prompt.form == TextPrompt::Form::kMessages) RETURN_IF_ERROR(model_.chat().status());
    RETURN_IF_ERROR(CheckOutputs(info_, request.outputs));
    return std::make_unique<TextJob>(model_, info_, request, prompt);
  }

 private:
  LanguageModel model_;
  TaskInfo info_;
};

}  // namespace

std::shared_ptr<const JobFactory> MakeTextJobs(const GeneratorFolder& folder) {
  return std::make_shared<TextJobs>(folder);
}

}  // namespace onnxd
