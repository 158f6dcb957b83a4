#include "engine/import/file/input_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <memory>

#include "engine/base/status.h"

namespace onnxd {
namespace {

struct Descriptor {
  Descriptor() = default;
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (number >= 0) close(number);
  }

  absl::Status Read(int64_t offset, int64_t bytes, void* to) const {
    for (int64_t done = 0; done < bytes;) {
      const ssize_t got = pread(number, static_cast<char*>(to) + done, bytes - done, offset + done);
      if (got == 0) return absl::UnavailableError("it became shorter while it was being read");
      if (got < 0 && errno != EINTR) return FileError(errno, "it cannot be read");
      done += std::max<ssize_t>(got, 0);
    }
    return absl::OkStatus();
  }

  int number = -1;
};

}  // namespace

absl::Status FileError(int error_number, std::string_view what) {
  // Abseil's own codes would make EMFILE look like a lack of memory, and ETIMEDOUT like a deadline.
  const bool missing =
      error_number == ENOENT || error_number == ENOTDIR || error_number == ENAMETOOLONG;
  return {missing ? absl::StatusCode::kNotFound : absl::StatusCode::kUnavailable,
          absl::ErrnoToStatus(error_number, what).message()};
}

absl::StatusOr<InputFile> InputFile::Open(const std::filesystem::path& path) {
  auto file = std::make_shared<Descriptor>();
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  file->number = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  struct stat facts = {};
  if (file->number < 0 || fstat(file->number, &facts) != 0) {
    return FileError(errno, "it cannot be opened");
  }
  if (S_ISDIR(facts.st_mode)) return Invalid("it is a folder, not a file");
  if (!S_ISREG(facts.st_mode)) return Invalid("it is not a regular file");
  return InputFile(facts.st_size, std::bind_front(&Descriptor::Read, std::move(file)));
}

std::string InputFile::Head(int64_t bytes) const {
  std::string head(std::min(bytes, size_), '\0');
  return Read(0, std::ssize(head), head.data()).ok() ? head : "";
}

}  // namespace onnxd
