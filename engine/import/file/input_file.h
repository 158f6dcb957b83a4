#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <utility>

#include "absl/status/statusor.h"

namespace onnxd {

// A regular file, open for reading. It is read and never mapped: a mapped file that someone
// shortens meanwhile would kill the process. Copies share the descriptor.
class InputFile {
 public:
  using Reader = std::function<absl::Status(int64_t offset, int64_t bytes, void* to)>;

  // NOT_FOUND if nothing is at the path, and INVALID_ARGUMENT if the path is not a regular file.
  // Every other failure, here and in Read, may be transient and is UNAVAILABLE.
  static absl::StatusOr<InputFile> Open(const std::filesystem::path& path);

  InputFile(int64_t size, Reader read) : size_(size), read_(std::move(read)) {}

  int64_t size() const { return size_; }
  // The range must lie within size().
  absl::Status Read(int64_t offset, int64_t bytes, void* to) const {
    return read_(offset, bytes, to);
  }
  // Returns up to `bytes` bytes from the start of the file, or an empty string if the read fails.
  std::string Head(int64_t bytes) const;

 private:
  int64_t size_;
  Reader read_;
};

// The status for a failed call of the file system, with the codes that InputFile uses.
absl::Status FileError(int error_number, std::string_view what);

}  // namespace onnxd
