// WAV, FLAC, Vorbis and Opus, through libsndfile.
#include <algorithm>
#include <array>
#include <numeric>

#include "absl/strings/strip.h"
#include "absl/synchronization/mutex.h"
#include "engine/base/status.h"
#include "server/processors/audio/codec.h"
#include "server/processors/audio/libraries.h"

namespace onnxd::audio {
namespace {

constexpr int kMaxChannels = 64;

class SndfileCodec final : public Codec {
 public:
  explicit SndfileCodec(const AudioFile& file) : format_(file.format), cursor_(file) {}

  absl::Status Open() {
    SF_VIRTUAL_IO io{
        .get_filelen = [](void* cursor) { return FileCursor::At(cursor).size(); },
        .seek = [](sf_count_t offset, int whence,
                   void* cursor) { return FileCursor::At(cursor).Seek(offset, whence); },
        .read = [](void* to, sf_count_t count,
                   void* cursor) { return FileCursor::At(cursor).Read(to, count); },
        .tell = [](void* cursor) { return FileCursor::At(cursor).position(); },
    };
    // libsndfile keeps the outcome of opening a file in global variables.
    static constinit absl::Mutex mutex(absl::kConstInit);
    const absl::MutexLock lock(mutex);
    handle_.reset(sf_open_virtual(&io, SFM_READ, &info_, &cursor_));
    if (handle_ == nullptr) return LibraryError();
    if (info_.channels <= kMaxChannels) return absl::OkStatus();
    return Invalid("the audio has %d channels; the most is %d", info_.channels, kMaxChannels);
  }

  int64_t sample_rate() const override { return info_.samplerate; }

  absl::StatusOr<int64_t> Read(std::span<float> samples) override {
    const int64_t channels = info_.channels;
    const int64_t wanted =
        std::min({std::ssize(samples), std::ssize(frames_) / channels, info_.frames - done_});
    if (wanted <= 0) return 0;
    const int64_t count = sf_readf_float(handle_.get(), frames_.data(), wanted);
    // Only FLAC's length is both exact and not yet checked. One that is unknown is SF_COUNT_MAX.
    if (count < wanted && format_ == "FLAC" && info_.frames != SF_COUNT_MAX &&
        cursor_.position() == cursor_.size()) {
      return Invalid("the FLAC file is cut short or damaged");
    }
    if (sf_error(handle_.get()) != SF_ERR_NO_ERROR) return LibraryError();
    for (int64_t i = 0; i < count; ++i) {
      const float* frame = frames_.data() + i * channels;
      samples[i] =
          std::accumulate(frame + 1, frame + channels, *frame) / static_cast<float>(channels);
    }
    done_ += count;
    return count;
  }

 private:
  absl::Status LibraryError() const {
    const std::string_view text = absl::StripPrefix(sf_strerror(handle_.get()), "Error : ");
    return Invalid("the %s file cannot be decoded: %s", format_, absl::StripSuffix(text, "."));
  }

  const std::string_view format_;
  FileCursor cursor_;
  SF_INFO info_{};
  std::unique_ptr<SNDFILE, int (*)(SNDFILE*)> handle_{nullptr, sf_close};
  int64_t done_ = 0;
  std::array<float, 8192> frames_{};
};

}  // namespace

absl::StatusOr<std::unique_ptr<Codec>> OpenWithSndfile(const AudioFile& file) {
  auto codec = std::make_unique<SndfileCodec>(file);
  RETURN_IF_ERROR(codec->Open());
  return codec;
}

}  // namespace onnxd::audio
