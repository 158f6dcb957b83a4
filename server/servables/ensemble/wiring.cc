#include "server/servables/ensemble/wiring.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "engine/base/text.h"

namespace onnxd {
namespace {

using Wire = Wiring::Wire;

class Wirer {
 public:
  Wirer(const ServingConfig& config, FileFindings& findings)
      : config_(config), ensemble_(*config.ensemble), findings_(findings) {}

  Wiring Run() && {
    for (const TensorConfig& input : config_.inputs) {
      wiring_.inputs.push_back(Write(input.name, Wire::kClient));
    }
    for (int step = 0; step < std::ssize(ensemble_.steps); ++step) AddStep(step);
    for (const TensorConfig& output : config_.outputs) wiring_.outputs.push_back(Find(output.name));
    CheckEnds();
    marks_.resize(wiring_.steps.size());
    for (int step = 0; step < std::ssize(marks_); ++step) FindCycles(step);
    return std::move(wiring_);
  }

 private:
  enum class Mark : uint8_t { kNew, kOnPath, kDone };

  int Find(const std::string& name) {
    const auto [found, is_new] = numbers_.try_emplace(name, wiring_.tensors.size());
    if (is_new) wiring_.tensors.push_back({name});
    return found->second;
  }

  std::string WriterName(int writer) const {
    return writer == Wire::kClient ? "the request" : StepName(ensemble_, writer);
  }

  int Write(const std::string& name, int writer) {
    const int tensor = Find(name);
    int& first = wiring_.tensors[tensor].writer;
    if (first == Wire::kNobody) {
      first = writer;
    } else {
      Refuse(absl::StrFormat("tensor %s comes from both %s and %s", Quoted(name), WriterName(first),
                             WriterName(writer)));
    }
    return tensor;
  }

  void AddStep(int number) {
    Wiring::Step& step = wiring_.steps.emplace_back();
    for (const auto& [port, name] : ensemble_.steps[number].inputs) {
      const int tensor = step.inputs.emplace_back(port, Find(name)).tensor;
      wiring_.tensors[tensor].readers.push_back(number);
    }
    for (const auto& [port, name] : ensemble_.steps[number].outputs) {
      step.outputs.push_back({port, Write(name, number)});
    }
  }

  void CheckEnds() {
    std::vector<int> times_output(wiring_.tensors.size());
    for (const int tensor : wiring_.outputs) ++times_output[tensor];
    for (size_t i = 0; i < wiring_.tensors.size(); ++i) {
      const Wire& wire = wiring_.tensors[i];
      const std::string name = Quoted(wire.name);
      if (times_output[i] > 1) Refuse(absl::StrCat("output ", name, " is listed twice"));
      if (times_output[i] > 0 && wire.writer < 0) {
        Refuse(absl::StrCat("no step writes the output ", name));
      } else if (wire.writer == Wire::kNobody) {
        Refuse(absl::StrFormat("%s reads tensor %s, which is neither an input nor a step's output",
                               StepName(ensemble_, wire.readers[0]), name));
      } else if (times_output[i] == 0 && wire.readers.empty()) {
        Refuse(
            absl::StrFormat("tensor %s, from %s, is unused: no step reads it, nor is it an output",
                            name, WriterName(wire.writer)));
      }
    }
  }

  // The config bounds the number of steps, and so the depth of this recursion.
  void FindCycles(int step) {
    if (marks_[step] == Mark::kOnPath) return RefuseCycle(step);
    if (marks_[step] == Mark::kDone) return;
    marks_[step] = Mark::kOnPath;
    path_.push_back(step);
    std::vector<int> writers;
    for (const Wiring::Port& input : wiring_.steps[step].inputs) {
      const int writer = wiring_.tensors[input.tensor].writer;
      if (writer >= 0 && std::ranges::count(writers, writer) == 0) writers.push_back(writer);
    }
    for (const int writer : writers) FindCycles(writer);
    path_.pop_back();
    marks_[step] = Mark::kDone;
  }

  void RefuseCycle(int step) {
    constexpr int kMaxCycles = 20;
    if (++cycles_ > kMaxCycles) return;
    std::vector<std::string> names;
    for (auto each = std::ranges::find(path_, step); each != path_.end(); ++each) {
      names.push_back(StepName(ensemble_, *each));
    }
    names.push_back(names[0]);
    findings_.Error("ensemble-cycle",
                    "the steps form a cycle: " + absl::StrJoin(names, " waits for "));
  }

  void Refuse(std::string_view message) { findings_.Error("ensemble-mismatch", message); }

  const ServingConfig& config_;
  const EnsembleConfig& ensemble_;
  FileFindings& findings_;
  Wiring wiring_;
  absl::flat_hash_map<std::string, int> numbers_;
  std::vector<Mark> marks_;
  std::vector<int> path_;
  int cycles_ = 0;
};

}  // namespace

Wiring WireSteps(const ServingConfig& config, FileFindings& findings) {
  return Wirer(config, findings).Run();
}

std::string StepName(const EnsembleConfig& ensemble, int step) {
  return absl::StrFormat("step %d (model %s)", step + 1, Quoted(ensemble.steps[step].model));
}

}  // namespace onnxd
