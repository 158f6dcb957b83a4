#include "server/processors/audio/audio_reader.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/synchronization/mutex.h"
#include "engine/base/memory.h"
#include "engine/base/status.h"
#include "server/processors/audio/codec.h"
#include "server/processors/audio/libraries.h"

namespace onnxd {
namespace {

// The buffers of the reader, the codec and the resampler, for any file.
constexpr int64_t kUsualBytes = 4 << 20;
// Full scale is 1, but some float files hold integers. The spectrum of more would overflow.
constexpr float kMaxSample = 1e12f;

using Resampler = std::unique_ptr<soxr, void (*)(soxr_t)>;

absl::StatusOr<Resampler> MakeResampler(int64_t from, int64_t to) {
  const soxr_quality_spec_t quality = soxr_quality_spec(SOXR_HQ, 0);
  const soxr_runtime_spec_t one_thread = soxr_runtime_spec(1);
  soxr_error_t error = nullptr;
  // soxr sets global variables here.
  static constinit absl::Mutex mutex(absl::kConstInit);
  const absl::MutexLock lock(mutex);
  Resampler resampler(soxr_create(static_cast<double>(from), static_cast<double>(to), 1, &error,
                                  nullptr, &quality, &one_thread),
                      soxr_delete);
  if (error != nullptr) return Invalid("cannot resample from %d Hz to %d Hz: %s", from, to, error);
  return resampler;
}

class ResamplingReader final : public AudioReader {
 public:
  ResamplingReader(audio::AudioFile file, int64_t rate, int64_t max_seconds, Reservation memory)
      : file_(std::move(file)),
        rate_(rate),
        max_seconds_(max_seconds),
        memory_(std::move(memory)) {}

  absl::Status Rewind() override {
    codec_ = nullptr;
    ASSIGN_OR_RETURN(codec_, file_.format == audio::kMp3 ? audio::OpenWithMpg123(file_)
                                                         : audio::OpenWithSndfile(file_));
    const int64_t rate = codec_->sample_rate();
    if (rate < kMinSampleRate || rate > kMaxSampleRate) {
      return Invalid("the audio's sample rate is %d Hz; expected %d to %d", rate, kMinSampleRate,
                     kMaxSampleRate);
    }
    if (rate != rate_) {
      ASSIGN_OR_RETURN(resampler_, MakeResampler(rate, rate_));
    }
    pending_ = {};
    decoded_ = 0;
    ended_ = false;
    return absl::OkStatus();
  }

  absl::StatusOr<int64_t> Read(std::span<float> samples, const RunControl& control) override {
    size_t done = 0;
    while (done < samples.size()) {
      RETURN_IF_ERROR(control.Check());
      if (pending_.empty() && !ended_) RETURN_IF_ERROR(DecodeBlock());
      ASSIGN_OR_RETURN(const size_t count, Convert(samples.subspan(done)));
      if (count == 0 && ended_) break;
      done += count;
    }
    return done;
  }

 private:
  absl::Status DecodeBlock() {
    ASSIGN_OR_RETURN(const int64_t count, codec_->Read(block_));
    pending_ = std::span(block_).first(count);
    ended_ = count == 0;
    decoded_ += count;
    if (decoded_ == 0) return Invalid("the %s file has no samples", file_.format);
    if (CeilDiv(decoded_, codec_->sample_rate()) > max_seconds_) {
      return Invalid("the audio is longer than the %d seconds that --max-audio-seconds allows",
                     max_seconds_);
    }
    if (std::ranges::all_of(pending_, [](float x) { return std::abs(x) <= kMaxSample; }))
      return absl::OkStatus();
    return audio::Damaged(file_.format, "a sample is NaN, infinite or far beyond full scale");
  }

  // Moves samples from `pending_` to `samples`, and returns how many it wrote.
  absl::StatusOr<size_t> Convert(std::span<float> samples) {
    size_t taken = std::min(pending_.size(), samples.size());
    size_t written = taken;
    if (resampler_ == nullptr) {
      std::copy_n(pending_.begin(), taken, samples.begin());
    } else if (const soxr_error_t error = soxr_process(
                   resampler_.get(), ended_ ? nullptr : pending_.data(), pending_.size(), &taken,
                   samples.data(), std::min(samples.size(), block_.size()), &written)) {
      return Invalid("cannot resample the audio: %s", error);
    }
    pending_ = pending_.subspan(taken);
    return written;
  }

  const audio::AudioFile file_;
  const int64_t rate_;
  const int64_t max_seconds_;
  const Reservation memory_;
  std::unique_ptr<audio::Codec> codec_;
  // Null if the file has the wanted rate.
  Resampler resampler_{nullptr, soxr_delete};
  std::array<float, 8192> block_{};
  std::span<const float> pending_;
  int64_t decoded_ = 0;
  bool ended_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<AudioReader>> AudioReader::Open(std::string_view file,
                                                               int64_t sample_rate,
                                                               int64_t max_seconds,
                                                               const RunControl& control) {
  RETURN_IF_ERROR(OpenAudioLibraries());
  ASSIGN_OR_RETURN(audio::AudioFile examined, audio::ExamineFile(file, control));
  ASSIGN_OR_RETURN(Reservation memory, Reservation::Make(kUsualBytes + examined.codec_bytes));
  auto reader = std::make_unique<ResamplingReader>(std::move(examined), sample_rate, max_seconds,
                                                   std::move(memory));
  RETURN_IF_ERROR(reader->Rewind());
  return reader;
}

}  // namespace onnxd
