#include "server/servables/task/task_job.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/servables/generation_parameters.h"
#include "server/servables/graph/classification.h"
#include "server/servables/task/safetensors.h"

namespace onnxd {
namespace {

// An item, and the tensors of its results apart from their elements.
constexpr int64_t kBytesPerItem = 1024;
constexpr int64_t kMaxQueryRepeats = 32;

std::string NamesOf(const std::vector<TensorConfig>& tensors) {
  return absl::StrJoin(tensors, ", ", [](std::string* out, const TensorConfig& tensor) {
    *out += Quoted(tensor.name);
  });
}

// Null if the request has no such input.
const Tensor* FindInput(const InferRequest& request, std::string_view name) {
  const auto found = std::ranges::find(request.inputs, name, &NamedValue::name);
  return found == request.inputs.end() ? nullptr : &found->value.tensor();
}

absl::Status CheckInputs(const TaskInfo& info, const InferRequest& request) {
  for (const auto& [name, value] : request.inputs) {
    const Tensor& tensor = value.tensor();
    if (std::ranges::count(info.inputs, name, &TensorConfig::name) == 0) {
      return Invalid("the task %s has no input %s; it has %s", TaskName(info.kind), Quoted(name),
                     NamesOf(info.inputs));
    }
    if (FindInput(request, name) != &tensor)
      return Invalid("input %s is there twice", Quoted(name));
    if (tensor.dtype() != DType::kString || tensor.rank() > 2 ||
        (tensor.rank() == 2 && tensor.dim(1) != 1)) {
      return Invalid("input %s: expected BYTES of the shape [N] or [N,1], but got %s", Quoted(name),
                     tensor.TypeString());
    }
  }
  return absl::OkStatus();
}

}  // namespace

TaskJob::TaskJob(const Task& task, InferRequest request)
    : task_(task), request_(std::move(request)) {}

absl::Status TaskJob::Start() {
  if (!IsGenerationError(request_.task.malformed)) RETURN_IF_ERROR(request_.task.malformed);
  RETURN_IF_ERROR(CheckInputs(task_.info, request_));
  RETURN_IF_ERROR(task_.head->CheckOptions(request_.task));
  RETURN_IF_ERROR(ChooseOutputs());
  return MakeItems();
}

absl::Status TaskJob::ChooseOutputs() {
  const std::vector<TensorConfig>& known = task_.info.outputs;
  std::vector<RequestedOutput>& outputs = request_.outputs;
  if (outputs.empty()) {
    for (const TensorConfig& output : known) outputs.push_back({output.name});
  }
  lists_tokens_ = outputs.size() == 1 && outputs[0].name == kTokensOutput;
  for (const RequestedOutput& output : outputs) {
    if (!lists_tokens_ && std::ranges::count(known, output.name, &TensorConfig::name) == 0) {
      return Invalid("the task %s has no output %s; it has %s", TaskName(task_.info.kind),
                     Quoted(output.name), NamesOf(known));
    }
    if (std::ranges::count(outputs, output.name, &RequestedOutput::name) > 1) {
      return Invalid("output %s is asked for twice", Quoted(output.name));
    }
    if (output.classification > 0 && output.name != kScoresOutput) {
      return Invalid("output %s: only \"scores\" has classes", Quoted(output.name));
    }
  }
  return absl::OkStatus();
}

absl::Status TaskJob::MakeItems() {
  const TaskInfo& info = task_.info;
  const std::string_view name = TakesImages(info.kind) ? kImageInput : kTextInput;
  const Tensor* contents = FindInput(request_, name);
  const Tensor* queries = FindInput(request_, kQueryInput);
  const Tensor* pairs = FindInput(request_, kTextPairInput);
  if (contents == nullptr || (info.kind == TaskKind::kRerank && !queries && !lists_tokens_)) {
    return Invalid("input %s is missing", Quoted(contents == nullptr ? name : kQueryInput));
  }
  const int64_t count = contents->size();
  if (count == 0) return Invalid("the request has no %s", name);
  if (count > info.limits.max_inputs) {
    return Invalid("the request has %s, but --max-inputs allows %d", Counted(count, name),
                   info.limits.max_inputs);
  }
  if (queries != nullptr && queries->size() != 1 && queries->size() != count) {
    return Invalid("input \"query\": expected 1 or %d strings, but got %d", count, queries->size());
  }
  if (queries != nullptr && queries->size() == 1) {
    // A shared query is tokenized again with each text.
    const int64_t bytes = std::ssize(*queries->data<std::string>());
    if (bytes * count / kMaxQueryRepeats > info.limits.max_text_bytes) {
      return Invalid("a query of %d bytes for each of %d texts is over %d times --max-text-bytes",
                     bytes, count, kMaxQueryRepeats);
    }
  }
  if (pairs != nullptr && pairs->size() != count) {
    return Invalid("input \"text_pair\": expected %d strings, but got %d", count, pairs->size());
  }
  ASSIGN_OR_RETURN(memory_, Reservation::Make(count * kBytesPerItem));
  items_.resize(count);
  order_.resize(count);
  std::iota(order_.begin(), order_.end(), 0);
  for (int64_t i = 0; i < count; ++i) {
    TaskItem& item = items_[i];
    item.content = contents->data<std::string>()[i];
    if (queries != nullptr) {
      item.pair = std::exchange(item.content, queries->data<std::string>()[i % queries->size()]);
    } else if (pairs != nullptr && !pairs->data<std::string>()[i].empty()) {
      item.pair = pairs->data<std::string>()[i];
    }
  }
  return absl::OkStatus();
}

absl::Status TaskJob::AtItem(size_t item, const absl::Status& status) const {
  // A format that onnxd lacks is the request's fault too, and clients would retry a 501.
  if (!absl::IsInvalidArgument(status) && !absl::IsUnimplemented(status)) return status;
  return Invalid("%s %d: %s", TakesImages(task_.info.kind) ? kImageInput : kTextInput, order_[item],
                 status.message());
}

absl::Status TaskJob::Examine(size_t item) {
  const auto step = lists_tokens_ ? &Preprocessor::ListTokens : &Preprocessor::Examine;
  return AtItem(item, (*task_.preprocessor.*step)(items_[order_[item]], request_.task, control()));
}

void TaskJob::SortByLength() {
  // Longest first, so that the threads finish at nearly the same time.
  std::ranges::stable_sort(order_, std::greater(), [&](size_t position) {
    return items_[position].encoding.tokens.size();
  });
}

int64_t TaskJob::TokensOf(size_t item) const {
  return std::ssize(items_[order_[item]].encoding.tokens);
}

absl::StatusOr<InferRequest> TaskJob::GraphRequest(size_t item) {
  auto inputs = task_.preprocessor->GraphInputs(items_[order_[item]], control());
  RETURN_IF_ERROR(AtItem(item, inputs.status()));
  InferRequest request{.inputs = *std::move(inputs),
                       .priority = request_.priority,
                       .timeout = request_.timeout,
                       .control = control(),
                       .in_graph_shapes = true,
                       .uncounted = request_.uncounted};
  for (const std::string& name : task_.graph_outputs) {
    request.outputs.push_back({.name = name, .in_graph_shape = true});
  }
  return request;
}

absl::Status TaskJob::Accept(size_t item, const std::vector<InferOutput>& graph_outputs) {
  if (graph_outputs.size() != task_.graph_outputs.size()) {
    return Invalid("the graph left an optional output empty that the task needs");
  }
  std::vector<Tensor> floats;
  for (const InferOutput& output : graph_outputs) {
    ASSIGN_OR_RETURN(floats.emplace_back(), AsFloat32(output.tensor));
  }
  TaskItem& finished = items_[order_[item]];
  ASSIGN_OR_RETURN(finished.results, task_.head->Apply(finished, floats, request_.task));
  return absl::OkStatus();
}

absl::StatusOr<Tensor> TaskJob::Stack(size_t output) const {
  const Tensor& first = items_[0].results[output];
  Shape shape = first.shape();
  shape.insert(shape.begin(), std::ssize(items_));
  if (items_.size() == 1) return first.View(shape);
  ASSIGN_OR_RETURN(Tensor stacked, Tensor::Allocate(first.dtype(), shape));
  std::byte* next = stacked.mutable_data();
  for (const TaskItem& item : items_) {
    Tensor part = item.results[output];
    if (part.shape() != first.shape()) {
      return Invalid("the graph gave results of different shapes: %s and %s", first.TypeString(),
                     part.TypeString());
    }
    if (part.dtype() == DType::kString) {
      // A result is a single string, which is moved, since it may be large.
      *reinterpret_cast<std::string*>(next) = std::move(*part.mutable_data<std::string>());
    } else {
      std::copy_n(part.data(), part.byte_size(), next);
    }
    next += part.byte_size();
  }
  RETURN_IF_ERROR(stacked.ReserveCharacters());
  return stacked;
}

absl::StatusOr<InferResult> TaskJob::Result(std::string_view class_labels) {
  const std::vector<TensorConfig>& known = task_.info.outputs;
  InferResult result{.batch_size = std::ssize(items_)};
  for (const auto& [name, classes, in_graph_shape] : request_.outputs) {
    const size_t index =
        lists_tokens_ ? 0 : std::ranges::find(known, name, &TensorConfig::name) - known.begin();
    InferOutput& output = result.outputs.emplace_back(name);
    ASSIGN_OR_RETURN(output.tensor, Stack(index));
    if (classes > 0) {
      ASSIGN_OR_RETURN(output.tensor, Classify(output.tensor, classes, /*batched=*/true,
                                               task_.info.labels, request_.control));
    } else if (name == kScoresOutput) {
      output.class_labels = class_labels;
    }
  }
  for (const TaskItem& item : items_) {
    result.usage.tokens += std::ssize(item.encoding.tokens);
    result.usage.truncated_inputs += item.truncated ? 1 : 0;
  }
  items_.clear();
  return result;
}

}  // namespace onnxd
