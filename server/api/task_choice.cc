#include "server/api/task_choice.h"

#include "absl/strings/str_cat.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/api/api.h"
#include "server/lifecycle/version_slot.h"

namespace onnxd {
namespace {

bool Fits(const ModelVersion& model, const TaskNeed& need) {
  return model.servable->task() != nullptr && need.fits(model.servable->task()->kind);
}

std::vector<ModelVersionPtr> Fitting(const Api& api, const TaskNeed& need) {
  std::vector<ModelVersionPtr> models = api.ActiveModels();
  std::erase_if(models, [&](const ModelVersionPtr& model) { return !Fits(*model, need); });
  return models;
}

std::string Offer(const std::vector<ModelVersionPtr>& fitting, const TaskNeed& need) {
  constexpr size_t kShown = 20;
  std::string text = absl::StrCat("This route needs ", need.description, ", and the server has ");
  if (fitting.empty()) return text + "none";
  for (size_t i = 0; i < std::min(fitting.size(), kShown); ++i) {
    absl::StrAppend(&text, i == 0 ? "" : ", ", Quoted(fitting[i]->name));
  }
  if (fitting.size() > kShown) absl::StrAppend(&text, " and ", fitting.size() - kShown, " more");
  return text;
}

std::string TaskOf(const ModelVersion& model) {
  const TaskSummary& task = model.report.task;
  if (!task.name.empty()) return absl::StrCat("has the task ", task.name);
  return absl::StrCat("has no task", task.missing.empty() ? "" : ": ", task.missing);
}

// Describes the candidates whose names come after `after`, until two models are known to fit.
void DescribeCandidates(Api& api, const std::string& after, const TaskNeed& need,
                        const RunControl& control, std::function<void(const absl::Status&)> then) {
  const std::vector<ModelVersionPtr> models = api.ActiveModels();
  const auto next = std::ranges::find_if(models, [&](const ModelVersionPtr& model) {
    return model->name > after && model->slot->knowledge() == VersionSlot::Knowledge::kMayHaveTask;
  });
  const auto fits = [&](const ModelVersionPtr& model) { return Fits(*model, need); };
  if (next == models.end() || std::ranges::count_if(models, fits) > 1)
    return then(absl::OkStatus());
  const std::string& name = (*next)->name;
  api.AwaitDescription(name, "", control,
                       [=, &api, then = std::move(then)](const absl::Status& status) {
                         // A model that does not load is no candidate.
                         if (!status.ok() && control.Interrupted()) return then(status);
                         DescribeCandidates(api, name, need, control, then);
                       });
}

}  // namespace

absl::Status CheckFits(const ModelVersion& model, const TaskNeed& need) {
  if (Fits(model, need)) return absl::OkStatus();
  return Invalid("version %d of the model %s %s. This route needs %s", model.version,
                 Quoted(model.name), TaskOf(model), need.description);
}

void DescribeChoices(Api& api, const std::string& default_model, const TaskNeed& need,
                     const RunControl& control, std::function<void(const absl::Status&)> then) {
  if (default_model.empty()) return DescribeCandidates(api, "", need, control, std::move(then));
  api.AwaitDescription(
      default_model, "", control, [=, &api, then = std::move(then)](const absl::Status& status) {
        const ModelVersionPtr model = api.Find(default_model, "").value_or(nullptr);
        if (!status.ok() || model == nullptr || Fits(*model, need)) return then(status);
        DescribeCandidates(api, "", need, control, then);
      });
}

absl::StatusOr<ModelVersionPtr> ChooseModel(Api& api, std::string_view name,
                                            std::string_view version,
                                            std::string_view default_model, const TaskNeed& need) {
  if (!name.empty() || !default_model.empty()) {
    absl::StatusOr<ModelVersionPtr> model = api.Find(name.empty() ? default_model : name, version);
    if (model.ok() ? Fits(**model, need) : !absl::IsNotFound(model.status())) return model;
    // Another model's embeddings must not stand in for those of a default model that is missing.
    if (!model.ok()) {
      return absl::NotFoundError(absl::StrCat(model.status().message(),
                                              name.empty() ? " (--default-model). " : ". ",
                                              Offer(Fitting(api, need), need)));
    }
    if (!name.empty()) {
      return Invalid("the model %s %s. %s", Quoted(name), TaskOf(**model),
                     Offer(Fitting(api, need), need));
    }
  }
  const std::vector<ModelVersionPtr> fitting = Fitting(api, need);
  if (fitting.size() == 1) return fitting[0];
  return Invalid("%s%s", Offer(fitting, need),
                 fitting.empty() ? ""
                                 : ". Name one in \"model\", in the path after /models/, or with "
                                   "--default-model");
}

}  // namespace onnxd
