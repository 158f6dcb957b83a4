#include "server/processors/audio/codec.h"

#include <algorithm>
#include <cstdio>

namespace onnxd::audio {

int64_t FileCursor::Read(void* destination, int64_t count) {
  int64_t done = 0;
  int64_t start = 0;
  for (const std::string_view part : {std::string_view(file_.header), file_.body}) {
    if (const int64_t offset = position_ - start; done < count && offset < std::ssize(part)) {
      const auto copied = static_cast<int64_t>(
          part.copy(static_cast<char*>(destination) + done, count - done, offset));
      done += copied;
      position_ += copied;
    }
    start += std::ssize(part);
  }
  return done;
}

int64_t FileCursor::Seek(int64_t offset, int whence) {
  const int64_t origin = whence == SEEK_SET ? 0 : whence == SEEK_CUR ? position_ : size();
  if (offset < -origin) return -1;
  position_ = origin + std::min(offset, size() - origin);
  return position_;
}

}  // namespace onnxd::audio
