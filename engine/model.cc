#include "engine/model.h"

#include <malloc.h>

#include "engine/base/guarded.h"
#include "engine/base/text.h"
#include "engine/deferred_model.h"
#include "engine/described_model.h"
#include "engine/import/finding_log.h"
#include "engine/import/importer.h"
#include "engine/kernels/gemm/bf16.h"
#include "engine/runtime/batch_chunks.h"
#include "engine/runtime/batch_proof.h"
#include "engine/runtime/compile.h"
#include "engine/runtime/estimate.h"
#include "engine/runtime/executor.h"
#include "engine/runtime/on_demand.h"
#include "engine/runtime/packed_run.h"
#include "engine/runtime/request_check.h"
#include "engine/runtime/token_budget.h"

namespace onnxd {
namespace {

constexpr int64_t kBytesWorthTrimming = 4 << 20;

void WithThreads(const LoadOptions& options, const RunControl& control, int threads,
                 absl::FunctionRef<void(Parallel&)> work) {
  if (options.threads) return options.threads->Execute(control, threads, work);
  Serial serial([&control] { return control.Interrupted(); });
  work(serial);
}

void AddFailure(Report& report, const absl::Status& status) {
  FindingLog log;
  log.Fail("load-failed", {"model", ""}, status);
  report.findings.push_back(log.Take().front());
}

// What an interrupted import has found so far may only be an effect of the interruption.
void ReportInterruption(Report& report, const RunControl& control) {
  const absl::Status status = control.Check();
  if (status.ok()) return;
  FindingLog log;
  log.Error("load-cancelled", {"model", ""},
            absl::IsCancelled(status) ? "the load was cancelled" : "the load passed its deadline");
  report = {};
  report.findings = log.Take();
}

ImportedModel ImportAndDescribe(const ImportSource& source, const LoadOptions& options,
                                FileSnapshot* files, bool keep_files = false,
                                ModelDescription* description = nullptr) {
  ImportedModel model;
  const absl::Status status = Guarded([&] {
    model = Import(source, {.limits = options.limits,
                            .files = files,
                            .keep_files = keep_files,
                            .control = options.control,
                            .description = description});
    RETURN_IF_ERROR(options.control.Check());
    if (model.report.verdict() == Verdict::kRejected) return absl::OkStatus();
    ModelSummary& summary = model.report.summary;
    std::vector<ValueSpec> fed;
    for (const ImportedModel::Feed& feed : model.feeds) fed.push_back(summary.inputs[feed.spec]);
    summary.batching = ProveSamplesIndependent(model.graph, fed, summary.outputs);
    summary.batching.packs_tokens = IsWorthPacking(model.graph);
    EstimateCost(model.graph, summary);
    return absl::OkStatus();
  });
  if (!status.ok()) AddFailure(model.report, status);
  ReportInterruption(model.report, options.control);
  return model;
}

// One compiled form of a model.
struct Variant {
  Variant(Graph compiled, std::vector<ImportedModel::Feed> fed, bool packs_tokens)
      : graph(std::move(compiled)), feeds(std::move(fed)), program(graph, packs_tokens) {}

  Graph graph;
  std::vector<ImportedModel::Feed> feeds;
  Reservation bookkeeping;
  Program program;
};

absl::StatusOr<std::unique_ptr<Variant>> CompileVariant(ImportedModel& imported,
                                                        const LoadOptions& options,
                                                        bool packs_tokens) {
  Graph graph = std::move(imported.graph);
  absl::Status compiled;
  WithThreads(options, options.control, 0, [&](Parallel& parallel) {
    compiled = Compile(graph, options.rewrites, options.limits, {parallel, options.control},
                       options.precision);
  });
  RETURN_IF_ERROR(compiled);
  auto variant =
      std::make_unique<Variant>(std::move(graph), std::move(imported.feeds), packs_tokens);
  ASSIGN_OR_RETURN(variant->bookkeeping, Reservation::Make(BookkeepingBytes(variant->graph)));
  return variant;
}

// Makes a variant from the bytes that were checked.
absl::StatusOr<std::shared_ptr<const Variant>> CompileAgain(const ImportSource& source,
                                                            FileSnapshot& files,
                                                            const LoadOptions& options,
                                                            bool defaults_are_inputs) {
  files.StartReplay();
  ImportedModel imported = Import(source, {.limits = options.limits,
                                           .defaults_are_inputs = defaults_are_inputs,
                                           .files = &files,
                                           .control = options.control});
  RETURN_IF_ERROR(files.replay_status());
  RETURN_IF_ERROR(options.control.Check());
  for (const Finding& finding : imported.report.findings) {
    if (finding.severity != Severity::kError) continue;
    if (finding.code == "limit-memory") return absl::ResourceExhaustedError(finding.ToString());
    return Unsupported("%s", finding.ToString());
  }
  return CompileVariant(imported, options, /*packs_tokens=*/false);
}

class LoadedModel final : public Model {
 public:
  LoadedModel(ImportSource source, std::unique_ptr<FileSnapshot> files, LoadOptions options,
              Report report, std::unique_ptr<Variant> variant)
      : source_(std::move(source)),
        files_(std::move(files)),
        options_(std::move(options)),
        report_(std::move(report)),
        input_index_(report_.summary.inputs, "input"),
        output_index_(report_.summary.outputs, "output"),
        folded_(std::move(variant)),
        deferred_(Recompiler(/*defaults_are_inputs=*/false)),
        overridable_(Recompiler(/*defaults_are_inputs=*/true)) {
    options_.control = {};
    if (folded_ != nullptr &&
        std::ranges::none_of(report_.summary.inputs, &ValueSpec::has_default)) {
      source_.bytes.reset();
      files_->Discard();
    }
  }

  const Report& report() const override { return report_; }

  absl::Status Validate(std::span<const NamedValue> inputs,
                        std::span<const std::string> outputs) const override {
    return Match(inputs, outputs).status();
  }

  absl::StatusOr<std::vector<NamedValue>> Run(std::span<const NamedValue> inputs,
                                              const RunOptions& options) const override {
    return Guarded([&] { return RunUnguarded(inputs, options); });
  }

  absl::StatusOr<std::vector<std::vector<NamedValue>>> RunTogether(
      std::span<const std::span<const NamedValue>> requests,
      const RunOptions& options) const override {
    if (requests.size() < 2 || folded_ == nullptr || folded_->program.token_matmuls().empty()) {
      return Model::RunTogether(requests, options);
    }
    return Guarded([&] { return RunTogetherUnguarded(requests, options); });
  }

 private:
  struct Request {
    // Indexed like the input specs; null for an omitted input.
    absl::InlinedVector<const Value*, 8> inputs;
    absl::InlinedVector<int, 8> outputs;
    // Indexed like the output specs; empty if the request names no outputs.
    absl::InlinedVector<bool, 32> wanted;
    bool overrides = false;
  };

  OnDemand<Variant>::Make Recompiler(bool defaults_are_inputs) {
    return [this, defaults_are_inputs](const RunControl& control) {
      LoadOptions reload = options_;
      reload.control = control;
      const absl::MutexLock lock(files_mutex_);
      return Guarded([&] { return CompileAgain(source_, *files_, reload, defaults_are_inputs); });
    };
  }

  absl::StatusOr<Request> Match(std::span<const NamedValue> given,
                                std::span<const std::string> wanted) const {
    Request request;
    request.inputs.resize(inputs().size());
    for (const auto& [name, value] : given) {
      ASSIGN_OR_RETURN(const int index, input_index_.Find(name));
      if (request.inputs[index] != nullptr) {
        return Invalid("input %s must be given once, but is given twice", Quoted(name));
      }
      RETURN_IF_ERROR(CheckInput(inputs()[index], value, options_.limits.max_rank));
      request.inputs[index] = &value;
      request.overrides |= inputs()[index].has_default && !value.is_none();
    }
    for (size_t i = 0; i < inputs().size(); ++i) {
      if (request.inputs[i] == nullptr) RETURN_IF_ERROR(CheckInput(inputs()[i], Value(), 0));
    }
    request.wanted.resize(wanted.empty() ? 0 : outputs().size());
    for (const std::string& name : wanted) {
      ASSIGN_OR_RETURN(const int index, output_index_.Find(name));
      if (std::exchange(request.wanted[index], true)) {
        return Invalid("output %s must be asked for once, but is asked for twice", Quoted(name));
      }
      request.outputs.push_back(index);
    }
    for (int i = 0; wanted.empty() && i < std::ssize(outputs()); ++i) request.outputs.push_back(i);
    return request;
  }

  absl::StatusOr<std::vector<NamedValue>> RunUnguarded(std::span<const NamedValue> given,
                                                       const RunOptions& options) const {
    ASSIGN_OR_RETURN(const Request request, Match(given, options.outputs));
    const Variant* variant = folded_.get();
    if (request.overrides) {
      const absl::StatusOr<std::shared_ptr<const Variant>> made = overridable_.Get(options.control);
      RETURN_IF_ERROR(At("overriding an initializer reads the model again", made.status()));
      variant = made->get();
    } else if (variant == nullptr) {
      const absl::StatusOr<std::shared_ptr<const Variant>> made = deferred_.Get(options.control);
      RETURN_IF_ERROR(At("the graph's first run reads the model again", made.status()));
      variant = made->get();
    }
    const absl::InlinedVector<Value, 4> fed = Feed(*variant, request);
    absl::StatusOr<std::vector<Value>> results = std::vector<Value>();
    WithThreads(options_, options.control, options.threads, [&](Parallel& parallel) {
      results = RunAlone(*variant, request, fed, {parallel, options.control}, options.profile);
    });
    RETURN_IF_ERROR(results.status());
    return Name(request, *results);
  }

  absl::StatusOr<std::vector<std::vector<NamedValue>>> RunTogetherUnguarded(
      std::span<const std::span<const NamedValue>> given, const RunOptions& options) const {
    // The requests differ only in their inputs, so any of them describes the outputs.
    Request request;
    std::vector<PackedRequest> packed;
    for (const std::span<const NamedValue> one : given) {
      ASSIGN_OR_RETURN(request, Match(one, options.outputs));
      if (request.overrides) return Model::RunTogether(given, options);
      packed.push_back({Feed(*folded_, request), Tokens(request)});
    }
    std::vector<std::vector<NamedValue>> named;
    const auto run_groups = [&](const RunEnvironment& environment) -> absl::Status {
      for (std::span<PackedRequest> left = packed; !left.empty();) {
        const std::span<PackedRequest> group = NextGroup(left, environment.parallel.workers());
        left = left.subspan(group.size());
        std::vector<std::vector<Value>> results(1);
        if (group.size() == 1) {
          ASSIGN_OR_RETURN(results[0], RunAlone(*folded_, request, group[0].inputs, environment,
                                                options.profile));
        } else {
          ASSIGN_OR_RETURN(results, RunPacked(folded_->program, group, request.wanted, environment,
                                              options.profile));
        }
        for (std::vector<Value>& result : results) named.push_back(Name(request, result));
      }
      return absl::OkStatus();
    };
    absl::Status status;
    WithThreads(options_, options.control, options.threads,
                [&](Parallel& parallel) { status = run_groups({parallel, options.control}); });
    RETURN_IF_ERROR(status);
    return named;
  }

  static absl::InlinedVector<Value, 4> Feed(const Variant& variant, const Request& request) {
    absl::InlinedVector<Value, 4> fed;
    for (const auto& [spec, fallback] : variant.feeds) {
      const Value* value = request.inputs[spec];
      fed.push_back(value != nullptr && !value->is_none() ? *value : Value(fallback));
    }
    return fed;
  }

  int64_t Tokens(const Request& request) const {
    int64_t tokens = 1;
    for (size_t i = 0; i < inputs().size(); ++i) {
      if (request.inputs[i] == nullptr) continue;
      tokens = std::max(tokens, TokenCount(inputs()[i], request.inputs[i]->tensor().shape()));
    }
    return tokens;
  }

  absl::StatusOr<std::vector<Value>> RunAlone(const Variant& variant, const Request& request,
                                              std::span<const Value> fed,
                                              const RunEnvironment& environment,
                                              Profile* profile) const {
    const bool may_chunk =
        report_.summary.batching.rows_independent && !request.overrides && profile == nullptr;
    Program::Lease lease(variant.program, environment, request.wanted, profile);
    return may_chunk ? RunInChunks(lease, fed) : lease.Run(fed);
  }

  // Takes the requested values out of `results`.
  std::vector<NamedValue> Name(const Request& request, std::span<Value> results) const {
    std::vector<NamedValue> named;
    named.reserve(request.outputs.size());
    for (const int index : request.outputs) {
      named.push_back({outputs()[index].name, std::move(results[index])});
    }
    return named;
  }

  // For the variants that are made on demand.
  ImportSource source_;
  absl::Mutex files_mutex_;
  const std::unique_ptr<FileSnapshot> files_;
  LoadOptions options_;

  const Report report_;
  const SpecIndex input_index_;
  const SpecIndex output_index_;
  // Null for LoadDeferred, which has `deferred_` in its place.
  const std::unique_ptr<const Variant> folded_;
  // These two are declared last, since their threads use the other members.
  mutable OnDemand<Variant> deferred_;
  // Exporters list all the weights as inputs, so those are folded and packed like any constant. The
  // rare request that does override one runs on this variant.
  mutable OnDemand<Variant> overridable_;
};

// With `deferred`, the load is that of LoadDeferred.
LoadResult LoadSource(ImportSource source, const LoadOptions& options,
                      std::shared_ptr<ImportedModel>* deferred = nullptr,
                      ModelDescription* description = nullptr) {
  auto files = std::make_unique<FileSnapshot>();
  const bool defer = deferred != nullptr;
  ImportedModel imported = ImportAndDescribe(source, options, files.get(), defer, description);
  LoadResult result = {.report = imported.report};
  if (result.report.verdict() == Verdict::kRejected) return result;
  absl::StatusOr<std::unique_ptr<Variant>> variant =
      Guarded([&]() -> absl::StatusOr<std::unique_ptr<Variant>> {
        if (defer && files->KeepsEveryFile()) {
          *deferred = std::make_shared<ImportedModel>(std::move(imported));
          return nullptr;
        }
        return CompileVariant(imported, options, result.report.summary.batching.packs_tokens);
      });
  if (variant.ok()) {
    result.model = std::make_shared<LoadedModel>(std::move(source), std::move(files), options,
                                                 result.report, *std::move(variant));
  } else {
    AddFailure(result.report, variant.status());
    ReportInterruption(result.report, options.control);
  }
  // The unpacked weights were freed between the packed ones, and malloc would keep those holes.
  if (result.report.summary.parameter_bytes > kBytesWorthTrimming) malloc_trim(0);
  return result;
}

}  // namespace

absl::StatusOr<std::vector<std::vector<NamedValue>>> Model::RunTogether(
    std::span<const std::span<const NamedValue>> requests, const RunOptions& options) const {
  std::vector<std::vector<NamedValue>> outputs;
  for (const std::span<const NamedValue> inputs : requests) {
    ASSIGN_OR_RETURN(outputs.emplace_back(), Run(inputs, options));
  }
  return outputs;
}

bool CpuSupports(Precision precision) {
  return precision == Precision::kFloat32 || simd::HasFastBf16();
}

Report Check(const std::string& path, const LoadOptions& options) {
  return ImportAndDescribe({.path = path}, options, nullptr).report;
}

LoadResult Load(const std::string& path, const LoadOptions& options) {
  return LoadSource({.path = path}, options);
}

LoadResult LoadDeferred(const std::string& path, const LoadOptions& options,
                        std::shared_ptr<ImportedModel>& imported) {
  return LoadSource({.path = path}, options, &imported);
}

LoadResult LoadBytes(std::string bytes, const LoadOptions& options) {
  return LoadSource({.bytes = std::move(bytes)}, options);
}

LoadResult LoadDescribed(ImportSource source, const LoadOptions& options,
                         ModelDescription& description) {
  return LoadSource(std::move(source), options, /*deferred=*/nullptr, &description);
}

std::vector<std::string> InputNames(const std::string& path) { return ListInputNames(path); }

std::vector<std::string> ExternalFiles(const std::string& path) { return ListExternalFiles(path); }

}  // namespace onnxd
