#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "absl/status/statusor.h"

namespace onnxd {

// A regular file, open for reading. It is read and never mapped: a mapped file that someone
// shortens meanwhile would kill the process.
class InputFile {
 public:
  static absl::StatusOr<InputFile> Open(const std::filesystem::path& path);

  InputFile(InputFile&& other) noexcept;
  InputFile& operator=(InputFile&& other) noexcept;
  ~InputFile();

  int64_t size() const { return size_; }
  // Read and Head leave its position alone.
  int descriptor() const { return descriptor_; }
  absl::Status Read(int64_t offset, int64_t bytes, void* to) const;
  // Up to `bytes` from the start; nothing if that fails.
  std::string Head(int64_t bytes) const;

 private:
  InputFile() = default;

  int descriptor_ = -1;
  int64_t size_ = 0;
};

}  // namespace onnxd
