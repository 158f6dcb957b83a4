#include "engine/graph/string_reservation.h"

namespace onnxd {

absl::StatusOr<Reservation> ReserveStringOutputs(std::span<const Value* const> inputs,
                                                 std::span<Value* const> outputs) {
  int64_t written = 0;
  for (const Value* output : outputs) {
    if (output != nullptr && output->dtype() == DType::kString) written += output->tensor().size();
  }
  if (written == 0) return Reservation();
  int64_t longest = 0;
  int64_t total = 0;
  int64_t read = 0;
  bool picks = false;
  for (const Value* input : inputs) {
    if (input == nullptr || !input->is_tensor()) continue;
    if (input->dtype() != DType::kString) {
      picks |= input->tensor().size() >= written;
      continue;
    }
    read += input->tensor().size();
    for (const std::string& text : input->tensor().values<std::string>()) {
      longest = std::max(longest, std::ssize(text));
      total += std::ssize(text);
    }
  }
  // Only more outputs than inputs, or an index for each output, can repeat a string.
  return Reservation::Make(written > read || picks ? MultiplySizes(written, longest) : total);
}

}  // namespace onnxd
