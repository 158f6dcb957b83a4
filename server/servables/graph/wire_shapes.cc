#include "server/servables/graph/wire_shapes.h"

#include <algorithm>
#include <optional>

#include "absl/strings/str_join.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/common/json_writer.h"
#include "server/config/config_file.h"
#include "server/servables/graph/classification.h"

namespace onnxd {
namespace {

const TensorConfig* Named(std::span<const TensorConfig> tensors, std::string_view name) {
  const auto found = std::ranges::find(tensors, name, &TensorConfig::name);
  return found == tensors.end() ? nullptr : &*found;
}

Shape WithBatchAxis(const ServingConfig& config, Shape dims) {
  if (config.max_batch_size > 0) dims.insert(dims.begin(), kUnknown);
  return dims;
}

// If `shape` matches the pattern `from`, returns the pattern `to` with its dynamic dimensions
// filled in from `shape`, in order.
std::optional<Shape> Refit(Dims shape, Dims from, Shape to) {
  if (shape.size() != from.size()) return std::nullopt;
  auto dynamic = to.begin();
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (SurelyDiffer(shape[axis], from[axis])) return std::nullopt;
    if (IsKnown(from[axis])) continue;
    dynamic = std::find(dynamic, to.end(), kUnknown);
    if (dynamic != to.end()) *dynamic++ = shape[axis];
  }
  if (!IsKnown(to) || ElementCount(to) != ElementCount(shape)) return std::nullopt;
  return to;
}

// Triton shows a scalar as [1] and a batch of scalars as [N,1], and its clients send them so.
void DropTritonAxis(const TensorConfig& input, Tensor& tensor) {
  if (input.any_rank || input.dims.size() > 1) return;
  if (tensor.rank() != std::ssize(input.dims) + 1 || tensor.dim(-1) != 1) return;
  if (input.dims.empty() || !IsKnown(input.dims[0])) {
    tensor = tensor.View(Dims(tensor.shape()).first(input.dims.size()));
  }
}

absl::Status ApplyConfig(const ServingConfig& config, const TensorConfig& input, Tensor& tensor) {
  if (input.any_rank) return absl::OkStatus();
  const Shape on_wire = WithBatchAxis(config, input.dims);
  const Shape in_graph = WithBatchAxis(config, input.reshape.value_or(input.dims));
  std::optional<Shape> shape = Refit(tensor.shape(), on_wire, in_graph);
  if (!shape) shape = Refit(tensor.shape(), in_graph, in_graph);
  if (!shape) {
    return Invalid("expected the shape [%s], but got %s", absl::StrJoin(on_wire, ","),
                   ShapeString(tensor.shape()));
  }
  if (config.max_batch_size > 0 && (tensor.dim(0) < 1 || tensor.dim(0) > config.max_batch_size)) {
    return Invalid("expected a batch of 1 to %d (max_batch_size), but got %d",
                   config.max_batch_size, tensor.dim(0));
  }
  tensor = tensor.View(*shape);
  return absl::OkStatus();
}

}  // namespace

WireShapes::WireShapes(const Model& model, ServingConfig config) : config_(std::move(config)) {
  for (const ValueSpec& output : model.outputs()) {
    if (!output.class_labels) continue;
    ClassLabels& labels = class_labels_[output.name];
    labels.texts = LabelTexts(output.class_labels);
    const bool quoted = output.class_labels.dtype() == DType::kString;
    JsonWriter json;
    json.BeginArray();
    for (const std::string& text : labels.texts) quoted ? json.String(text) : json.Raw(text);
    labels.json = json.EndArray().Take();
    config_.parameters[absl::StrCat(kClassLabelsParameter, ".", output.name)] = labels.json;
  }
  if (config_.settings.columns.empty()) return;
  JsonWriter columns;
  columns.BeginArray();
  for (const std::string& column : config_.settings.columns) columns.String(column);
  config_.parameters["columns"] = columns.EndArray().Take();
}

absl::Status WireShapes::ShapeInputs(std::span<NamedValue> inputs) const {
  const NamedValue* first = nullptr;
  for (NamedValue& input : inputs) {
    const TensorConfig* listed = Named(config_.inputs, input.name);
    Tensor& tensor = input.value.tensor();
    if (listed == nullptr) continue;
    if (!config_.from_file) {
      DropTritonAxis(*listed, tensor);
      continue;
    }
    if (const absl::Status status = ApplyConfig(config_, *listed, tensor); !status.ok()) {
      return At("input " + Quoted(input.name), status);
    }
    if (config_.max_batch_size == 0 || tensor.rank() == 0) continue;
    if (first == nullptr) first = &input;
    if (const int64_t batch = first->value.tensor().dim(0); tensor.dim(0) != batch) {
      return Invalid("input %s: expected a batch of %d, as input %s has, but got %d",
                     Quoted(input.name), batch, Quoted(first->name), tensor.dim(0));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> WireShapes::ShapeRequest(InferRequest& request) const {
  const std::vector<RequestedOutput>& requested = request.outputs;
  if (!request.in_graph_shapes) RETURN_IF_ERROR(ShapeInputs(request.inputs));
  std::vector<std::string> names;
  if (requested.empty() && config_.from_file) {
    for (const TensorConfig& output : config_.outputs) names.push_back(output.name);
  }
  for (const RequestedOutput& output : requested) {
    if (config_.from_file && !output.in_graph_shape &&
        Named(config_.outputs, output.name) == nullptr) {
      const auto quote = [](std::string* out, const TensorConfig& listed) {
        out->append(Quoted(listed.name));
      };
      return Invalid("expected an output that the config lists (%s), but got %s",
                     absl::StrJoin(config_.outputs, ", ", quote), Quoted(output.name));
    }
    names.push_back(output.name);
  }
  return names;
}

absl::Status WireShapes::ShapeOutput(int64_t classes, const RunControl& control,
                                     InferOutput& output) const {
  const TensorConfig* listed = Named(config_.outputs, output.name);
  if (listed != nullptr && listed->reshape) {
    const std::optional<Shape> shape =
        Refit(output.tensor.shape(), WithBatchAxis(config_, *listed->reshape),
              WithBatchAxis(config_, listed->dims));
    if (shape) output.tensor = output.tensor.View(*shape);
  }
  const auto own = class_labels_.find(output.name);
  if (classes == 0) {
    if (own != class_labels_.end()) output.class_labels = own->second.json;
    return absl::OkStatus();
  }
  std::span<const std::string> labels;
  if (own != class_labels_.end()) labels = own->second.texts;
  if (listed != nullptr && !listed->labels.empty()) labels = listed->labels;
  ASSIGN_OR_RETURN(output.tensor,
                   Classify(output.tensor, classes, config_.max_batch_size > 0, labels, control));
  return absl::OkStatus();
}

absl::StatusOr<std::vector<InferOutput>> WireShapes::ShapeOutputs(
    std::span<const RequestedOutput> requested, std::vector<NamedValue> outputs,
    const RunControl& control) const {
  std::vector<InferOutput> shaped;
  for (size_t i = 0; i < outputs.size(); ++i) {
    Value& value = outputs[i].value;
    if (value.is_none()) continue;
    // A config has the same element types as the protocol.
    if (value.is_sequence() || ConfigTypeNumber(value.dtype()) == 0) {
      return Unsupported(
          "output %s is %s%v, which the inference protocol cannot carry: ask for "
          "the other outputs by name",
          Quoted(outputs[i].name), value.is_sequence() ? "a sequence of " : "", value.dtype());
    }
    InferOutput& output =
        shaped.emplace_back(std::move(outputs[i].name), std::move(value.tensor()));
    if (!requested.empty() && requested[i].in_graph_shape) continue;
    const int64_t classes = requested.empty() ? 0 : requested[i].classification;
    if (const absl::Status status = ShapeOutput(classes, control, output); !status.ok()) {
      return At("output " + Quoted(output.name), status);
    }
  }
  return shaped;
}

}  // namespace onnxd
