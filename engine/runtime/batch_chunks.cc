#include "engine/runtime/batch_chunks.h"

#include <algorithm>

namespace onnxd {
namespace {

// Each slice reads all the weights again. With this much between its nodes, that is lost in the
// arithmetic.
constexpr int64_t kSliceArenaBytes = 32 << 20;

// 0 unless the inputs are tensors that agree on their first axis.
int64_t RowCount(std::span<const Value> inputs) {
  const auto rows = [](const Value& input) {
    return input.is_tensor() && input.tensor().rank() > 0 ? input.tensor().dim(0) : 0;
  };
  if (inputs.empty()) return 0;
  const auto [least, most] = std::ranges::minmax_element(inputs, {}, rows);
  return rows(*least) == rows(*most) ? rows(*least) : 0;
}

std::vector<Value> RowsOf(std::span<const Value> inputs, int64_t first, int64_t count) {
  std::vector<Value> slice;
  for (const Value& input : inputs) {
    Shape shape = input.tensor().shape();
    const int64_t row_size = input.tensor().size() / std::exchange(shape[0], count);
    slice.emplace_back(input.tensor().View(shape, first * row_size));
  }
  return slice;
}

// Copies the result for `count` rows from `first` on into `whole`, which the first call allocates.
absl::Status Place(const Tensor& part, int64_t first, int64_t count, int64_t rows, Value& whole) {
  if (!part || part.rank() == 0) return absl::InternalError("an output of a slice has no rows");
  Shape shape = part.shape();
  shape[0] = MultiplySizes(shape[0] / count, rows);
  if (first == 0) {
    ASSIGN_OR_RETURN(whole, Tensor::Allocate(part.dtype(), shape));
  }
  if (part.dim(0) % count != 0 || whole.tensor().shape() != shape) {
    return absl::InternalError("an output of a slice does not fit those of the others");
  }
  CopyElements(part.dtype(), part.data(), part.size(),
               whole.tensor().mutable_data() + part.byte_size() / count * first);
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Value>> RunSlices(const Program& program, std::span<const Value> inputs,
                                             int64_t rows, int64_t step,
                                             const RunEnvironment& environment) {
  std::vector<Value> outputs;
  for (int64_t first = 0; first < rows; first += step) {
    const int64_t count = std::min(step, rows - first);
    ASSIGN_OR_RETURN(const std::vector<Value> parts,
                     program.Run(RowsOf(inputs, first, count), environment));
    outputs.resize(parts.size());
    for (size_t i = 0; i < parts.size(); ++i) {
      RETURN_IF_ERROR(Place(parts[i].tensor(), first, count, rows, outputs[i]));
    }
  }
  return outputs;
}

}  // namespace

absl::StatusOr<std::vector<Value>> RunInSlices(const Program& program,
                                               std::span<const Value> inputs,
                                               const RunEnvironment& environment) {
  const int64_t rows = RowCount(inputs);
  if (rows <= 1) return program.Run(inputs, environment);
  ASSIGN_OR_RETURN(const int64_t arena_bytes, program.ArenaBytes(inputs, environment));
  if (arena_bytes <= kSliceArenaBytes) return program.Run(inputs, environment);

  const int64_t step = CeilDiv(rows, CeilDiv(arena_bytes, kSliceArenaBytes));
  absl::StatusOr<std::vector<Value>> outputs = RunSlices(program, inputs, rows, step, environment);
  // A message should give the request's own shapes, and some graphs refuse a batch that is short.
  return absl::IsInvalidArgument(outputs.status()) ? program.Run(inputs, environment) : outputs;
}

}  // namespace onnxd
