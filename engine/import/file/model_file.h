// Parses bytes into a ModelProto, or reports a finding that says what kind of file they are
// instead.
#pragma once

#include <string>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "engine/import/file/file_snapshot.h"
#include "engine/import/file/skimmed_weights.h"
#include "engine/import/finding_log.h"

namespace onnx {
class ModelProto;
class TensorProto;
}  // namespace onnx

namespace onnxd {

// The raw_data that was left in the model's file, for the decoder to read from there.
struct UnreadWeights {
  std::optional<InputFile> file;
  absl::flat_hash_map<const onnx::TensorProto*, FileRange> ranges;
};

// False, with an error in the log, unless `model` now holds a graph.
bool ParseModel(std::string_view bytes, onnx::ModelProto& model, FindingLog& log);
// If `unread` is null, all weights are read into the proto.
bool ReadModel(const std::string& path, FileSnapshot& files, onnx::ModelProto& model,
               FindingLog& log, UnreadWeights* unread = nullptr);

}  // namespace onnxd
