// The libraries that turn a file into samples.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "server/processors/audio/audio_file.h"

namespace onnxd::audio {

class Codec {
 public:
  virtual ~Codec() = default;

  virtual int64_t sample_rate() const = 0;
  // Decodes the next samples, as the mean of the channels, and returns how many. That may be fewer
  // than fit, and is 0 only at the end.
  virtual absl::StatusOr<int64_t> Read(std::span<float> samples) = 0;
};

// For both, `file` must outlive the result.
absl::StatusOr<std::unique_ptr<Codec>> OpenWithSndfile(const AudioFile& file);
// libsndfile reads MP3 too, but lets mpg123 write to stderr, and stops at a length that it guesses.
absl::StatusOr<std::unique_ptr<Codec>> OpenWithMpg123(const AudioFile& file);

// The header and body of an AudioFile, as the one file that a library reads.
class FileCursor {
 public:
  explicit FileCursor(const AudioFile& file) : file_(file) {}
  // The cursor that a library hands back to a callback.
  static FileCursor& At(void* pointer) { return *static_cast<FileCursor*>(pointer); }

  int64_t size() const { return std::ssize(file_.header) + std::ssize(file_.body); }
  int64_t position() const { return position_; }
  // As read(2) and lseek(2).
  int64_t Read(void* destination, int64_t count);
  int64_t Seek(int64_t offset, int whence);

 private:
  const AudioFile& file_;
  int64_t position_ = 0;
};

}  // namespace onnxd::audio
