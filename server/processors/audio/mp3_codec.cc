// MP3, through mpg123.
#include "engine/base/status.h"
#include "server/processors/audio/codec.h"
#include "server/processors/audio/libraries.h"
#include "server/processors/audio/mp3_frames.h"

namespace onnxd::audio {
namespace {

// Encoders differ in whether the length that they declare counts a frame or two.
constexpr int64_t kLengthTolerance = int64_t{2} * 1152;

class Mp3Codec final : public Codec {
 public:
  explicit Mp3Codec(const AudioFile& file) : body_(file.body), cursor_(file) {}

  absl::Status Open() {
    mpg123_handle* const handle = handle_.get();
    if (handle == nullptr) return absl::ResourceExhaustedError("there is no memory for mpg123");
    // Without a look at the file's end, the only length is the one that the encoder has declared.
    mpg123_param(handle, MPG123_FLAGS,
                 MPG123_QUIET | MPG123_GAPLESS | MPG123_MONO_MIX | MPG123_FORCE_FLOAT |
                     MPG123_SKIP_ID3V2 | MPG123_NO_PEEK_END,
                 0);
    mpg123_replace_reader_handle(
        handle,
        [](void* cursor, void* to, size_t count) {
          return FileCursor::At(cursor).Read(to, static_cast<int64_t>(count));
        },
        [](void* cursor, off_t offset, int whence) {
          return FileCursor::At(cursor).Seek(offset, whence);
        },
        nullptr);
    if (mpg123_open_handle(handle, &cursor_) != MPG123_OK || !ReadRate(rate_))
      return Invalid("the MP3 file is cut short or damaged: it has no whole frame");
    declared_ = mpg123_length(handle);
    return absl::OkStatus();
  }

  int64_t sample_rate() const override { return rate_; }

  absl::StatusOr<int64_t> Read(std::span<float> samples) override {
    size_t bytes = 0;
    while (bytes == 0 && !ended_) {
      const int result = mpg123_read(handle_.get(), samples.data(), samples.size_bytes(), &bytes);
      done_ += static_cast<int64_t>(bytes / sizeof(float));
      if (result == MPG123_NEW_FORMAT) {
        if (int64_t rate = 0; !ReadRate(rate) || rate != rate_)
          return Invalid("the MP3 file changes its sample rate; send its parts one at a time");
      } else if (result != MPG123_OK) {
        RETURN_IF_ERROR(CheckEnd());
        ended_ = true;
      }
    }
    return bytes / sizeof(float);
  }

 private:
  bool ReadRate(int64_t& rate) {
    int channels = 0;
    int encoding = 0;
    return mpg123_getformat(handle_.get(), &rate, &channels, &encoding) == MPG123_OK &&
           channels == 1 && encoding == MPG123_ENC_FLOAT_32;
  }

  // Whether all that mpg123 has left is padding or a tag. After damage, frames would follow.
  bool HasReadAllFrames() const {
    constexpr size_t kMaxTrailerBytes = 1 << 20;
    const std::string_view rest = body_.substr(cursor_.position());
    return rest.size() <= kMaxTrailerBytes && !FindMp3Frames(rest, rest.size(), /*count=*/3);
  }

  // A file that declares no length may end within a frame, as recordings of streams do.
  absl::Status CheckEnd() const {
    const bool is_read = HasReadAllFrames();
    if (declared_ > 0 ? done_ + kLengthTolerance >= declared_ : is_read) return absl::OkStatus();
    return is_read ? Invalid("the MP3 file is cut short or damaged")
                   : Damaged(kMp3, "what follows a frame is not MP3");
  }

  const std::string_view body_;
  FileCursor cursor_;
  std::unique_ptr<mpg123_handle, void (*)(mpg123_handle*)> handle_{mpg123_new(nullptr, nullptr),
                                                                   mpg123_delete};
  int64_t rate_ = 0;
  int64_t declared_ = 0;
  int64_t done_ = 0;
  bool ended_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Codec>> OpenWithMpg123(const AudioFile& file) {
  auto codec = std::make_unique<Mp3Codec>(file);
  RETURN_IF_ERROR(codec->Open());
  return codec;
}

}  // namespace onnxd::audio
