#include "server/servables/graph/batch.h"

#include <algorithm>

#include "engine/base/status.h"
#include "engine/runtime/token_budget.h"

namespace onnxd {
namespace {

int64_t FirstDimension(const QueuedRequest& request) {
  return request.inputs.front().value.tensor().dim(0);
}

absl::StatusOr<std::vector<NamedValue>> Merge(const QueuedRequests& requests, int64_t batch_size) {
  std::vector<NamedValue> merged;
  for (const NamedValue& first : requests.front()->inputs) {
    Shape shape = first.value.tensor().shape();
    shape[0] = batch_size;
    ASSIGN_OR_RETURN(Tensor whole, Tensor::Allocate(first.value.dtype(), shape));
    std::byte* next = whole.mutable_data();
    for (const auto& request : requests) {
      const Tensor& part = request->inputs[merged.size()].value.tensor();
      CopyElements(part.dtype(), part.data(), part.size(), next);
      next += part.byte_size();
    }
    merged.push_back({first.name, std::move(whole)});
  }
  return merged;
}

absl::StatusOr<std::vector<std::vector<NamedValue>>> Split(const QueuedRequests& requests,
                                                           int64_t batch_size,
                                                           std::span<const NamedValue> outputs) {
  std::vector<std::vector<NamedValue>> parts(requests.size());
  for (const NamedValue& output : outputs) {
    const Tensor& whole = output.value.tensor();
    if (!whole || whole.rank() == 0 || whole.dim(0) % batch_size != 0) {
      return absl::InternalError("an output of a batch does not split into its samples");
    }
    Shape shape = whole.shape();
    int64_t first = 0;
    for (size_t i = 0; i < requests.size(); ++i) {
      shape[0] = whole.dim(0) / batch_size * requests[i]->batch_size;
      parts[i].push_back({output.name, whole.View(shape, first)});
      first += ElementCount(shape);
    }
  }
  return parts;
}

}  // namespace

int64_t MergeableBatchSize(const Model& model, const QueuedRequest& request) {
  if (!model.report().summary.batching.rows_independent || request.inputs.empty()) return 0;
  for (const NamedValue& input : request.inputs) {
    const Tensor& tensor = input.value.tensor();
    if (!tensor || tensor.rank() == 0 || tensor.dim(0) != FirstDimension(request)) return 0;
    const auto spec = std::ranges::find(model.inputs(), input.name, &ValueSpec::name);
    if (spec == model.inputs().end() || spec->has_default) return 0;
  }
  return FirstDimension(request);
}

int64_t PackableTokens(const Model& model, const QueuedRequest& request) {
  if (!model.report().summary.batching.packs_tokens) return 0;
  int64_t tokens = 0;
  for (const NamedValue& input : request.inputs) {
    const auto spec = std::ranges::find(model.inputs(), input.name, &ValueSpec::name);
    if (spec == model.inputs().end() || spec->has_default) return 0;
    tokens = std::max(tokens, TokenCount(*spec, input.value.tensor().shape()));
  }
  return tokens < kPackedTokensPerThread ? tokens : 0;
}

bool CanMerge(const QueuedRequest& a, const QueuedRequest& b) {
  if (a.tokens > 0 || b.tokens > 0) {
    return a.tokens > 0 && b.tokens > 0 && a.output_names == b.output_names;
  }
  const auto alike = [](const NamedValue& x, const NamedValue& y) {
    return x.name == y.name && std::ranges::equal(Dims(x.value.tensor().shape()).subspan(1),
                                                  Dims(y.value.tensor().shape()).subspan(1));
  };
  return a.output_names == b.output_names && std::ranges::equal(a.inputs, b.inputs, alike);
}

absl::StatusOr<std::vector<std::vector<NamedValue>>> RunBatch(const Model& model,
                                                              const QueuedRequests& requests,
                                                              const RunControl& control,
                                                              int threads, Profile* profile,
                                                              ComputeTimes& times) {
  const RunOptions options{.outputs = requests.front()->output_names,
                           .control = control,
                           .profile = profile,
                           .threads = threads};
  auto lap = [last = RunControl::Clock::now()]() mutable {
    const auto now = RunControl::Clock::now();
    return now - std::exchange(last, now);
  };
  if (requests.size() == 1) {
    std::vector<std::vector<NamedValue>> outputs(1);
    ASSIGN_OR_RETURN(outputs[0], model.Run(requests.front()->inputs, options));
    times.infer = lap();
    return outputs;
  }
  if (requests.front()->tokens > 0) {
    std::vector<std::span<const NamedValue>> inputs;
    for (const auto& request : requests) inputs.emplace_back(request->inputs);
    auto outputs = model.RunTogether(inputs, options);
    times.infer = lap();
    return outputs;
  }
  int64_t batch_size = 0;
  for (const auto& request : requests) batch_size += request->batch_size;
  ASSIGN_OR_RETURN(const std::vector<NamedValue> inputs, Merge(requests, batch_size));
  times.input = lap();
  ASSIGN_OR_RETURN(const std::vector<NamedValue> outputs, model.Run(inputs, options));
  times.infer = lap();
  auto parts = Split(requests, batch_size, outputs);
  times.output = lap();
  return parts;
}

}  // namespace onnxd
