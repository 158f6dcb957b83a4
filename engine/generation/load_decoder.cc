#include <malloc.h>

#include <filesystem>
#include <utility>

#include "absl/strings/str_cat.h"
#include "engine/base/guarded.h"
#include "engine/base/text.h"
#include "engine/decoder.h"
#include "engine/generation/copying_decoder.h"
#include "engine/generation/probe.h"
#include "engine/generation/resident_decoder.h"
#include "engine/generation/signature.h"

namespace onnxd {
namespace {

// Adds the file's findings to `report`. With several files, each finding names its own. The file
// is not read if it has been `imported`.
std::optional<GraphFile> ImportFile(const std::string& path, bool is_labelled,
                                    const LoadOptions& options, Report& report,
                                    ImportedModel* imported = nullptr) {
  if (path.empty()) return std::nullopt;
  GraphFile file = {
      .label = is_labelled ? Printable(std::filesystem::path(path).filename().string()) : "",
      .model = imported != nullptr ? std::exchange(*imported, {})
                                   : Import({.path = path}, {.limits = options.limits,
                                                             .control = options.control})};
  for (Finding finding : file.model.report.findings) {
    if (is_labelled) finding.place = absl::StrCat(file.label, ", ", finding.place);
    report.findings.push_back(std::move(finding));
  }
  return file;
}

absl::StatusOr<std::shared_ptr<const Decoder>> CompileDecoder(DecoderGraphs graphs,
                                                              const DecoderInfo& info,
                                                              const LoadOptions& options,
                                                              const RunEnvironment& load) {
  DecoderBase::Parts parts = {
      .info = info, .threads = options.threads, .fixed_source_length = graphs.fixed_source_length};
  if (graphs.encoder) {
    ASSIGN_OR_RETURN(parts.encoder, CompiledGraph::Make(std::move(*graphs.encoder), options, load));
  }
  absl::StatusOr<ResidentGraphs> resident = options.rewrites
                                                ? MakeResidentGraphs(graphs, load.control)
                                                : Unsupported("the rewrites are off");
  if (resident.ok()) {
    // Weights are freed as they are packed only if no other graph holds them.
    graphs = {};
    return MakeResidentDecoder(*std::move(resident), std::move(parts), options, load);
  }
  if (absl::IsResourceExhausted(resident.status())) return resident.status();
  parts.info.obstacle = Printable(resident.status().message());
  return MakeCopyingDecoder(std::move(graphs), std::move(parts), options, load);
}

// Leaves the decoder null if it adds an error to the report or to `log`.
absl::Status Load(const DecoderFiles& files, const LoadOptions& options, FindingLog& log,
                  DecoderLoadResult& result) {
  if (files.decoder.empty()) return Invalid("no file is given for the decoder");
  Report& report = result.report;
  const bool has_several = !files.decoder_with_past.empty() || !files.encoder.empty();
  GraphFiles imported = {
      *ImportFile(files.decoder, has_several, options, report, files.imported.get()),
      ImportFile(files.decoder_with_past, true, options, report),
      ImportFile(files.encoder, true, options, report)};
  report.summary = imported.decoder.model.report.summary;
  if (report.verdict() == Verdict::kRejected) return absl::OkStatus();
  // The two graphs of a pair share their weights.
  const int64_t weight_bytes =
      report.summary.parameter_bytes +
      (imported.encoder ? imported.encoder->model.report.summary.parameter_bytes : 0);

  DecoderGraphs graphs = ReadSignatures(std::move(imported), files, options.control, log);
  if (log.refused()) return absl::OkStatus();
  absl::StatusOr<DecoderInfo> info = MeasureDecoder(graphs, options.control);
  if (!info.ok()) {
    log.Fail(kUnsupportedDecoder, {"the decoder", ""}, info.status());
    return absl::OkStatus();
  }
  info->weight_bytes = weight_bytes;
  return RunWithThreads(
      options.threads.get(), options.control, 0, [&](const RunEnvironment& load) -> absl::Status {
        ASSIGN_OR_RETURN(result.decoder, CompileDecoder(std::move(graphs), *info, options, load));
        return absl::OkStatus();
      });
}

}  // namespace

DecoderLoadResult LoadDecoder(const DecoderFiles& files, const LoadOptions& options) {
  DecoderLoadResult result;
  FindingLog log;
  const absl::Status status = Guarded([&] { return Load(files, options, log, result); });
  if (!status.ok()) log.Fail("load-failed", {"model", ""}, status);
  // What an interrupted load has found may only be an effect of the interruption.
  if (const absl::Status stopped = options.control.Check(); !stopped.ok()) {
    result = {};
    log = {};
    log.Error(
        "load-cancelled", {"model", ""},
        absl::IsCancelled(stopped) ? "the load was cancelled" : "the load passed its deadline");
  }
  std::ranges::move(log.Take(), std::back_inserter(result.report.findings));
  // The unpacked weights were freed between the packed ones, and malloc would keep those holes.
  malloc_trim(0);
  return result;
}

}  // namespace onnxd
