// Whisper's log-mel features of audio of any length, a window at a time.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "engine/tensor/tensor.h"
#include "server/processors/audio/audio_reader.h"
#include "server/processors/audio/mel_spectrogram.h"

namespace onnxd {

// The features have a floor 80 dB below the peak of the whole audio. So audio of several windows is
// decoded twice, which takes less memory than keeping it, and finds its faults before a model runs.
class FeatureWindows {
 public:
  // `mel` must outlive the result, and `reader` has its sample rate.
  static absl::StatusOr<FeatureWindows> Make(const MelSpectrogram& mel,
                                             std::unique_ptr<AudioReader> reader);

  // Reads up to a window more of the audio. Returns true once it has read all of it, and only then
  // may the functions below be called.
  absl::StatusOr<bool> Scan(const RunControl& control);

  int64_t samples() const { return total_samples_; }

  // float32 [1, bands, window_frames], from frame `first` on. Audio that is shorter than a window
  // is padded with silence, and past the end of that the features are 0. `first` is 0 in the first
  // call, and then grows by at most a window from call to call.
  absl::StatusOr<Tensor> Window(int64_t first, const RunControl& control);

 private:
  FeatureWindows(const MelSpectrogram& mel, std::unique_ptr<AudioReader> reader)
      : mel_(&mel), reader_(std::move(reader)) {}

  // Drops the frames before `first`, and computes those that follow until it holds a window of
  // them.
  absl::Status MoveTo(int64_t first, const RunControl& control);
  // Drops the samples before frame `first`, and reads those that `frames` frames from there need.
  absl::Status ReadSamples(int64_t first, int64_t frames, const RunControl& control);

  const MelSpectrogram* mel_;
  std::unique_ptr<AudioReader> reader_;
  Buffer samples_;
  // [frames, bands].
  Buffer power_;
  // What the two buffers hold.
  struct Position {
    int64_t first_sample = 0;
    int64_t end_sample = 0;
    int64_t first_frame = 0;
    int64_t end_frame = 0;
    bool at_end = false;
  } position_;
  int64_t total_samples_ = 0;
  float peak_ = 0;
};

}  // namespace onnxd
