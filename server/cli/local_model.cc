#include "server/cli/local_model.h"

#include <iostream>

#include "server/cli/model_files.h"
#include "server/cli/output.h"
#include "server/cli/precision.h"

namespace onnxd {

std::vector<Flag> WithLocalModelFlags(std::vector<Flag> flags, LocalModelOptions& options) {
  flags.insert(flags.begin(), {.names = "MODEL",
                               .target = &options.path,
                               .help = "An .onnx file, or its folder",
                               .required = true});
  flags.push_back({.names = "--threads",
                   .target = &options.threads,
                   .help = "By default, as many as there are CPUs",
                   .value_name = "N",
                   .max = 1024});
  flags.push_back(PrecisionFlag(
      options.precision,
      "Of large matmuls and convolutions; by default that of onnxd.json, or float32"));
  flags.push_back(JsonFlag(options.json));
  return flags;
}

LocalModel LoadLocalModel(const LocalModelOptions& options) {
  const absl::StatusOr<LocalGraph> graph = GraphAt(options.path);
  if (!graph.ok()) return {.exit_code = Fail(graph.status(), kExitUsage, options.json)};
  MentionOtherGraphs(options.path);
  const auto threads = std::make_shared<ThreadPool>(options.threads);
  const Precision wanted =
      options.precision.value_or(graph->precision.value_or(Precision::kFloat32));
  const LoadOptions load = {.threads = threads, .precision = UsablePrecision(wanted)};
  LoadResult loaded = Load(graph->file, load);
  if (loaded.model == nullptr) {
    return {.exit_code = PrintResult(loaded.report, {.subject = options.path}, options.json)};
  }
  if (!options.json) std::cerr << FindingsText(ToProto(loaded.report.findings), false);
  return {.model = std::move(loaded.model), .threads = threads->threads(), .options = load};
}

}  // namespace onnxd
