#include "server/servables/ensemble/load_ensemble.h"

#include <algorithm>
#include <optional>
#include <set>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "engine/base/text.h"
#include "server/config/config_file.h"
#include "server/config/labels.h"
#include "server/servables/ensemble/ensemble_servable.h"
#include "server/servables/ensemble/member_tensors.h"
#include "server/servables/generation_parameters.h"
#include "server/servables/member_info.h"

namespace onnxd {
namespace {

// What the ensemble or one of its steps says about a tensor.
struct Claim {
  // `input "x" of step 1 (model "a")`.
  std::string place;
  MemberTensors owner;
  const TensorConfig* tensor = nullptr;

  std::string Text() const {
    return absl::StrFormat("%s is %v%s", place, tensor->dtype,
                           tensor->any_rank ? "" : ShapeString(owner.FullShape(*tensor)));
  }

  // Its shapes with the batch axis, or else without.
  std::vector<Shape> Shapes(bool with_batch_axis) const {
    const Shape& dims = tensor->dims;
    std::vector<Shape> shapes = {with_batch_axis ? owner.FullShape(*tensor) : dims};
    if (owner.loose && dims.empty()) shapes.push_back({1});
    if (owner.loose && dims == Shape{kUnknown} && with_batch_axis) shapes.push_back({kUnknown, 1});
    return shapes;
  }
};

// As in Triton, the shapes must match either with their batch axes or without.
bool Agree(const Claim& a, const Claim& b) {
  if (a.tensor->dtype != b.tensor->dtype) return false;
  if (a.tensor->any_rank || b.tensor->any_rank) return true;
  for (const bool with_batch_axis : {true, false}) {
    for (const Shape& of_a : a.Shapes(with_batch_axis)) {
      for (const Shape& of_b : b.Shapes(with_batch_axis)) {
        if (MayMatch(of_a, of_b)) return true;
      }
    }
  }
  return false;
}

std::string NamesOf(std::span<const TensorConfig> tensors) {
  return absl::StrJoin(tensors, ", ", [](std::string* out, const TensorConfig& tensor) {
    *out += Quoted(tensor.name);
  });
}

class MemberCheck {
 public:
  MemberCheck(const ServingConfig& config, const Wiring& wiring, FileFindings& findings)
      : config_(config), wiring_(wiring), findings_(findings), claims_(wiring.tensors.size()) {
    const MemberTensors own = MemberTensors::Of(config);
    for (size_t i = 0; i < config.inputs.size(); ++i) {
      Add(wiring.inputs[i], {"the ensemble's input", own, &config.inputs[i]});
    }
    for (size_t i = 0; i < config.outputs.size(); ++i) {
      Add(wiring.outputs[i], {"the ensemble's output", own, &config.outputs[i]});
    }
  }

  void CheckStep(int number, const MemberInfo& member) {
    const EnsembleStep& step = config_.ensemble->steps[number];
    const std::string name = StepName(*config_.ensemble, number);
    if (!member.status.ok()) {
      if (!reported_.emplace(step.model, step.version).second) return;
      // A nested ensemble's error quotes those of its own members.
      constexpr size_t kMaxQuoted = 600;
      findings_.Error(
          absl::IsNotFound(member.status) ? "ensemble-member-missing" : "ensemble-cycle",
          absl::StrCat(name, ": ", member.status.message().substr(0, kMaxQuoted)));
    }
    if (!member.signature) return;
    const MemberTensors tensors = TensorsOf(number, member);
    if (tensors.max_batch_size > 0 && tensors.max_batch_size < config_.max_batch_size) {
      Refuse(absl::StrFormat("%s has the max_batch_size %d, which is below the ensemble's %d", name,
                             tensors.max_batch_size, config_.max_batch_size));
    }
    for (const TensorConfig& input : tensors.inputs) {
      if (input.optional || step.inputs.contains(input.name)) continue;
      Refuse(absl::StrFormat("%s needs the input %s, which its input_map lacks", name,
                             Quoted(input.name)));
    }
    CheckPorts(name, "input", wiring_.steps[number].inputs, tensors, tensors.inputs);
    CheckPorts(name, "output", wiring_.steps[number].outputs, tensors, tensors.outputs);
  }

 private:
  // If the graph and the task have an input of the same name, its type decides.
  MemberTensors TensorsOf(int number, const MemberInfo& member) const {
    const TaskInfo* task = member.task ? &*member.task : nullptr;
    for (const Wiring::Port& port : wiring_.steps[number].inputs) {
      const std::optional<Claim>& claim = claims_[port.tensor];
      if (task != nullptr && FindTensor(task->inputs, port.name) != nullptr && claim &&
          claim->tensor->dtype == DType::kString) {
        return MemberTensors::OfTask(*task);
      }
    }
    return MemberTensors::Of(*member.signature, task, config_.ensemble->steps[number]);
  }

  void CheckPorts(std::string_view step, std::string_view side, std::span<const Wiring::Port> ports,
                  const MemberTensors& owner, std::span<const TensorConfig> known) {
    for (const auto& [name, tensor] : ports) {
      // Tasks take these without listing them.
      const bool unlisted = owner.is_task && (name == kTokensOutput || name == kStreamInput ||
                                              name == kSamplingParametersInput);
      if (const TensorConfig* found = FindTensor(known, name)) {
        Add(tensor, {absl::StrCat(side, " ", Quoted(name), " of ", step), owner, found});
      } else if (!unlisted) {
        Refuse(absl::StrFormat("%s has no %s %s; it has %s", step, side, Quoted(name),
                               NamesOf(known)));
      }
    }
  }

  void Add(int tensor, Claim claim) {
    if (claim.tensor->dtype == DType::kUndefined) return;
    std::optional<Claim>& first = claims_[tensor];
    if (first && !Agree(*first, claim)) {
      Refuse(absl::StrFormat("tensor %s: %s, but %s", Quoted(wiring_.tensors[tensor].name),
                             first->Text(), claim.Text()));
    } else if (!first || first->tensor->any_rank) {
      first = std::move(claim);
    }
  }

  void Refuse(std::string_view message) { findings_.Error("ensemble-mismatch", message); }

  const ServingConfig& config_;
  const Wiring& wiring_;
  FileFindings& findings_;
  // For each tensor, the claim that the later ones are compared with.
  std::vector<std::optional<Claim>> claims_;
  std::set<std::pair<std::string, int64_t>> reported_;
};

// An ensemble has no graph to complete its config from.
std::vector<ValueSpec> CheckTensors(std::string_view side, std::vector<TensorConfig>& tensors,
                                    int max_batch_size, FileFindings& findings) {
  if (tensors.empty()) findings.Error("config-malformed", absl::StrCat("it lists no ", side));
  std::vector<ValueSpec> specs;
  for (const TensorConfig& tensor : tensors) {
    if (tensor.dtype == DType::kUndefined || tensor.any_rank ||
        std::ranges::min(tensor.dims) < kUnknown) {
      findings.Error(
          "config-malformed",
          absl::StrFormat("%s %s of an ensemble needs a data_type, and dims of -1 or more", side,
                          Quoted(tensor.name)));
    }
    const Shape shape = MemberTensors{.max_batch_size = max_batch_size}.FullShape(tensor);
    specs.push_back({.name = Printable(tensor.name),
                     .optional = tensor.optional,
                     .dtype = tensor.dtype,
                     .has_rank = true,
                     .shape = shape,
                     .dim_names = std::vector<std::string>(shape.size())});
  }
  return specs;
}

// The config with the shapes that the steps see.
ServingConfig Reshaped(ServingConfig config) {
  for (auto* tensors : {&config.inputs, &config.outputs}) {
    for (TensorConfig& tensor : *tensors) tensor.dims = tensor.reshape.value_or(tensor.dims);
  }
  return config;
}

}  // namespace

// NOLINTNEXTLINE(performance-unnecessary-value-param): every kind has this signature.
std::shared_ptr<Servable> LoadEnsemble(ServableSource source, const ServableOptions& options,
                                       Report& report, UsedFiles& files) {
  ServingConfig& config = *source.config;
  FileFindings findings(source.config_name, report.findings);
  RefuseDecoupled(config, findings);
  if (!source.model.versions.contains(source.version)) {
    findings.Error("model-file-missing",
                   "the model has no version folder, such as 1/, that its policy takes");
  }
  if (config.ensemble->steps.empty()) return nullptr;
  report.summary.inputs = CheckTensors("input", config.inputs, config.max_batch_size, findings);
  report.summary.outputs = CheckTensors("output", config.outputs, config.max_batch_size, findings);
  report.summary.batching.obstacle = "an ensemble's steps are batched by their own models";

  EnsemblePlan plan{.name = source.model.name, .inner = Reshaped(config)};
  plan.wiring = WireSteps(config, findings);
  MemberCheck check(plan.inner, plan.wiring, findings);
  for (int step = 0; step < std::ssize(source.members); ++step) {
    check.CheckStep(step, *source.members[step]);
    plan.nested.push_back(source.members[step]->is_ensemble);
  }
  ReadLabels(source.config_folder, config, report.findings, files);
  if (source.description != nullptr) source.description->signature = config;
  if (HasErrors(report.findings) || !source.serve) return nullptr;
  return MakeEnsembleServable(std::move(config), std::move(plan), *options.finder,
                              *options.scheduler, std::move(source.stats), options.cache);
}

}  // namespace onnxd
