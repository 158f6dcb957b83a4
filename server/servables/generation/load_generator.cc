#include "server/servables/generation/load_generator.h"

#include <algorithm>
#include <array>
#include <initializer_list>
#include <utility>

#include "absl/strings/str_cat.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "engine/deferred_model.h"
#include "server/config/task_file_names.h"
#include "server/servables/generation/generator_folder.h"
#include "server/servables/generation/speech_job.h"
#include "server/servables/generation/text_job.h"
#include "server/servables/task/load_task.h"
#include "server/servables/task/sentence_modules.h"
#include "server/store/findings.h"
#include "server/store/graph_choice.h"
#include "server/store/manifest.h"

namespace onnxd {
namespace {

// The context of a model whose files give none, such as one with relative positions.
constexpr int64_t kDefaultMaxTokens = 2048;

bool HasPooling(const TaskFiles& files, const TaskSettings& settings) {
  Report unused;
  TaskFolder folder(files, "", settings, unused);
  return HasPoolingModule(folder);
}

// The first of the members that is a plausible size, or 0.
int64_t FirstSize(const JsonValue& object, std::initializer_list<std::string_view> keys) {
  for (const std::string_view key : keys) {
    const double size = object.GetNumber(key, 0).value_or(0);
    if (size >= 1 && size <= INT32_MAX) return static_cast<int64_t>(size);
  }
  return 0;
}

absl::Status ReadGenAiNames(const JsonValue& decoder, DecoderFiles::Names& names) {
  const auto read = [&](std::string_view group, std::string_view key, std::string& name) {
    if (const JsonValue* members = decoder.Find(group)) {
      ASSIGN_OR_RETURN(name, members->Get(key, name));
    }
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(read("inputs", "input_ids", names.input_ids));
  RETURN_IF_ERROR(read("inputs", "attention_mask", names.attention_mask));
  RETURN_IF_ERROR(read("inputs", "position_ids", names.position_ids));
  RETURN_IF_ERROR(read("inputs", "past_key_names", names.past_key));
  RETURN_IF_ERROR(read("inputs", "past_value_names", names.past_value));
  RETURN_IF_ERROR(read("outputs", "logits", names.logits));
  RETURN_IF_ERROR(read("outputs", "present_key_names", names.present_key));
  return read("outputs", "present_value_names", names.present_value);
}

// Completes `files`, and returns the limits on the context that the configs give. 0 is no limit.
std::vector<int64_t> ReadConfigs(TaskFolder& folder, DecoderFiles& files) {
  std::vector<int64_t> limits;
  folder.Read(kModelConfigFile, [&](const JsonValue& top) {
    const JsonValue& config = top.Find("text_config") != nullptr ? *top.Find("text_config") : top;
    limits.push_back(FirstSize(config, {"max_target_positions", "max_position_embeddings",
                                        "n_positions", "max_seq_len", "seq_length"}));
    const int64_t width = FirstSize(config, {"hidden_size", "n_embd", "d_model"});
    const int64_t heads =
        FirstSize(config, {"num_attention_heads", "n_head", "n_heads", "decoder_attention_heads"});
    files.head_size = FirstSize(config, {"head_dim", "d_kv"});
    if (files.head_size == 0 && heads > 0) files.head_size = width / heads;
    return absl::OkStatus();
  });
  folder.Read(kGenAiConfigFile, [&](const JsonValue& config) {
    const JsonValue* model = config.Find("model");
    if (model == nullptr) return absl::OkStatus();
    limits.push_back(FirstSize(*model, {"context_length"}));
    const JsonValue* decoder = model->Find("decoder");
    if (decoder == nullptr) return absl::OkStatus();
    if (const int64_t size = FirstSize(*decoder, {"head_size"}); size > 0) files.head_size = size;
    return ReadGenAiNames(*decoder, files.names);
  });
  return limits;
}

// LongRoPE gives every position other frequencies once a sequence is longer than the original
// context. Returns that length, or 0 if `config` has no such scaling.
int64_t RotarySwitchLength(const JsonValue& config) {
  constexpr std::string_view kLength = "original_max_position_embeddings";
  for (const std::string_view key : {"rope_scaling", "rope_parameters"}) {
    const JsonValue* scaling = config.Find(key);
    if (scaling == nullptr || scaling->Find("long_factor") == nullptr) continue;
    const int64_t length = FirstSize(config, {kLength});
    return length > 0 ? length : FirstSize(*scaling, {kLength});
  }
  return 0;
}

// Cached keys keep the frequencies that they were computed with, so the context ends at the switch.
int64_t LowerToRotarySwitch(int64_t context, TaskFolder& folder) {
  for (const std::string_view file : {kModelConfigFile, kGenAiConfigFile}) {
    folder.Read(file, [&](const JsonValue& top) {
      const JsonValue* model = top.Find("model");
      const JsonValue* decoder = model != nullptr ? model->Find("decoder") : nullptr;
      for (const JsonValue* config : {&top, top.Find("text_config"), model, decoder}) {
        const int64_t length = config != nullptr ? RotarySwitchLength(*config) : 0;
        if (length == 0 || length >= context) continue;
        folder.Warn(file, "context-lowered",
                    absl::StrCat("the context is ", length, " tokens instead of ", context,
                                 ", since the rotary scaling changes past that length"),
                    "\"max_tokens\" in onnxd.json allows more, but longer texts then differ from "
                    "those of transformers");
        context = length;
      }
      return absl::OkStatus();
    });
  }
  return context;
}

// Runs a prompt and one more token, so that a decoder that cannot be driven is known at load, and
// the first request finds the threads and the weights warm.
absl::Status TryOut(const Decoder& decoder, int64_t max_tokens, const RunControl& control) {
  const DecoderInfo& info = decoder.info();
  constexpr std::array<int32_t, 2> kPrompt = {};
  if (info.source == DecoderInfo::Source::kAudioFeatures || max_tokens <= std::ssize(kPrompt)) {
    return absl::OkStatus();
  }
  Tensor source;
  if (info.source == DecoderInfo::Source::kTokens) {
    ASSIGN_OR_RETURN(source, Tensor::Zeros(DType::kInt64, Shape{1, 2}));
  }
  ASSIGN_OR_RETURN(const auto cache, decoder.Start(source, {.control = control}));
  ASSIGN_OR_RETURN(const Buffer logits, Buffer::Allocate(info.vocabulary_size * sizeof(float)));
  for (const size_t tokens : {kPrompt.size(), size_t{1}}) {
    RETURN_IF_ERROR(cache->Reserve(cache->length() + tokens));
    const SequenceStep step = {.cache = cache.get(),
                               .tokens = std::span(kPrompt).first(tokens),
                               .logits = std::span(logits.data<float>(), info.vocabulary_size)};
    RETURN_IF_ERROR(decoder.Step({&step, 1}, {.control = control}));
  }
  return absl::OkStatus();
}

// The main graph has passed its own check, so an error here costs only the task.
void AddFindings(const Report& decoder, TaskFolder& folder, Report& report) {
  for (const Finding& finding : decoder.findings) {
    if (finding.severity == Severity::kError) {
      folder.BlameGraph(Invalid("it cannot generate: %s", finding.ToString()));
    } else if (std::ranges::none_of(report.findings, [&](const Finding& known) {
                 return known.code == finding.code && known.message == finding.message;
               })) {
      report.findings.push_back(finding);
    }
  }
}

// Turns the faults from position `first` on into errors, for a model that has only its task.
void RefuseSet(size_t first, Report& report) {
  for (Finding& finding : std::span(report.findings).subspan(first)) {
    if (finding.code != kUnusableTaskFile) continue;
    finding.severity = Severity::kError;
    finding.advice.clear();
  }
  if (HasErrors(report.findings)) return;
  FileFindings(kModelFile, report.findings)
      .Error(kUnusableTaskFile,
             absl::StrCat("the graphs generate together, but ", report.task.missing),
             R"(To serve one of them on tensors, set "file" and "task": "none" in onnxd.json)");
}

}  // namespace

std::optional<GeneratorGraphs> FindGenerator(const ServableSource& source, const Path& graph,
                                             const TaskFiles& task_files, UsedFiles& used) {
  const ServingConfig& config = *source.config;
  const std::optional<TaskKind> asked = config.settings.task;
  if (asked && asked != TaskKind::kGeneration && asked != TaskKind::kTranscription) {
    return std::nullopt;
  }
  const GraphCompanions companions =
      FindCompanions(source.model.versions.at(source.version), graph, used);
  if (!asked && companions.names().empty() && !task_files.Find(kTokenizerFile).ok()) {
    return std::nullopt;
  }
  const std::vector<std::string> inputs = InputNames(graph);
  const bool has_past =
      std::ranges::any_of(inputs, [](const std::string& name) { return name.starts_with("past"); });
  const bool has_source = std::ranges::count(inputs, "encoder_hidden_states") > 0;
  const auto beside = [&](const std::string& name, bool is_needed) -> std::string {
    if (name.empty() || !is_needed) return "";
    const Path path = graph.parent_path() / name;
    for (const std::string& data : ExternalFiles(path)) {
      used.Add(graph.parent_path() / data).IgnoreError();
    }
    return path;
  };
  GeneratorGraphs graphs = {
      .files = {.decoder = graph,
                .decoder_with_past = beside(companions.decoder_with_past, !has_past),
                .encoder = beside(companions.encoder, has_source)}};
  const bool several = !graphs.files.encoder.empty() || !graphs.files.decoder_with_past.empty();
  graphs.only_together = several && config.default_model_filename.empty() && config.inputs.empty();
  if (asked || several) return graphs;
  if (!has_past && !task_files.Find(kGenAiConfigFile).ok()) return std::nullopt;
  return HasPooling(task_files, config.settings) ? std::nullopt : std::optional(graphs);
}

std::optional<Generator> LoadGenerator(GeneratorGraphs graphs, const TaskFiles& task_files,
                                       const TaskSettings& settings, const LoadOptions& load,
                                       const TaskLimits& limits, Report& report) {
  const size_t first_finding = report.findings.size();
  const std::string graph_name = Path(graphs.files.decoder).filename();
  TaskFolder folder(task_files, graph_name, settings, report);
  std::vector<int64_t> contexts = ReadConfigs(folder, graphs.files);
  DecoderLoadResult loaded = LoadDecoder(graphs.files, load);
  AddFindings(loaded.report, folder, report);

  Generator generator = {.decoder = std::move(loaded.decoder)};
  TaskKind kind = TaskKind::kNone;
  if (generator.decoder != nullptr) {
    const DecoderInfo& info = generator.decoder->info();
    contexts.insert(contexts.end(), {info.max_length, settings.max_tokens.value_or(0)});
    std::erase(contexts, 0);
    int64_t context = contexts.empty() ? kDefaultMaxTokens : std::ranges::min(contexts);
    if (!settings.max_tokens) context = LowerToRotarySwitch(context, folder);
    const GeneratorFolder parts = {
        .files = folder, .decoder = info, .limits = limits, .max_tokens = context};
    const bool hears = info.source == DecoderInfo::Source::kAudioFeatures;
    kind = hears ? TaskKind::kTranscription : TaskKind::kGeneration;
    generator.jobs = hears ? MakeSpeechJobs(parts) : MakeTextJobs(parts);
    if (settings.task.value_or(kind) != kind) {
      folder.BlameSettings(Invalid("\"task\" is %s, but the graphs are for %s",
                                   TaskName(*settings.task), TaskName(kind)));
    }
    if (folder.ok()) {
      folder.BlameGraph(
          At("it cannot generate", TryOut(*generator.decoder, parts.max_tokens, load.control)));
    }
  }
  folder.Summarize(kind);
  WarnOfIdleSettings(folder, folder.ok() ? kind : TaskKind::kNone);
  if (!folder.ok()) {
    if (graphs.only_together) RefuseSet(first_finding, report);
    return std::nullopt;
  }
  if (const std::string& obstacle = generator.decoder->info().obstacle; !obstacle.empty()) {
    folder.Warn(
        graph_name, "slow-decoder",
        absl::StrCat("each request runs alone, and copies its cache for every token: ", obstacle),
        "The text is the same. An export with standard attention is faster");
  }
  for (const std::string& path : {graphs.files.decoder_with_past, graphs.files.encoder}) {
    if (!path.empty()) report.task.files.push_back(Printable(Path(path).filename().native()));
  }
  return generator;
}

}  // namespace onnxd
