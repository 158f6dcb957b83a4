#include "server/http/routes/infer_json.h"

#include <utf8_validity.h>

#include <algorithm>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "engine/base/memory.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/api/wire_tensor.h"
#include "server/common/json_reader.h"
#include "server/http/routes/json_tensor.h"

namespace onnxd {
namespace {

using ParameterSink = absl::FunctionRef<absl::Status(std::string_view key, const Parameter&)>;

absl::Status ReadParameters(const JsonValue& owner, ParameterSink sink) {
  ASSIGN_OR_RETURN(const auto* members, owner.Optional<JsonValue::Object>("parameters"));
  if (members == nullptr) return absl::OkStatus();
  for (const JsonValue::Member& member : *members) {
    // The callers read the few parameters that are lists.
    RETURN_IF_ERROR(std::visit(
        [&]<typename T>(const T& value) {
          if constexpr (std::is_arithmetic_v<T> || std::is_same_v<T, std::string>) {
            return sink(member.key, Parameter(value));
          } else {
            return absl::OkStatus();
          }
        },
        member.value.content));
  }
  return absl::OkStatus();
}

template <typename T>
absl::StatusOr<const T*> OptionalParameter(const JsonValue& owner, std::string_view key) {
  const JsonValue* parameters = owner.Find("parameters");
  return parameters == nullptr ? nullptr : parameters->Optional<T>(key);
}

absl::StatusOr<Shape> ReadShape(const JsonValue& input) {
  ASSIGN_OR_RETURN(const auto* sizes, input.Required<JsonValue::Array>("shape"));
  Shape shape;
  for (const JsonValue& size : *sizes) {
    if (size.As<int64_t>() == nullptr) {
      return Invalid("\"shape\" holds %s; expected only integers", size.KindName());
    }
    shape.push_back(*size.As<int64_t>());
  }
  return shape;
}

// Takes a binary input's bytes off the front of `binary`. One in shared memory is added to
// `shared`, and its tensor is null.
absl::StatusOr<Tensor> ReadInput(const JsonValue& input, size_t index, std::string_view& binary,
                                 SharedTensors& shared) {
  SharedPlace place;
  RETURN_IF_ERROR(ReadParameters(input, [&](std::string_view key, const Parameter& value) {
    return place.SetParameter(key, value);
  }));
  ASSIGN_OR_RETURN(const auto* datatype, input.Required<std::string>("datatype"));
  ASSIGN_OR_RETURN(const DType dtype, ParseDatatype(*datatype));
  ASSIGN_OR_RETURN(const Shape shape, ReadShape(input));
  ASSIGN_OR_RETURN(const auto* size, OptionalParameter<int64_t>(input, "binary_data_size"));
  ASSIGN_OR_RETURN(const auto* data, input.Optional<JsonValue::Data>("data"));
  if (place.region) {
    if (size != nullptr || data != nullptr) return Invalid("it has both data and shared memory");
    shared.inputs.push_back({index, dtype, shape, std::move(place)});
    return Tensor();
  }
  if ((size == nullptr) == (data == nullptr)) {
    return Invalid("expected either \"data\" or the parameter binary_data_size, but it has %s",
                   data == nullptr ? "neither" : "both");
  }
  if (data != nullptr) return TensorFromJson(data->text, dtype, shape);
  if (*size < 0 || *size > std::ssize(binary)) {
    return Invalid(
        "binary_data_size is %d, but the body has %s left after the JSON and the "
        "inputs before this one",
        *size, Counted(std::ssize(binary), "byte"));
  }
  const std::string_view bytes = binary.substr(0, *size);
  binary.remove_prefix(*size);
  return TensorFromRaw(dtype, shape, bytes);
}

absl::StatusOr<std::string> NameOf(const JsonValue& item, std::string_view list, size_t index) {
  const absl::StatusOr<const std::string*> name = item.Required<std::string>("name");
  if (!name.ok()) return At(absl::StrCat(list, "[", index, "]"), name.status());
  return **name;
}

absl::Status ReadOutput(const JsonValue& item, RequestedOutput& output, ReplyForm& form) {
  SharedPlace place;
  RETURN_IF_ERROR(ReadParameters(item, [&](std::string_view key, const Parameter& value) {
    RETURN_IF_ERROR(place.SetParameter(key, value));
    return output.SetParameter(key, value);
  }));
  if (place.region) form.shared.outputs.push_back({output.name, std::move(place)});
  ASSIGN_OR_RETURN(const bool* binary, OptionalParameter<bool>(item, "binary_data"));
  if (binary != nullptr && *binary != form.binary_by_default)
    form.exceptions.push_back(output.name);
  return absl::OkStatus();
}

bool IsBinary(const InferOutput& output, const ReplyForm& form) {
  return form.binary_by_default != (std::ranges::count(form.exceptions, output.name) > 0) &&
         form.shared.PlaceOfOutput(output.name) == nullptr;
}

std::string SequenceJson(const SequencePlace& place) {
  JsonWriter json;
  json.BeginObject().Key("sequence_id");
  const auto* text = std::get_if<std::string>(&place.id);
  text != nullptr ? json.String(*text) : json.Uint(std::get<uint64_t>(place.id));
  json.Key("sequence_start").Bool(place.start).Key("sequence_end").Bool(place.end);
  return json.EndObject().Take();
}

int64_t MaxReplyBytes(std::string_view name, const std::vector<InferOutput>& outputs,
                      const ReplyForm& form) {
  // The keys and numbers of the reply, or of one output.
  constexpr int64_t kFixedBytes = 160;
  constexpr int64_t kDimensionBytes = 21;
  int64_t bytes = kFixedBytes + MaxJsonBytes(name) + (form.id ? MaxJsonBytes(*form.id) : 0);
  for (const InferOutput& output : outputs) {
    bytes += kFixedBytes + MaxJsonBytes(output.name) + MaxJsonBytes(output.class_labels) +
             kDimensionBytes * std::ssize(output.tensor.shape());
    if (form.shared.PlaceOfOutput(output.name) != nullptr) continue;
    bytes += IsBinary(output, form) ? RawSize(output.tensor) : MaxJsonBytes(output.tensor);
  }
  return bytes;
}

absl::Status WriteData(const InferOutput& output, JsonWriter& json) {
  const Tensor& tensor = output.tensor;
  json.Key("data").BeginArray();
  for (int64_t i = 0; i < tensor.size(); ++i) {
    if (tensor.dtype() == DType::kString &&
        !utf8_range::IsStructurallyValid(tensor.data<std::string>()[i])) {
      return Invalid(
          "element %d of output %s is not UTF-8, so JSON cannot hold it; ask for it "
          "with the parameter binary_data",
          i, Quoted(output.name));
    }
    WriteElement(tensor, i, json);
  }
  json.EndArray();
  return absl::OkStatus();
}

}  // namespace

absl::Status DecodeInferBody(std::string_view body, std::optional<int64_t> json_size,
                             InferRequest& request, ReplyForm& form) {
  if (json_size > std::ssize(body)) {
    return Invalid("Inference-Header-Content-Length is %d, but the body has only %s", *json_size,
                   Counted(std::ssize(body), "byte"));
  }
  const size_t split = json_size.value_or(body.size());
  std::string_view binary = body.substr(split);
  ASSIGN_OR_RETURN(const JsonValue root, ParseJsonObject(body.substr(0, split)));
  ASSIGN_OR_RETURN(const auto* id, root.Optional<std::string>("id"));
  if (id != nullptr) form.id = *id;
  RETURN_IF_ERROR(ReadParameters(root, [&](std::string_view key, const Parameter& value) {
    return request.SetParameter(key, value);
  }));
  form.sequence = request.sequence;
  // Only tasks have parameters that are lists or objects.
  if (const JsonValue* parameters = root.Find("parameters")) {
    for (const auto& [key, value] : *parameters->As<JsonValue::Object>()) {
      if (value.As<JsonValue::Array>() != nullptr || value.As<JsonValue::Object>() != nullptr) {
        request.task.Set(key, value);
      }
    }
  }
  ASSIGN_OR_RETURN(const bool* all_binary, OptionalParameter<bool>(root, "binary_data_output"));
  form.binary_by_default = all_binary != nullptr && *all_binary;

  ASSIGN_OR_RETURN(const auto* inputs, root.Required<JsonValue::Array>("inputs"));
  for (const JsonValue& input : *inputs) {
    ASSIGN_OR_RETURN(std::string name, NameOf(input, "inputs", request.inputs.size()));
    absl::StatusOr<Tensor> tensor = ReadInput(input, request.inputs.size(), binary, form.shared);
    if (!tensor.ok()) return At(absl::StrCat("input ", Quoted(name)), tensor.status());
    if (name == kImageInput || name == kAudioInput)
      request.task.base64_files = input.Find("data") != nullptr;
    request.inputs.push_back({std::move(name), *std::move(tensor)});
  }
  if (!binary.empty()) {
    return Invalid("the inputs' binary_data_size add up to %d, but the JSON is followed by %s",
                   body.size() - split - binary.size(), Counted(body.size() - split, "byte"));
  }
  ASSIGN_OR_RETURN(const auto* outputs, root.Optional<JsonValue::Array>("outputs"));
  for (size_t i = 0; outputs != nullptr && i < outputs->size(); ++i) {
    RequestedOutput& output = request.outputs.emplace_back();
    ASSIGN_OR_RETURN(output.name, NameOf((*outputs)[i], "outputs", i));
    const absl::Status status = ReadOutput((*outputs)[i], output, form);
    if (!status.ok()) return At(absl::StrCat("output ", Quoted(output.name)), status);
  }
  return absl::OkStatus();
}

absl::Status DecodeRawBody(std::string_view body, const ServingConfig& config,
                           InferRequest& request, ReplyForm& form) {
  constexpr std::string_view kRaw =
      "Inference-Header-Content-Length is 0, which needs a model with";
  if (config.inputs.size() != 1) {
    return Invalid("%s one input, but this one has %d", kRaw, config.inputs.size());
  }
  const TensorConfig& input = config.inputs[0];
  Shape pattern = input.dims;
  if (config.max_batch_size > 0) pattern.insert(pattern.begin(), 1);
  const bool is_string = input.dtype == DType::kString;
  const std::optional<Shape> shape =
      ShapeForCount(pattern, is_string ? 1 : std::ssize(body) / ElementSize(input.dtype));
  if (!shape) {
    return Invalid("%s at most one dynamic dimension, but its input is %s", kRaw,
                   ShapeString(pattern));
  }
  form.binary_by_default = true;
  absl::StatusOr<Tensor> tensor;
  if (is_string) {
    const std::string element(body);
    tensor = Tensor::Of<std::string>(*shape, {&element, 1});
  } else {
    tensor = TensorFromRaw(input.dtype, *shape, body);
  }
  if (!tensor.ok()) return At(absl::StrCat("input ", Quoted(input.name)), tensor.status());
  request.inputs.push_back({input.name, *std::move(tensor)});
  return absl::OkStatus();
}

int64_t MaxJsonBytes(std::string_view text) {
  constexpr int64_t kEscapeBytes = 6;
  const bool is_utf8 = utf8_range::IsStructurallyValid(text);
  const int64_t escapes = std::ranges::count_if(text, [is_utf8](char each) {
    const auto byte = static_cast<uint8_t>(each);
    return byte < 0x20 || byte == '"' || byte == '\\' || byte == 0x7f || byte == 0xc2 || !is_utf8;
  });
  return std::ssize(text) + (kEscapeBytes - 1) * escapes + 3;
}

int64_t MaxJsonBytes(const Tensor& tensor) {
  int64_t bytes = 0;
  switch (tensor.dtype()) {
    case DType::kString:
      for (const std::string& text : tensor.values<std::string>()) bytes += MaxJsonBytes(text);
      return bytes;
    case DType::kFloat16:
    case DType::kBFloat16:
    case DType::kFloat32:
      return tensor.size() * sizeof("-12345678901234.0");
    case DType::kFloat64:
      return tensor.size() * sizeof("-12345678901234567890123.0");
    case DType::kBool:
      return tensor.size() * sizeof("false");
    default:
      // Each byte of an integer gives under 2.5 digits. Add 2 for a sign and a comma.
      return tensor.size() * (CeilDiv(5 * ElementSize(tensor.dtype()), 2) + 2);
  }
}

void WriteElement(const Tensor& tensor, int64_t index, JsonWriter& json) {
  switch (tensor.dtype()) {
    case DType::kFloat32:
      json.Float(tensor.data<float>()[index]);
      break;
    case DType::kFloat16:
    case DType::kBFloat16:
      json.Float(static_cast<float>(tensor.DoubleAt(index)));
      break;
    case DType::kFloat64:
      json.Double(tensor.data<double>()[index]);
      break;
    case DType::kString:
      json.String(tensor.data<std::string>()[index]);
      break;
    case DType::kBool:
      json.Bool(tensor.IntAt(index) != 0);
      break;
    case DType::kUint64:
      json.Uint(tensor.data<uint64_t>()[index]);
      break;
    default:
      json.Int(tensor.IntAt(index));
  }
}

bool IsSlowToEncode(const std::vector<InferOutput>& outputs, const ReplyForm& form,
                    bool compressed) {
  // The cost is measured as the bytes that could be copied in the same time.
  constexpr int64_t kSlowCost = 4 << 20;
  constexpr int64_t kTextCost = 64;
  int64_t cost = 0;
  for (const InferOutput& output : outputs) {
    if (form.shared.PlaceOfOutput(output.name) != nullptr) continue;
    if (output.tensor.dtype() == DType::kString && output.tensor.size() > kSlowCost / kTextCost)
      return true;
    cost += RawSize(output.tensor) * (IsBinary(output, form) && !compressed ? 1 : kTextCost);
  }
  return cost > kSlowCost;
}

absl::StatusOr<EncodedReply> EncodeInferReply(std::string_view name, std::string_view version,
                                              const std::vector<InferOutput>& outputs,
                                              const ReplyForm& form, bool is_ensemble) {
  const auto is_binary = [&](const InferOutput& output) { return IsBinary(output, form); };
  // The body is allocated once, at its largest possible size.
  const std::string parameters = is_ensemble ? SequenceJson(form.sequence) : "";
  const int64_t max_bytes = MaxReplyBytes(name, outputs, form) + std::ssize(parameters);
  ASSIGN_OR_RETURN(Reservation memory, Reservation::Make(max_bytes));
  JsonWriter json;
  json.Reserve(max_bytes);
  json.BeginObject().Key("model_name").String(name).Key("model_version").String(version);
  if (form.id) json.Key("id").String(*form.id);
  if (is_ensemble) json.Key("parameters").Raw(parameters);
  json.Key("outputs").BeginArray();
  for (const InferOutput& output : outputs) {
    json.BeginObject().Key("name").String(output.name);
    json.Key("datatype").String(DatatypeName(output.tensor.dtype()));
    json.Key("shape").Ints(output.tensor.shape());
    const bool binary = is_binary(output);
    // Triton's C++ client takes any parameters of an output to mean that it is binary.
    const bool is_shared = form.shared.PlaceOfOutput(output.name) != nullptr;
    if (!is_shared && (binary || !output.class_labels.empty())) {
      json.Key("parameters").BeginObject();
      if (binary) json.Key("binary_data_size").Int(RawSize(output.tensor));
      if (!output.class_labels.empty()) json.Key(kClassLabelsParameter).String(output.class_labels);
      json.EndObject();
    }
    if (!binary && !is_shared) RETURN_IF_ERROR(WriteData(output, json));
    json.EndObject();
  }
  EncodedReply reply{.body = json.EndArray().EndObject().Take(), .memory = std::move(memory)};
  if (std::ranges::none_of(outputs, is_binary)) return reply;
  reply.json_size = std::ssize(reply.body);
  for (const InferOutput& output : outputs) {
    if (is_binary(output)) AppendRaw(output.tensor, reply.body);
  }
  return reply;
}

}  // namespace onnxd
