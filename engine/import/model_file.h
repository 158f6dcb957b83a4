// From bytes to a ModelProto, or to a finding that says what the bytes are instead.
#pragma once

#include <string>
#include <string_view>

#include "engine/base/memory.h"
#include "engine/import/finding_log.h"

namespace onnx {
class ModelProto;
}

namespace onnxd {

// False, with an error in the log, unless `model` now holds a graph.
bool ParseModel(std::string_view bytes, onnx::ModelProto& model, FindingLog& log);
bool ReadModel(const std::string& path, onnx::ModelProto& model, FindingLog& log);

}  // namespace onnxd
