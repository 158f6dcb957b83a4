// Tensors as the Open Inference Protocol names and lays them out, in gRPC and REST alike.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "engine/base/memory.h"
#include "engine/model.h"
#include "engine/tensor/tensor.h"

namespace onnxd {

// "FP32", "BYTES". Empty for a type that the protocol lacks.
std::string_view DatatypeName(DType dtype);
absl::StatusOr<DType> ParseDatatype(std::string_view name);

// Protobuf's strings must be UTF-8, which the names in a model need not be. A name that is valid
// UTF-8 is returned unchanged, since clients send it back.
std::string WireName(std::string_view name);

// Returns `pattern` with its dynamic dimension set to the largest size that `count` elements fill.
// If several dimensions are dynamic, a leading one is taken as the batch and set to 1. Returns
// nullopt if more than one is still dynamic.
std::optional<Shape> ShapeForCount(Shape pattern, int64_t count);

// The element count of a shape that a client sent. Refuses negative dimensions, and an excessive
// rank or count.
absl::StatusOr<int64_t> CountWireElements(Dims shape);

// Checks that `shape` has `count` elements, the number received, and then allocates the tensor.
absl::StatusOr<Tensor> AllocateWireTensor(DType dtype, Dims shape, int64_t count);

// Checks the shape and the byte count. The tensor borrows `bytes` if they are aligned for its type.
absl::StatusOr<Tensor> TensorFromRaw(DType dtype, Dims shape, std::string_view bytes);

// Reserves memory for the characters of the string tensors among `inputs`, which the tensors do not
// count against the budget themselves.
absl::StatusOr<Reservation> ReserveCharacters(std::span<const NamedValue> inputs);

// WriteRaw and AppendRaw write RawSize bytes.
int64_t RawSize(const Tensor& tensor);
void WriteRaw(const Tensor& tensor, char* out);
void AppendRaw(const Tensor& tensor, std::string& out);

}  // namespace onnxd
