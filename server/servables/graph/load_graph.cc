#include "server/servables/graph/load_graph.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "engine/base/text.h"
#include "engine/deferred_model.h"
#include "server/config/config_file.h"
#include "server/config/labels.h"
#include "server/config/triton_defaults.h"
#include "server/config/validate.h"
#include "server/servables/generation/generator_servable.h"
#include "server/servables/generation/load_generator.h"
#include "server/servables/graph/graph_servable.h"
#include "server/servables/graph/samples.h"
#include "server/servables/member_info.h"
#include "server/servables/sequence/sequence_servable.h"
#include "server/servables/task/load_task.h"
#include "server/servables/task/task_servable.h"
#include "server/store/findings.h"
#include "server/store/graph_choice.h"
#include "server/store/manifest.h"

namespace onnxd {
namespace {

// The path of the model file. Returns nullopt, with the reason in `findings`, if there is no file
// to read.
std::optional<Path> ModelFile(const ServableSource& source, std::vector<Finding>& findings,
                              UsedFiles& files) {
  const auto version = source.model.versions.find(source.version);
  const std::string preferred = source.config ? source.config->default_model_filename : "";
  const std::string setting = source.config ? source.config->settings.file : "";
  absl::StatusOr<Path> file =
      version == source.model.versions.end()
          ? absl::NotFoundError(
                "the model has no version folder, such as 1/, that its policy takes")
          : FindGraph(version->second, setting, preferred, files);
  if (!file.ok()) {
    // A model for another backend has no ONNX file, and that has been reported already.
    if (std::ranges::count(findings, "unsupported-config", &Finding::code) == 0) {
      FileFindings(kModelFile, findings).Fail("model-file-missing", file.status());
    }
    return std::nullopt;
  }
  if (IsFile(version->second.folder / "mapping_config.json")) {
    FileFindings("mapping_config.json", findings)
        .Warning("config-ignored", "OpenVINO Model Server's tensor names are not read",
                 "Clients must use the names in the graph");
  }
  return *std::move(file);
}

// Applies Triton's defaults if they are on. Otherwise warns if they would change the result for
// this config.
void FitConfig(ServableSource& source, const ConfigDefaults& defaults, Report& report) {
  ServingConfig& config = *source.config;
  FileFindings findings(source.config_name, report.findings);
  if (defaults.enabled()) {
    ApplyTritonDefaults(report.summary, defaults, config);
  } else if (config.from_file && TritonWouldBatch(report.summary, config)) {
    // Only a config that asks for batches shows that its clients expect a batch axis.
    if (config.dynamic_batching) {
      findings.Warning("config-ignored", kTritonWouldBatch, kTritonWouldBatchAdvice);
    } else if (source.serve) {
      spdlog::warn("model {}: {}. {}.", Quoted(source.model.name), kTritonWouldBatch,
                   kTritonWouldBatchAdvice);
    }
  }
  FitConfigToGraph(report.summary, config, findings);
  CheckColumns(config, report.findings);
}

void Append(std::vector<Finding>& list, const std::vector<Finding>& more) {
  list.insert(list.end(), more.begin(), more.end());
}

// Loads a graph that was deferred for a generator that failed. Its warnings are in `report`
// already.
std::shared_ptr<const Model> LoadAfterAll(const Path& file, const LoadOptions& options,
                                          Report& report) {
  if (HasErrors(report.findings)) return nullptr;
  LoadResult result = Load(file, options);
  std::erase_if(result.report.findings,
                [](const Finding& finding) { return finding.severity != Severity::kError; });
  Append(report.findings, result.report.findings);
  return std::move(result.model);
}

}  // namespace

std::shared_ptr<Servable> LoadGraph(ServableSource source, const ServableOptions& options,
                                    Report& report, UsedFiles& files) {
  const auto refuse_decoupled = [&] {
    if (source.config) RefuseDecoupled(*source.config, {source.config_name, report.findings});
  };
  const std::optional<Path> file = ModelFile(source, report.findings, files);
  if (!file) {
    refuse_decoupled();
    return nullptr;
  }
  for (const std::string& name : ExternalFiles(*file)) {
    const absl::Status examined = files.Add(file->parent_path() / name).status();
    if (!examined.ok()) FileFindings(name, report.findings).Fail("file-unreadable", examined);
  }
  LoadOptions load = options.load;
  load.control = source.control;

  const Path& folder = source.model.versions.at(source.version).folder;
  const bool samples = source.run_samples && HasSamples(folder, report.findings);
  const TaskFiles task_files(TaskFolders(source.model, source.version, *file), files);
  std::optional<GeneratorGraphs> graphs;
  if (source.config && !source.config->sequence)
    graphs = FindGenerator(source, *file, task_files, files);
  if (!graphs) refuse_decoupled();
  // A generator's own graph runs only for requests with tensors.
  LoadResult result =
      (source.serve || samples) && !HasErrors(report.findings)
          ? (graphs ? LoadDeferred(*file, load, graphs->files.imported) : Load(*file, load))
          : LoadResult{.report = Check(*file, load)};
  const std::vector<Finding> earlier = std::exchange(report, std::move(result.report)).findings;
  const bool graph_is_known = !HasErrors(report.findings);
  Append(report.findings, earlier);
  if (!source.config) return nullptr;
  std::optional<SequencePlan> sequences;
  if (graph_is_known && source.config->sequence) {
    sequences = PlanSequences(source, options.config_defaults, report, files);
  } else {
    if (graph_is_known) FitConfig(source, options.config_defaults, report);
    ReadLabels(source.config_folder, *source.config, report.findings, files);
  }
  std::optional<Task> task;
  std::optional<Generator> generator;
  TaskSettings& settings = source.config->settings;
  if (graph_is_known && graphs) {
    generator = LoadGenerator(*graphs, task_files, settings, load, options.task_limits, report);
    settings.task_signature |= graphs->only_together;
    if (!generator) refuse_decoupled();
    if (!generator && result.model != nullptr) result.model = LoadAfterAll(*file, load, report);
  } else if (graph_is_known && !sequences) {
    task = LoadTask(task_files, file->filename(), settings, options.task_limits, report);
  }
  if (source.description != nullptr) {
    source.description->signature = sequences ? sequences->signature : *source.config;
    if (task) source.description->task = task->info;
    if (generator) source.description->task = generator->jobs->info();
  }

  if (result.model == nullptr) return nullptr;
  if (samples) {
    Append(report.findings,
           CheckSamples(*result.model, load.precision, folder, source.control, options.scheduler));
  }
  if (HasErrors(report.findings) || !source.serve) return nullptr;
  if (!samples && !generator && options.warm_up) {
    WarmUp(*result.model, source.control, options.scheduler);
  }
  std::shared_ptr<Servable> graph = MakeGraphServable(
      std::move(result.model), *std::move(source.config), *options.scheduler, source.stats);
  if (generator) {
    return MakeGeneratorServable(*std::move(generator), std::move(graph), *options.scheduler,
                                 source.stats);
  }
  if (sequences) {
    return MakeSequenceServable(source.model.name, *std::move(sequences), std::move(graph));
  }
  return task ? MakeTaskServable(*std::move(task), std::move(graph), *options.scheduler) : graph;
}

}  // namespace onnxd
