// Weights that are stored in files beside the model.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "engine/import/file/file_snapshot.h"
#include "engine/import/finding_log.h"

namespace onnx {
class TensorProto;
}

namespace onnxd {

// The tensor's `location` as a plain relative path; nullopt if it would leave the model's folder.
std::optional<std::string> ExternalLocation(const onnx::TensorProto& tensor);

class ExternalData {
 public:
  struct Slice {
    const InputFile* file;
    int64_t offset;
  };

  // With an empty path, the model has no folder and every external tensor is refused.
  ExternalData(std::filesystem::path model_path, FileSnapshot& files)
      : model_path_(std::move(model_path)), files_(files) {}

  // Locates the tensor's `bytes` bytes of data. The result is valid until the next call. Returns
  // nullopt and logs an error if any are missing. A bad file is reported only for its first tensor.
  std::optional<Slice> Locate(const onnx::TensorProto& tensor, std::string_view type, int64_t bytes,
                              const Place& place, FindingLog& log);

 private:
  bool Open(const std::string& location, const Place& place, FindingLog& log);
  absl::StatusOr<InputFile> OpenInFolder(const std::string& location);

  std::filesystem::path model_path_;
  FileSnapshot& files_;
  // One file is open at a time, since a model may have one for each tensor.
  std::string open_location_;
  std::optional<InputFile> open_file_;
  absl::flat_hash_set<std::string> bad_locations_;
};

}  // namespace onnxd
