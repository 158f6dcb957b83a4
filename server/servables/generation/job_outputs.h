// The outputs of generation and transcription, each of which is one string.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/servables/infer_request.h"
#include "server/servables/task_info.h"

namespace onnxd {

TensorConfig OneElement(std::string_view name, bool optional = false, DType dtype = DType::kString);

// Refuses outputs that the task lacks, or that are asked for twice.
absl::Status CheckOutputs(const TaskInfo& task, std::span<const RequestedOutput> outputs);

absl::StatusOr<InferOutput> StringOutput(std::string_view name, std::string text);

}  // namespace onnxd
