#include "server/servables/example/input_search.h"

#include <algorithm>
#include <chrono>
#include <deque>
#include <functional>
#include <optional>
#include <random>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/hash/hash.h"
#include "absl/strings/str_cat.h"
#include "engine/base/status.h"
#include "server/servables/example/input_changes.h"
#include "server/servables/graph/samples.h"

namespace onnxd {
namespace {

constexpr std::chrono::seconds kSearchTime{5};
constexpr size_t kMaxAttempts = 4000;
// Larger inputs would not fit in a request.
constexpr int64_t kMaxGuessedElements = 64 << 20;
// A change may not make the inputs larger than this, or than twice the first guess.
constexpr int64_t kMaxChangedElements = 4 << 20;
// The search goes on from this many refusals by one node, and from this many in all.
constexpr int kRefusalsPerPlace = 3;
constexpr size_t kMaxRefusalsKept = 64;

int64_t TotalElements(const MadeUpInputs& inputs) {
  int64_t total = 0;
  for (const MadeUpInput& input : inputs) total = AddSizes(total, ElementCount(input.shape));
  return total;
}

// The values of a small tensor. Empty if it is large, or has a value that cannot be printed.
std::vector<std::string> SpelledValues(const Tensor& tensor) {
  const DType dtype = tensor.dtype();
  std::vector<std::string> values;
  for (int64_t i = 0; tensor.size() <= kMaxSpelledElements && i < tensor.size(); ++i) {
    values.push_back(dtype == DType::kString                     ? tensor.data<std::string>()[i]
                     : ComparesWithTolerance(dtype)              ? absl::StrCat(tensor.DoubleAt(i))
                     : IsInteger(dtype) || dtype == DType::kBool ? absl::StrCat(tensor.IntAt(i))
                                                                 : "");
    if (!CanHold(dtype, values.back())) return {};
  }
  return values;
}

// `guess` with the shapes of the first sample, and then with its small tensors too. Empty if there
// is no sample.
std::vector<MadeUpInputs> LikeSample(std::span<const ValueSpec> specs, const MadeUpInputs& guess,
                                     const InputLeads& leads) {
  if (leads.samples_folder.empty()) return {};
  const auto samples = NumberedFiles(leads.samples_folder, kSamplePrefix, "");
  if (samples.empty()) return {};
  MadeUpInputs shaped = guess;
  MadeUpInputs filled = guess;
  for (const auto& [number, file] : NumberedFiles(samples.begin()->second, "input_", ".pb")) {
    const absl::StatusOr<NamedValue> read = ReadValueProto(file, leads.graph_inputs, number);
    if (!read.ok() || !read->value.is_tensor()) continue;
    const Tensor& tensor = read->value.tensor();
    const size_t i = std::ranges::find(specs, read->name, &ValueSpec::name) - specs.begin();
    if (i == specs.size() || tensor.dtype() != specs[i].dtype) continue;
    if (specs[i].has_rank &&
        !std::ranges::equal(specs[i].shape, tensor.shape(), std::not_fn(SurelyDiffer))) {
      continue;
    }
    filled[i].shape = shaped[i].shape = tensor.shape();
    if (auto values = SpelledValues(tensor); !values.empty()) filled[i].values = std::move(values);
  }
  return {shaped, filled};
}

// A breadth-first search. The model is a black box, so the sign of progress is an error from a
// place that has given few so far.
class InputSearch {
 public:
  InputSearch(std::span<const ValueSpec> specs, const InputLeads& leads, const RunControl& control,
              TryInputs run)
      : specs_(specs), leads_(leads), control_(control), run_(run) {
    const bool all_floats = std::ranges::all_of(specs, IsFloat, &ValueSpec::dtype);
    if (!all_floats && !leads.graph.empty()) compared_ = ListComparedValues(leads.graph);
    guess_ = GuessInputs(specs, compared_);
    max_elements_ = std::max(kMaxChangedElements, MultiplySizes(2, TotalElements(guess_)));
  }

  FoundInputs Run() {
    if (TotalElements(guess_) > kMaxGuessedElements) {
      return {guess_, Invalid("the inputs are too large to try")};
    }
    const auto attempt = [this](const MadeUpInputs& inputs) { return Attempt(inputs); };
    if (Attempt(guess_)) std::ranges::all_of(LikeSample(specs_, guess_, leads_), attempt);
    for (size_t likely = 0, swept = 0; !result_ && swept < refusals_.size();) {
      if (likely < refusals_.size()) {
        ForEachLikelyChange(refusals_[likely++], attempt);
      } else {
        ForEachCommonSize(refusals_[swept++], attempt);
      }
    }
    return result_.value_or(GiveUp());
  }

 private:
  FoundInputs GiveUp() const { return {guess_, Invalid("%s", first_error_)}; }

  // Returns whether the search goes on.
  bool Attempt(const MadeUpInputs& inputs) {
    if (const absl::Status stopped = control_.Check(); !stopped.ok()) return Stop(guess_, stopped);
    if (TotalElements(inputs) > max_elements_) return true;
    size_t hash = 0;
    for (const MadeUpInput& input : inputs) hash = absl::HashOf(hash, input.shape, input.values);
    if (!attempted_.insert(hash).second) return true;

    absl::StatusOr<std::vector<NamedValue>> tensors = ToTensors(inputs);
    const absl::Status status =
        tensors.ok() ? run_(*std::move(tensors), control_) : tensors.status();
    if (status.ok() || absl::IsDeadlineExceeded(status) || absl::IsCancelled(status) ||
        absl::IsUnavailable(status)) {
      return Stop(inputs, status);
    }
    const std::string error(status.message());
    if (attempted_.size() == 1) first_error_ = error;
    if (++refusals_by_place_[error.substr(0, error.rfind(": "))] <= kRefusalsPerPlace &&
        refusals_.size() < kMaxRefusalsKept) {
      refusals_.push_back({specs_, compared_, inputs, error});
    }
    if (attempted_.size() == kMaxAttempts) result_ = GiveUp();
    return !result_;
  }

  bool Stop(const MadeUpInputs& inputs, absl::Status status) {
    if (absl::IsDeadlineExceeded(status)) {
      status = absl::DeadlineExceededError(
          absl::StrCat("the model had accepted nothing when the time for the search ended",
                       first_error_.empty() ? "" : ". Its first error was: ", first_error_));
    }
    result_ = {inputs, std::move(status)};
    return false;
  }

  const std::span<const ValueSpec> specs_;
  const InputLeads& leads_;
  const RunControl control_;
  const TryInputs run_;
  std::map<std::string, ComparedValues> compared_;
  MadeUpInputs guess_;
  int64_t max_elements_ = 0;

  absl::flat_hash_set<size_t> attempted_;
  std::string first_error_;
  absl::flat_hash_map<std::string, int> refusals_by_place_;
  // A deque, since it grows while its elements are in use.
  std::deque<RefusedInputs> refusals_;
  std::optional<FoundInputs> result_;
};

}  // namespace

FoundInputs SearchInputs(std::span<const ValueSpec> specs, const InputLeads& leads,
                         RunControl control, TryInputs run) {
  control.deadline = std::min(control.deadline, RunControl::Clock::now() + kSearchTime);
  return InputSearch(specs, leads, control, run).Run();
}

absl::StatusOr<std::vector<NamedValue>> MakeUpInputs(const Model& model, const InputLeads& leads,
                                                     std::span<const ValueSpec> specs) {
  std::vector<ValueSpec> required;
  std::ranges::remove_copy_if(specs.empty() ? model.inputs() : specs, std::back_inserter(required),
                              &ValueSpec::optional);
  const auto run = [&](const std::vector<NamedValue>& inputs, const RunControl& control) {
    return model.Run(inputs, {.control = control}).status();
  };
  const MadeUpInputs found = SearchInputs(required, leads, {}, run).inputs;
  ASSIGN_OR_RETURN(std::vector<NamedValue> tensors, ToTensors(found));
  for (size_t i = 0; i < found.size(); ++i) {
    if (found[i].dtype != DType::kFloat32 || found[i].values != std::vector<std::string>{"0"})
      continue;
    std::mt19937 random(1);
    std::uniform_real_distribution<float> uniform;
    std::ranges::generate(tensors[i].value.tensor().mutable_values<float>(),
                          [&] { return uniform(random); });
  }
  return tensors;
}

}  // namespace onnxd
