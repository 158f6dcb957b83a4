#include "engine/graph/string_reservation.h"

#include "engine/base/memory.h"

namespace onnxd {
namespace {

// The most characters that a kernel may copy from its inputs to its allocated outputs.
int64_t MostCharactersCopied(std::span<const Value* const> inputs,
                             std::span<Value* const> outputs) {
  int64_t written = 0;
  for (const Value* output : outputs) {
    if (output != nullptr && output->dtype() == DType::kString) written += output->tensor().size();
  }
  if (written == 0) return 0;

  // A loop that takes one string of a list in each iteration must not measure the list each time.
  constexpr int64_t kNotWorthMeasuring = 1 << 20;
  int64_t loose_bound = 0;
  for (const Value* input : inputs) {
    if (input == nullptr || !input->is_tensor() || input->dtype() != DType::kString) continue;
    loose_bound = std::max(loose_bound, MultiplySizes(written, input->tensor().MaxStringLength()));
  }
  if (loose_bound <= kNotWorthMeasuring) return loose_bound;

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
  return written > read || picks ? MultiplySizes(written, longest) : total;
}

}  // namespace

absl::Status RunCountingStrings(const Kernel& kernel, std::span<const Value* const> inputs,
                                std::span<Value* const> outputs, std::byte* scratch,
                                const RunEnvironment& environment) {
  {
    Reservation while_running;
    if (const int64_t characters = MostCharactersCopied(inputs, outputs); characters > 0) {
      ASSIGN_OR_RETURN(while_running, Reservation::Make(characters));
    }
    RunContext run(inputs, outputs, scratch, environment);
    RETURN_IF_ERROR(kernel.run(run));
  }
  for (const Value* output : outputs) {
    if (output == nullptr || output->tensor().dtype() != DType::kString) continue;
    RETURN_IF_ERROR(output->tensor().ReserveCharacters());
  }
  return absl::OkStatus();
}

}  // namespace onnxd
