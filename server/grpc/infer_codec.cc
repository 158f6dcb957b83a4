#include "server/grpc/infer_codec.h"

#include <google/protobuf/io/coded_stream.h>

#include <limits>
#include <utility>

#include "engine/base/status.h"
#include "engine/base/text.h"
#include "inference.pb.h"
#include "server/api/wire_tensor.h"
#include "server/grpc/messages.h"

namespace onnxd {
namespace {

using inference::InferParameter;
using inference::InferTensorContents;
using inference::ModelInferRequest;
using inference::ModelInferResponse;

Parameter ToParameter(const InferParameter& parameter) {
  if (parameter.has_int64_param()) return parameter.int64_param();
  if (parameter.has_uint64_param()) return parameter.uint64_param();
  if (parameter.has_double_param()) return parameter.double_param();
  if (parameter.has_string_param()) return std::string_view(parameter.string_param());
  return parameter.bool_param();
}

bool HasTypedField(DType dtype) { return dtype != DType::kFloat16 && dtype != DType::kBFloat16; }

// Calls `use.operator()<Element>(getter, mutable getter, name)` for the field that carries `dtype`.
template <typename Use>
auto VisitField(DType dtype, Use use) {
  using C = InferTensorContents;
#define ONNXD_FIELD(Element, field)                                               \
  use.template operator()<Element>([](const C& c) -> auto& { return c.field(); }, \
                                   [](C& c) { return c.mutable_##field(); }, #field)
  // clang-format off
  switch (dtype) {
    case DType::kBool: return ONNXD_FIELD(bool, bool_contents);
    case DType::kInt8: return ONNXD_FIELD(int8_t, int_contents);
    case DType::kInt16: return ONNXD_FIELD(int16_t, int_contents);
    case DType::kInt32: return ONNXD_FIELD(int32_t, int_contents);
    case DType::kInt64: return ONNXD_FIELD(int64_t, int64_contents);
    case DType::kUint8: return ONNXD_FIELD(uint8_t, uint_contents);
    case DType::kUint16: return ONNXD_FIELD(uint16_t, uint_contents);
    case DType::kUint32: return ONNXD_FIELD(uint32_t, uint_contents);
    case DType::kUint64: return ONNXD_FIELD(uint64_t, uint64_contents);
    case DType::kFloat32: return ONNXD_FIELD(float, fp32_contents);
    case DType::kFloat64: return ONNXD_FIELD(double, fp64_contents);
    default: return ONNXD_FIELD(std::string, bytes_contents);
  }
    // clang-format on
#undef ONNXD_FIELD
}

int64_t CountValues(const InferTensorContents& c) {
  return int64_t{c.bool_contents_size()} + c.int_contents_size() + c.int64_contents_size() +
         c.uint_contents_size() + c.uint64_contents_size() + c.fp32_contents_size() +
         c.fp64_contents_size() + c.bytes_contents_size();
}

absl::StatusOr<Tensor> TensorFromContents(DType dtype, Dims shape,
                                          const InferTensorContents& contents) {
  const std::string_view type = DatatypeName(dtype);
  if (!HasTypedField(dtype)) {
    return Invalid("expected %s in raw_input_contents, since it has no typed field", type);
  }
  return VisitField(
      dtype,
      [&]<typename T>(auto get, auto /*mutate*/, std::string_view field) -> absl::StatusOr<Tensor> {
        const auto& values = get(contents);
        if (const int64_t stray = CountValues(contents) - values.size(); stray > 0) {
          return Invalid("expected %s in %s, but got %s in another field", type, field,
                         Counted(stray, "value"));
        }
        ASSIGN_OR_RETURN(Tensor tensor, AllocateWireTensor(dtype, shape, values.size()));
        if constexpr (std::is_integral_v<T> && !std::is_same_v<T, bool>) {
          const auto fits = [](auto value) { return std::in_range<T>(value); };
          if (const auto bad = std::ranges::find_if_not(values, fits); bad != values.end()) {
            return Invalid("element %d: expected a value that %s can hold, but got %d",
                           bad - values.begin(), type, *bad);
          }
        }
        std::copy(values.begin(), values.end(), tensor.mutable_data<T>());
        return tensor;
      });
}

absl::StatusOr<SharedPlace> PlaceOf(const auto& tensor) {
  SharedPlace place;
  for (const auto& [key, value] : tensor.parameters()) {
    RETURN_IF_ERROR(place.SetParameter(key, ToParameter(value)));
  }
  return place;
}

// An input in shared memory is added to `shared`, and its tensor is null. It has no entry in
// raw_input_contents.
absl::StatusOr<Tensor> DecodeInput(const ModelInferRequest& message, int index, int raw_inputs,
                                   SharedTensors& shared) {
  const ModelInferRequest::InferInputTensor& input = message.inputs(index);
  ASSIGN_OR_RETURN(const DType dtype, ParseDatatype(input.datatype()));
  const Dims shape(input.shape().data(), input.shape().size());
  ASSIGN_OR_RETURN(SharedPlace place, PlaceOf(input));
  if (place.region) {
    if (CountValues(input.contents()) > 0) return Invalid("it has both contents and shared memory");
    shared.inputs.push_back(
        {static_cast<size_t>(index), dtype, Shape(shape.begin(), shape.end()), std::move(place)});
    return Tensor();
  }
  if (message.raw_input_contents().empty()) {
    return TensorFromContents(dtype, shape, input.contents());
  }
  if (CountValues(input.contents()) > 0) {
    return Invalid("expected either raw_input_contents or contents, but both came");
  }
  if (message.raw_input_contents_size() != raw_inputs) {
    return Invalid("expected %d raw_input_contents, one for each input, but got %d", raw_inputs,
                   message.raw_input_contents_size());
  }
  const int raw_index = index - static_cast<int>(shared.inputs.size());
  return TensorFromRaw(dtype, shape, message.raw_input_contents(raw_index));
}

absl::Status DecodeBody(const ModelInferRequest& message, InferRequest& request,
                        SharedTensors& shared) {
  for (const auto& [key, value] : message.parameters()) {
    RETURN_IF_ERROR(request.SetParameter(key, ToParameter(value)));
  }
  const auto raw_inputs = std::ranges::count_if(message.inputs(), [](const auto& input) {
    return input.parameters().empty() || !input.parameters().contains(kSharedRegionParameter);
  });
  for (int i = 0; i < message.inputs_size(); ++i) {
    const std::string& name = message.inputs(i).name();
    absl::StatusOr<Tensor> tensor = DecodeInput(message, i, static_cast<int>(raw_inputs), shared);
    if (!tensor.ok()) return At("input " + Quoted(name), tensor.status());
    request.inputs.push_back({name, *std::move(tensor)});
  }
  for (const auto& output : message.outputs()) {
    RequestedOutput& requested = request.outputs.emplace_back(output.name());
    for (const auto& [key, value] : output.parameters()) {
      RETURN_IF_ERROR(requested.SetParameter(key, ToParameter(value)));
    }
    ASSIGN_OR_RETURN(SharedPlace place, PlaceOf(output));
    if (place.region) shared.outputs.push_back({output.name(), std::move(place)});
  }
  return absl::OkStatus();
}

// Protobuf's wire format, as slices that need not be copied.
class SliceWriter {
 public:
  static std::string FieldHeader(int number, int64_t length) {
    using google::protobuf::io::CodedOutputStream;
    constexpr int kLengthDelimited = 2;
    std::array<uint8_t, 16> bytes{};
    uint8_t* end = CodedOutputStream::WriteTagToArray(number << 3 | kLengthDelimited, bytes.data());
    return {bytes.data(), CodedOutputStream::WriteVarint64ToArray(length, end)};
  }

  explicit SliceWriter(grpc::Slice start) { slices_.push_back(std::move(start)); }

  void AddEmptyField(int number) { slices_.emplace_back(FieldHeader(number, 0)); }

  absl::Status AddRawField(int number, const Tensor& tensor) {
    constexpr int64_t kShareFromBytes = 8192;
    const int64_t size = RawSize(tensor);
    const std::string header = FieldHeader(number, size);
    if (tensor.dtype() == DType::kString || size < kShareFromBytes) {
      ASSIGN_OR_RETURN(grpc::Slice slice, AllocateSlice(std::ssize(header) + size));
      auto* out = reinterpret_cast<char*>(const_cast<uint8_t*>(slice.begin()));
      WriteRaw(tensor, std::ranges::copy(header, out).out);
      slices_.push_back(std::move(slice));
      return absl::OkStatus();
    }
    slices_.emplace_back(header);
    auto* kept = new Tensor(tensor);
    slices_.emplace_back(
        kept->mutable_data(), kept->byte_size(),
        [](void* owner) { delete static_cast<Tensor*>(owner); }, kept);
    return absl::OkStatus();
  }

  // If `outer_field` is above 0, everything written is wrapped as that field of an outer message.
  absl::StatusOr<grpc::ByteBuffer> Finish(int outer_field) {
    int64_t size = 0;
    for (const grpc::Slice& slice : slices_) size += slice.size();
    if (size >= std::numeric_limits<int32_t>::max()) {
      return absl::ResourceExhaustedError(absl::StrCat("the response would take ", HumanBytes(size),
                                                       ", but a gRPC message holds under 2 GiB"));
    }
    if (outer_field > 0) slices_.emplace(slices_.begin(), FieldHeader(outer_field, size));
    return grpc::ByteBuffer(slices_.data(), slices_.size());
  }

 private:
  std::vector<grpc::Slice> slices_;
};

bool AnswersRaw(const ModelInferRequest& request, const InferResponse& response) {
  // As in Triton. No release has given these models typed replies.
  if (response.model->config().ensemble || response.model->config().sequence) return true;
  // A typed field can take ten bytes per element, so very large outputs are sent raw even if the
  // request used typed fields.
  constexpr int64_t kMaxTypedBytes = 64 << 20;
  int64_t bytes = 0;
  for (const InferOutput& output : response.outputs) {
    if (!HasTypedField(output.tensor.dtype())) return true;
    bytes += RawSize(output.tensor);
  }
  return request.inputs().empty() || !request.raw_input_contents().empty() ||
         bytes > kMaxTypedBytes;
}

// Triton's ensembles reply with the request's place in its sequence.
void EchoSequence(const ModelInferRequest& request, ModelInferResponse& reply) {
  auto& parameters = *reply.mutable_parameters();
  parameters["sequence_id"].set_int64_param(0);
  parameters["sequence_start"].set_bool_param(false);
  parameters["sequence_end"].set_bool_param(false);
  for (auto& [key, value] : parameters) {
    const auto given = request.parameters().find(key);
    if (given != request.parameters().end()) value = given->second;
  }
}

// The memory that the outputs take once copied into typed fields.
int64_t TypedFieldBytes(const InferResponse& response) {
  int64_t bytes = 0;
  for (const InferOutput& output : response.outputs) {
    const Tensor& tensor = output.tensor;
    // Narrow integers become 32-bit ones, and each string is an object of its own.
    constexpr int64_t kStringBytes = 64;
    bytes += tensor.dtype() == DType::kString ? RawSize(tensor) + kStringBytes * tensor.size()
                                              : std::max(tensor.byte_size(), 4 * tensor.size());
  }
  return bytes;
}

void MarkFinal(ModelInferResponse& message, bool is_final) {
  (*message.mutable_parameters())["triton_final_response"].set_bool_param(is_final);
}

}  // namespace

InferRequest DecodeRequest(const ModelInferRequest& message, SharedTensors& shared) {
  InferRequest request{.model_name = message.model_name(),
                       .model_version = message.model_version()};
  request.malformed = DecodeBody(message, request, shared);
  return request;
}

absl::StatusOr<grpc::ByteBuffer> EncodeResponse(const ModelInferRequest& request,
                                                const InferResponse& response, ReplyRole role,
                                                bool always_raw, const SharedTensors& shared) {
  const bool raw = always_raw || !shared.empty() || AnswersRaw(request, response);
  ASSIGN_OR_RETURN(const Reservation memory,
                   Reservation::Make(raw ? 0 : TypedFieldBytes(response)));
  ModelInferResponse message;
  message.set_model_name(response.model->name);
  message.set_model_version(absl::StrCat(response.model->version));
  message.set_id(request.id());
  if (response.model->config().ensemble) EchoSequence(request, message);
  const bool in_stream = role != ReplyRole::kUnary;
  if (in_stream) MarkFinal(message, role == ReplyRole::kFinal);
  for (const InferOutput& output : response.outputs) {
    const Tensor& tensor = output.tensor;
    ModelInferResponse::InferOutputTensor& described = *message.add_outputs();
    described.set_name(WireName(output.name));
    described.set_datatype(DatatypeName(tensor.dtype()));
    described.mutable_shape()->Add(tensor.shape().begin(), tensor.shape().end());
    if (!output.class_labels.empty()) {
      (*described.mutable_parameters())[kClassLabelsParameter].set_string_param(
          output.class_labels);
    }
    if (const SharedPlace* place = shared.PlaceOfOutput(output.name)) {
      auto& parameters = *described.mutable_parameters();
      parameters[kSharedRegionParameter].set_string_param(place->region.value_or(""));
      parameters[kSharedSizeParameter].set_int64_param(RawSize(tensor));
      parameters[kSharedOffsetParameter].set_int64_param(place->offset);
    }
    if (raw) continue;
    VisitField(tensor.dtype(), [&]<typename T>(auto /*get*/, auto mutate, std::string_view) {
      mutate(*described.mutable_contents())
          ->Add(tensor.data<T>(), tensor.data<T>() + tensor.size());
    });
  }
  ASSIGN_OR_RETURN(grpc::Slice head, SerializeToSlice(message));
  SliceWriter writer(std::move(head));
  if (raw) {
    for (const InferOutput& output : response.outputs) {
      constexpr int kField = ModelInferResponse::kRawOutputContentsFieldNumber;
      if (shared.PlaceOfOutput(output.name) != nullptr) {
        writer.AddEmptyField(kField);
      } else {
        RETURN_IF_ERROR(writer.AddRawField(kField, output.tensor));
      }
    }
  }
  return writer.Finish(in_stream ? inference::ModelStreamInferResponse::kInferResponseFieldNumber
                                 : 0);
}

bool WantsEmptyFinalResponse(const ModelInferRequest& request) {
  const auto found = request.parameters().find("triton_enable_empty_final_response");
  return found != request.parameters().end() && found->second.bool_param();
}

absl::StatusOr<grpc::ByteBuffer> EncodeStreamError(const ModelInferRequest& request,
                                                   const absl::Status& error) {
  inference::ModelStreamInferResponse message;
  message.set_error_message(Printable(error.message()));
  message.mutable_infer_response()->set_id(request.id());
  MarkFinal(*message.mutable_infer_response(), true);
  return Serialize(message);
}

}  // namespace onnxd
