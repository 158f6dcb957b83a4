#include "server/servables/graph/batch.h"

#include <algorithm>

#include "engine/base/status.h"

namespace onnxd {
namespace {

int64_t RowsOf(const Job& job) { return job.inputs.front().value.tensor().dim(0); }

absl::StatusOr<std::vector<NamedValue>> Merge(std::span<const Job* const> jobs, int64_t rows) {
  std::vector<NamedValue> merged;
  for (const NamedValue& first : jobs.front()->inputs) {
    Shape shape = first.value.tensor().shape();
    shape[0] = rows;
    ASSIGN_OR_RETURN(Tensor whole, Tensor::Allocate(first.value.dtype(), shape));
    std::byte* next = whole.mutable_data();
    for (const Job* job : jobs) {
      const Tensor& part = job->inputs[merged.size()].value.tensor();
      CopyElements(part.dtype(), part.data(), part.size(), next);
      next += part.byte_size();
    }
    merged.push_back({first.name, std::move(whole)});
  }
  return merged;
}

absl::StatusOr<std::vector<std::vector<NamedValue>>> Split(std::span<const Job* const> jobs,
                                                           int64_t rows,
                                                           std::span<const NamedValue> outputs) {
  std::vector<std::vector<NamedValue>> parts(jobs.size());
  for (const NamedValue& output : outputs) {
    const Tensor& whole = output.value.tensor();
    if (!whole || whole.rank() == 0 || whole.dim(0) % rows != 0) {
      return absl::InternalError("an output of a batch does not split into its rows");
    }
    Shape shape = whole.shape();
    int64_t first = 0;
    for (size_t i = 0; i < jobs.size(); ++i) {
      shape[0] = whole.dim(0) / rows * RowsOf(*jobs[i]);
      parts[i].push_back({output.name, whole.View(shape, first)});
      first += ElementCount(shape);
    }
  }
  return parts;
}

}  // namespace

int64_t MergeableRows(const Model& model, const Job& job) {
  if (!model.report().summary.batching.rows_independent || job.inputs.empty()) return 0;
  for (const NamedValue& input : job.inputs) {
    const Tensor& tensor = input.value.tensor();
    if (!tensor || tensor.rank() == 0 || tensor.dim(0) != RowsOf(job)) return 0;
    const auto spec = std::ranges::find(model.inputs(), input.name, &ValueSpec::name);
    if (spec == model.inputs().end() || spec->has_default) return 0;
  }
  return RowsOf(job);
}

bool CanMerge(const Job& a, const Job& b) {
  const auto alike = [](const NamedValue& x, const NamedValue& y) {
    return x.name == y.name && std::ranges::equal(Dims(x.value.tensor().shape()).subspan(1),
                                                  Dims(y.value.tensor().shape()).subspan(1));
  };
  return a.outputs == b.outputs && std::ranges::equal(a.inputs, b.inputs, alike);
}

absl::StatusOr<std::vector<std::vector<NamedValue>>> RunBatch(const Model& model,
                                                              std::span<const Job* const> jobs,
                                                              const RunControl& control,
                                                              ComputeTimes& times) {
  const RunOptions options{.outputs = jobs.front()->outputs, .control = control};
  auto lap = [last = RunControl::Clock::now()]() mutable {
    const auto now = RunControl::Clock::now();
    return now - std::exchange(last, now);
  };
  if (jobs.size() == 1) {
    std::vector<std::vector<NamedValue>> outputs(1);
    ASSIGN_OR_RETURN(outputs[0], model.Run(jobs.front()->inputs, options));
    times.infer = lap();
    return outputs;
  }
  int64_t rows = 0;
  for (const Job* job : jobs) rows += RowsOf(*job);
  ASSIGN_OR_RETURN(const std::vector<NamedValue> inputs, Merge(jobs, rows));
  times.input = lap();
  ASSIGN_OR_RETURN(const std::vector<NamedValue> outputs, model.Run(inputs, options));
  times.infer = lap();
  auto parts = Split(jobs, rows, outputs);
  times.output = lap();
  return parts;
}

}  // namespace onnxd
