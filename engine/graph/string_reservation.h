#pragma once

#include <span>

#include "engine/base/memory.h"
#include "engine/tensor/value.h"

namespace onnxd {

// The characters of strings are stored outside their tensors, so the budget does not see them. This
// reserves what a kernel may write into its allocated string outputs, for as long as it runs. That
// refuses a node that would copy one long string a billion times.
absl::StatusOr<Reservation> ReserveStringOutputs(std::span<const Value* const> inputs,
                                                 std::span<Value* const> outputs);

}  // namespace onnxd
