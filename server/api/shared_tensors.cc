#include "server/api/shared_tensors.h"

#include <algorithm>

#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/api/shared_memory.h"
#include "server/api/wire_tensor.h"
#include "server/api/worker_pool.h"

namespace onnxd {
namespace {

// Copying this much takes up to a millisecond.
constexpr int64_t kSlowBytes = 2 << 20;
// Cancellation is checked between pieces of this size.
constexpr int64_t kPieceBytes = 16 << 20;

// The request holds its region, so that unregistering does not fail it.
struct HeldOutput {
  SharedTensors::Output output;
  SharedRegionPtr region;
};

absl::StatusOr<SharedRegionPtr> FindRegion(Api& api, const SharedPlace& place) {
  ASSIGN_OR_RETURN(const SharedMemory* memory, IfAllowed(api.shared_memory()));
  if (!place.byte_size) return Invalid("expected the parameter %s", kSharedSizeParameter);
  ASSIGN_OR_RETURN(SharedRegionPtr region, memory->Find(place.region.value_or("")));
  RETURN_IF_ERROR(region->CheckRange(place.offset, *place.byte_size));
  return region;
}

// Only the copy is checked and used, since the client can still write to the region.
absl::StatusOr<Tensor> ReadInput(Api& api, const SharedTensors::Input& input,
                                 const RunControl& control) {
  ASSIGN_OR_RETURN(const SharedRegionPtr region, FindRegion(api, input.place));
  const int64_t size = input.place.byte_size.value_or(0);
  ASSIGN_OR_RETURN(const Buffer copy, Buffer::Allocate(size));
  for (int64_t at = 0; at < size; at += kPieceBytes) {
    RETURN_IF_ERROR(control.Check());
    const std::span<char> piece(copy.data<char>() + at, std::min(kPieceBytes, size - at));
    RETURN_IF_ERROR(region->Read(input.place.offset + at, piece));
  }
  const std::string_view bytes(copy.data<char>(), size);
  ASSIGN_OR_RETURN(Tensor tensor, TensorFromRaw(input.dtype, input.shape, bytes));
  RETURN_IF_ERROR(tensor.ReserveCharacters());
  if (tensor.data<char>() != bytes.data()) return tensor;
  return Tensor::Borrow(input.dtype, input.shape, bytes.data(), copy.owner());
}

absl::Status Prepare(Api& api, const SharedTensors& shared, InferRequest& request,
                     std::vector<HeldOutput>& held) {
  for (const SharedTensors::Output& output : shared.outputs) {
    absl::StatusOr<SharedRegionPtr> region = FindRegion(api, output.place);
    if (!region.ok()) return At("output " + Quoted(output.name), region.status());
    held.push_back({output, *std::move(region)});
  }
  for (const SharedTensors::Input& input : shared.inputs) {
    NamedValue& named = request.inputs[input.index];
    absl::StatusOr<Tensor> tensor = ReadInput(api, input, request.control);
    if (!tensor.ok()) return At("input " + Quoted(named.name), tensor.status());
    named.value = *std::move(tensor);
  }
  return absl::OkStatus();
}

absl::Status WriteOutput(const Tensor& tensor, const HeldOutput& held) {
  const SharedPlace& place = held.output.place;
  const int64_t size = RawSize(tensor);
  if (size > place.byte_size) {
    return Invalid("%s should be at least %d bytes to hold the results, but is %d",
                   kSharedSizeParameter, size, place.byte_size.value_or(0));
  }
  if (tensor.dtype() != DType::kString) {
    return held.region->Write(place.offset, std::string_view(tensor.data<char>(), size));
  }
  ASSIGN_OR_RETURN(const Buffer raw, Buffer::Allocate(size));
  WriteRaw(tensor, raw.data<char>());
  return held.region->Write(place.offset, std::string_view(raw.data<char>(), size));
}

absl::StatusOr<InferResponse> WriteOutputs(const std::vector<HeldOutput>& held,
                                           InferResponse response) {
  for (const HeldOutput& each : held) {
    const auto output = std::ranges::find(response.outputs, each.output.name, &InferOutput::name);
    if (output == response.outputs.end()) continue;
    RETURN_IF_ERROR(At("output " + Quoted(output->name), WriteOutput(output->tensor, each)));
  }
  return response;
}

bool IsSlowToWrite(const InferResponse& response) {
  int64_t bytes = 0;
  for (const InferOutput& output : response.outputs) bytes += RawSize(output.tensor);
  return bytes > kSlowBytes;
}

}  // namespace

absl::Status SharedPlace::SetParameter(std::string_view key, const Parameter& value) {
  if (key == kSharedRegionParameter) {
    const auto* name = std::get_if<std::string_view>(&value);
    if (name == nullptr) return WrongParameter(key, "a string", value);
    region = *name;
  } else if (key == kSharedSizeParameter) {
    ASSIGN_OR_RETURN(byte_size, AsCount(key, value));
  } else if (key == kSharedOffsetParameter) {
    ASSIGN_OR_RETURN(offset, AsCount(key, value));
  }
  return absl::OkStatus();
}

const SharedPlace* SharedTensors::PlaceOfOutput(std::string_view name) const {
  const auto found = std::ranges::find(outputs, name, &Output::name);
  return found == outputs.end() ? nullptr : &found->place;
}

bool SharedTensors::IsSlowToRead() const {
  // What the system call costs, as bytes that could be copied meanwhile.
  constexpr int64_t kCallBytes = 4 << 10;
  int64_t bytes = 0;
  for (const Input& input : inputs) {
    bytes += kCallBytes + std::min(input.place.byte_size.value_or(0), kSlowBytes);
  }
  return bytes > kSlowBytes;
}

void InferWithSharedTensors(Api& api, const SharedTensors& shared, InferRequest&& request,
                            InferCallback&& done, std::shared_ptr<PieceSink> pieces) {
  if (shared.empty()) return api.Infer(std::move(request), std::move(done), std::move(pieces));
  std::vector<HeldOutput> held;
  if (request.malformed.ok()) request.malformed = Prepare(api, shared, request, held);
  if (held.empty()) return api.Infer(std::move(request), std::move(done), std::move(pieces));
  api.Infer(std::move(request), [&api, held = std::move(held), done = std::move(done)](
                                    absl::StatusOr<InferResponse> response) mutable {
    if (!response.ok()) return done(std::move(response));
    if (!IsSlowToWrite(*response)) return done(WriteOutputs(held, *std::move(response)));
    api.codec_threads().Run([held = std::move(held), done = std::move(done),
                             response = *std::move(response)]() mutable {
      done(WriteOutputs(held, std::move(response)));
    });
  });
}

}  // namespace onnxd
