// Frames are so short that the Fourier transform is fastest as a GEMM. The window and the cosines
// are symmetric about a frame's centre and the sines antisymmetric, so each GEMM takes only the
// sums or the differences of the frame's two halves.
#include "server/processors/audio/mel_spectrogram.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "absl/functional/function_ref.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/processors/audio/audio_reader.h"

namespace onnxd {
namespace {

// The work area for this many frames stays in the L2 cache.
constexpr int64_t kBlockFrames = 48;
// Whatever the sample rate is.
constexpr double kTopHertz = 8000;

// Slaney's scale is linear up to 1 kHz, which is 15 mels, and grows 6.4 times in each 27 above.
double ToHertz(double mels) {
  return mels < 15 ? mels * 1000 / 15 : 1000 * std::pow(6.4, (mels - 15) / 27);
}

// A triangle of unit area, whose feet are at the peaks of its neighbours.
double FilterWeight(const MelOptions& options, int64_t bin, int64_t band) {
  const double top_mels = 15 + 27 * std::log(kTopHertz / 1000) / std::log(6.4);
  const auto edge = [&](int64_t index) {
    return ToHertz(top_mels * static_cast<double>(index) / static_cast<double>(options.bands + 1));
  };
  const double hertz =
      static_cast<double>(bin * options.sample_rate) / static_cast<double>(options.frame_length);
  const double low = edge(band);
  const double peak = edge(band + 1);
  const double high = edge(band + 2);
  const double height = std::min((hertz - low) / (peak - low), (high - hertz) / (high - peak));
  return std::max(height, 0.0) * 2 / (high - low);
}

absl::StatusOr<simd::PackedWeights> Tabulate(int64_t rows, int64_t columns,
                                             absl::FunctionRef<double(int64_t, int64_t)> value) {
  ASSIGN_OR_RETURN(const Buffer table, Buffer::Allocate(rows * columns * int64_t{sizeof(float)}));
  for (int64_t i = 0; i < rows * columns; ++i)
    table.data<float>()[i] = static_cast<float>(value(i / columns, i % columns));
  return simd::PackedWeights::Pack({table.data<float>(), rows, columns, columns, 1});
}

void Multiply(const float* a, int64_t rows, simd::PackedB b, float* c) {
  // This selects the plain loop. The logarithm would magnify a faster kernel's error in quiet
  // bands.
  b.format.finite = false;
  simd::Gemm({.rows = rows, .a = a, .a_stride = b.k, .b = b, .c = c, .c_stride = b.columns});
}

absl::Status ReadSize(const JsonValue& config, std::string_view key, int64_t least, int64_t most,
                      int64_t& size) {
  ASSIGN_OR_RETURN(size, config.Get<int64_t>(key, size));
  if (size >= least && size <= most) return absl::OkStatus();
  return Invalid("%s is %d; expected %d to %d", Quoted(key), size, least, most);
}

}  // namespace

absl::StatusOr<MelOptions> MelOptions::Read(const JsonValue& config) {
  constexpr std::string_view kWhisper = "WhisperFeatureExtractor";
  ASSIGN_OR_RETURN(const std::string type,
                   config.Get<std::string>("feature_extractor_type", std::string(kWhisper)));
  if (type != kWhisper)
    return Unsupported("the feature extractor is %s; onnxd has only %s", Quoted(type), kWhisper);
  for (const std::string_view key : {"dither", "padding_value"}) {
    ASSIGN_OR_RETURN(const double value, config.GetNumber(key, 0));
    if (value != 0) return Unsupported("%s is %g; onnxd supports only 0", Quoted(key), value);
  }
  MelOptions options;
  int64_t seconds = 30;
  RETURN_IF_ERROR(ReadSize(config, "sampling_rate", kMinSampleRate, 48000, options.sample_rate));
  RETURN_IF_ERROR(ReadSize(config, "n_fft", 128, 1024, options.frame_length));
  RETURN_IF_ERROR(ReadSize(config, "hop_length", 64, options.frame_length / 2, options.hop));
  RETURN_IF_ERROR(ReadSize(config, "feature_size", 1, 512, options.bands));
  RETURN_IF_ERROR(ReadSize(config, "chunk_length", 2, 60, seconds));
  if (options.frame_length % 2 != 0 || seconds * options.sample_rate % options.hop != 0)
    return Unsupported(R"("n_fft" must be even, and a chunk must be a whole number of hops)");
  options.window_frames = seconds * options.sample_rate / options.hop;
  return options;
}

absl::StatusOr<MelSpectrogram> MelSpectrogram::Make(const MelOptions& options) {
  const int64_t half = options.frame_length / 2;
  const int64_t bins = half + 1;
  const auto angle = [half](int64_t steps) {
    return std::numbers::pi * static_cast<double>(steps) / static_cast<double>(half);
  };
  // Row i is for the two samples at a distance of i from the centre. The first sample of a frame
  // has no partner, but the window is 0 there.
  const auto hann = [&](int64_t i) { return (1 + std::cos(angle(i))) / (i == 0 ? 4 : 2); };
  MelSpectrogram result;
  result.options_ = options;
  ASSIGN_OR_RETURN(result.cosines_, Tabulate(half, bins, [&](int64_t i, int64_t bin) {
                     return hann(i) * std::cos(angle(i * bin));
                   }));
  ASSIGN_OR_RETURN(result.sines_, Tabulate(half, bins, [&](int64_t i, int64_t bin) {
                     return hann(i) * std::sin(angle(i * bin));
                   }));
  ASSIGN_OR_RETURN(result.filters_, Tabulate(bins, options.bands, [&](int64_t bin, int64_t band) {
                     return FilterWeight(options, bin, band);
                   }));
  return result;
}

absl::Status MelSpectrogram::Compute(const float* samples, int64_t frames, float* power) const {
  const int64_t half = options_.frame_length / 2;
  const int64_t bins = half + 1;
  const int64_t part = kBlockFrames * bins;
  ASSIGN_OR_RETURN(const Buffer work, Buffer::Allocate(4 * part * int64_t{sizeof(float)}));
  auto* const sums = work.data<float>();
  float* const differences = sums + part;
  float* const real = differences + part;
  float* const imaginary = real + part;
  for (int64_t first = 0; first < frames; first += kBlockFrames) {
    const int64_t rows = std::min(kBlockFrames, frames - first);
    for (int64_t row = 0; row < rows; ++row) {
      const float* centre = samples + (first + row) * options_.hop + half;
      for (int64_t i = 0; i < half; ++i) {
        sums[row * half + i] = centre[i] + centre[-i];
        differences[row * half + i] = centre[i] - centre[-i];
      }
    }
    Multiply(sums, rows, cosines_, real);
    Multiply(differences, rows, sines_, imaginary);
    for (int64_t i = 0; i < rows * bins; ++i)
      real[i] = real[i] * real[i] + imaginary[i] * imaginary[i];
    Multiply(real, rows, filters_, power + first * options_.bands);
  }
  return absl::OkStatus();
}

}  // namespace onnxd
