#include "server/servables/generation/job_outputs.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "engine/base/status.h"
#include "engine/base/text.h"

namespace onnxd {

TensorConfig OneElement(std::string_view name, bool optional, DType dtype) {
  return {.name = std::string(name), .dtype = dtype, .dims = {1}, .optional = optional};
}

absl::Status CheckOutputs(const TaskInfo& task, std::span<const RequestedOutput> outputs) {
  for (const RequestedOutput& output : outputs) {
    if (std::ranges::count(task.outputs, output.name, &TensorConfig::name) == 0) {
      const auto quote = [](std::string* to, const TensorConfig& own) { *to += Quoted(own.name); };
      return Invalid("the task %s has no output %s; it has %s", TaskName(task.kind),
                     Quoted(output.name), absl::StrJoin(task.outputs, ", ", quote));
    }
    if (std::ranges::count(outputs, output.name, &RequestedOutput::name) > 1) {
      return Invalid("output %s is asked for twice", Quoted(output.name));
    }
    if (output.classification > 0) return Invalid("output %s has no classes", Quoted(output.name));
  }
  return absl::OkStatus();
}

absl::StatusOr<InferOutput> StringOutput(std::string_view name, std::string text) {
  ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate(DType::kString, Shape{1}));
  *tensor.mutable_data<std::string>() = std::move(text);
  RETURN_IF_ERROR(tensor.ReserveCharacters());
  return InferOutput{std::string(name), std::move(tensor)};
}

}  // namespace onnxd
