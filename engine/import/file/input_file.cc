#include "engine/import/file/input_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <utility>

#include "engine/base/status.h"

namespace onnxd {

absl::StatusOr<InputFile> InputFile::Open(const std::filesystem::path& path) {
  InputFile file;
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  file.descriptor_ = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  struct stat facts = {};
  if (file.descriptor_ < 0 || fstat(file.descriptor_, &facts) != 0) {
    return absl::ErrnoToStatus(errno, "it cannot be opened");
  }
  if (S_ISDIR(facts.st_mode)) return Invalid("it is a folder, not a file");
  if (!S_ISREG(facts.st_mode)) return Invalid("it is not a regular file");
  file.size_ = facts.st_size;
  return file;
}

InputFile::InputFile(InputFile&& other) noexcept { *this = std::move(other); }

InputFile& InputFile::operator=(InputFile&& other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  std::swap(size_, other.size_);
  return *this;
}

InputFile::~InputFile() {
  if (descriptor_ >= 0) close(descriptor_);
}

absl::Status InputFile::Read(int64_t offset, int64_t bytes, void* to) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t got =
        pread(descriptor_, static_cast<char*>(to) + done, bytes - done, offset + done);
    if (got == 0) return Invalid("it became shorter while it was being read");
    if (got < 0 && errno != EINTR) return absl::ErrnoToStatus(errno, "it cannot be read");
    done += std::max<ssize_t>(got, 0);
  }
  return absl::OkStatus();
}

std::string InputFile::Head(int64_t bytes) const {
  std::string head(std::min(bytes, size_), '\0');
  return Read(0, std::ssize(head), head.data()).ok() ? head : "";
}

}  // namespace onnxd
