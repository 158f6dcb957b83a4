#include "engine/runtime/batch_chunks.h"

#include <algorithm>

namespace onnxd {
namespace {

// At 32 MiB of activations a chunk, rereading the weights costs little.
constexpr int64_t kLeastChunkBytes = 32 << 20;
// More threads need larger chunks, or each node would have too little work to divide among them.
constexpr int64_t kChunkBytesPerWorker = 16 << 20;

// 0 unless the inputs are tensors that agree on their first axis.
int64_t BatchSize(std::span<const Value> inputs) {
  const auto samples = [](const Value& input) {
    return input.is_tensor() && input.tensor().rank() > 0 ? input.tensor().dim(0) : 0;
  };
  if (inputs.empty()) return 0;
  const auto [least, most] = std::ranges::minmax_element(inputs, {}, samples);
  return samples(*least) == samples(*most) ? samples(*least) : 0;
}

std::vector<Value> ChunkOf(std::span<const Value> inputs, int64_t first, int64_t count) {
  std::vector<Value> chunk;
  for (const Value& input : inputs) {
    Shape shape = input.tensor().shape();
    const int64_t sample_size = input.tensor().size() / std::exchange(shape[0], count);
    chunk.emplace_back(input.tensor().View(shape, first * sample_size));
  }
  return chunk;
}

// Copies the result for `count` samples from `first` on into `whole`, which the first call
// allocates.
absl::Status Place(const Tensor& part, int64_t first, int64_t count, int64_t batch_size,
                   Value& whole) {
  if (!part || part.rank() == 0) {
    return absl::InternalError("an output of a chunk has no batch axis");
  }
  Shape shape = part.shape();
  shape[0] = MultiplySizes(shape[0] / count, batch_size);
  if (first == 0) {
    ASSIGN_OR_RETURN(whole, Tensor::Allocate(part.dtype(), shape));
  }
  if (part.dim(0) % count != 0 || whole.tensor().shape() != shape) {
    return absl::InternalError("an output of a chunk does not fit those of the others");
  }
  CopyElements(part.dtype(), part.data(), part.size(),
               whole.tensor().mutable_data() + part.byte_size() / count * first);
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Value>> RunChunks(Program::Lease& lease, std::span<const Value> inputs,
                                             int64_t batch_size, int64_t step) {
  std::vector<Value> outputs;
  // Reserves memory for the copied strings, until the outputs are complete and hold their own
  // reservations.
  std::vector<Reservation> characters;
  for (int64_t first = 0; first < batch_size; first += step) {
    const int64_t count = std::min(step, batch_size - first);
    ASSIGN_OR_RETURN(const std::vector<Value> parts, lease.Run(ChunkOf(inputs, first, count)));
    outputs.resize(parts.size());
    for (size_t i = 0; i < parts.size(); ++i) {
      if (parts[i].is_none()) continue;  // Not wanted.
      const Tensor& part = parts[i].tensor();
      ASSIGN_OR_RETURN(characters.emplace_back(), Reservation::Make(part.CharacterBytes()));
      RETURN_IF_ERROR(Place(part, first, count, batch_size, outputs[i]));
    }
  }
  characters.clear();
  for (const Value& output : outputs) RETURN_IF_ERROR(output.tensor().ReserveCharacters());
  return outputs;
}

}  // namespace

int64_t SamplesPerChunk(int64_t batch_size, int64_t arena_bytes, int workers,
                        int64_t memory_budget) {
  const int64_t chunk_bytes =
      std::max(kLeastChunkBytes, std::min(workers * kChunkBytesPerWorker, memory_budget / 8));
  return CeilDiv(batch_size, std::max<int64_t>(CeilDiv(arena_bytes, chunk_bytes), 1));
}

absl::StatusOr<std::vector<Value>> RunInChunks(Program::Lease& lease,
                                               std::span<const Value> inputs) {
  const int64_t batch_size = BatchSize(inputs);
  if (batch_size <= 1) return lease.Run(inputs);
  ASSIGN_OR_RETURN(const int64_t arena_bytes, lease.ArenaBytes(inputs));
  const int64_t step = SamplesPerChunk(batch_size, arena_bytes, lease.workers(), MemoryBudget());
  if (step == batch_size) return lease.Run(inputs);

  absl::StatusOr<std::vector<Value>> outputs = RunChunks(lease, inputs, batch_size, step);
  // Rerun the whole batch: an error message should show the request's own shapes, and some graphs
  // refuse a smaller batch.
  return absl::IsInvalidArgument(outputs.status()) ? lease.Run(inputs) : outputs;
}

}  // namespace onnxd
