#include "server/processors/sampling/sampler.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>

#include "engine/kernels/reduction/reduce.h"

namespace onnxd {
namespace {

// Each pass first reduces blocks of this many logits, and then looks into the few that matter.
constexpr size_t kBlock = 128;
// Loops over this many elements have a fixed length, so that the compiler vectorizes them.
constexpr size_t kLanes = 16;
constexpr float kLowest = std::numeric_limits<float>::lowest();
constexpr float kHighest = std::numeric_limits<float>::max();
// Below this, the inverse of the temperature could overflow, and the choice is greedy anyway.
constexpr double kLeastTemperature = 1e-30;

std::span<const float> BlockOf(std::span<const float> values, size_t block) {
  return values.subspan(block * kBlock, std::min(kBlock, values.size() - block * kBlock));
}

// The largest value of each block, or NaN if it has one.
std::vector<float> BlockPeaks(std::span<const float> values) {
  const auto whole = static_cast<int64_t>(values.size() / kBlock);
  const auto rest = static_cast<int64_t>(values.size() % kBlock);
  std::vector<float> peaks(whole + (rest > 0 ? 1 : 0));
  simd::ReduceRows(simd::ReduceKind::kMax, values.data(), whole, kBlock, peaks.data());
  if (rest > 0) {
    simd::ReduceRows(simd::ReduceKind::kMax, values.last(rest).data(), 1, rest, &peaks.back());
  }
  return peaks;
}

// In ascending order.
std::vector<int32_t> IdsAtLeast(std::span<const float> values, std::span<const float> peaks,
                                float least) {
  std::vector<int32_t> ids;
  for (size_t block = 0; block < peaks.size(); ++block) {
    if (peaks[block] < least) continue;
    auto id = static_cast<int32_t>(block * kBlock);
    for (const float value : BlockOf(values, block)) {
      if (value >= least) ids.push_back(id);
      ++id;
    }
  }
  return ids;
}

// kLowest if there are fewer than k finite values.
float KthLargest(std::vector<float> values, size_t k) {
  std::erase_if(values, [](float value) { return !(value >= kLowest); });
  if (k > values.size()) return kLowest;
  const auto kth = values.begin() + static_cast<ptrdiff_t>(k - 1);
  std::ranges::nth_element(values, kth, std::greater());
  return *kth;
}

// The ids of the k largest values and of their ties, in ascending order.
std::vector<int32_t> TopIds(std::span<const float> values, const std::vector<float>& peaks,
                            size_t k) {
  // At least k values reach the k-th largest peak.
  std::vector<int32_t> ids = IdsAtLeast(values, peaks, KthLargest(peaks, k));
  std::vector<float> candidates(ids.size());
  std::ranges::transform(ids, candidates.begin(), [&](int32_t id) { return values[id]; });
  const float least = KthLargest(std::move(candidates), k);
  std::erase_if(ids, [&](int32_t id) { return values[id] < least; });
  return ids;
}

void ShiftAndScale(std::span<float> values, float peak, float scale) {
  size_t at = 0;
  for (; at + kLanes <= values.size(); at += kLanes) {
    float* lanes = &values[at];
    for (size_t i = 0; i < kLanes; ++i) lanes[i] = (lanes[i] - peak) * scale;
  }
  for (; at < values.size(); ++at) values[at] = (values[at] - peak) * scale;
}

float SumAbove(std::span<const float> values, float floor) {
  std::array<float, kLanes> sums = {};
  size_t at = 0;
  for (; at + kLanes <= values.size(); at += kLanes) {
    const float* lanes = &values[at];
    for (size_t i = 0; i < kLanes; ++i) sums[i] += lanes[i] > floor ? lanes[i] : 0.0f;
  }
  for (; at < values.size(); ++at) sums[0] += values[at] > floor ? values[at] : 0.0f;
  return std::accumulate(sums.begin(), sums.end(), 0.0f);
}

// With the weights above `floor` laid end to end, finds the one at `position`, and leaves the
// offset into it there. If rounding has put the position past the end, that is the last one.
size_t Locate(std::span<const float> weights, float floor, double& position) {
  size_t last = 0;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (weights[i] <= floor) continue;
    if (position < weights[i]) return i;
    position -= weights[i];
    last = i;
  }
  position = std::numeric_limits<double>::infinity();
  return last;
}

// The tokens whose probability is above a floor.
class Candidates {
 public:
  explicit Candidates(std::span<const float> probabilities)
      : probabilities_(probabilities), peaks_(BlockPeaks(probabilities)), sums_(peaks_.size()) {}

  float peak() const { return std::ranges::max(peaks_); }
  double mass() const { return mass_; }

  void KeepAbove(float floor) {
    floor_ = floor;
    mass_ = 0;
    for (size_t block = 0; block < peaks_.size(); ++block) {
      sums_[block] = peaks_[block] > floor ? SumAbove(BlockOf(probabilities_, block), floor) : 0;
      mass_ += sums_[block];
    }
  }

  size_t Pick(double uniform) const {
    double position = uniform * mass_;
    const size_t block = Locate(sums_, 0, position);
    return block * kBlock + Locate(BlockOf(probabilities_, block), floor_, position);
  }

 private:
  std::span<const float> probabilities_;
  std::vector<float> peaks_;
  std::vector<float> sums_;
  float floor_ = 0;
  double mass_ = 0;
};

}  // namespace

Sampler::Sampler(const SamplingOptions& options, std::span<const int32_t> prompt)
    : options_(options),
      penalizes_(options.repetition_penalty != 1 || options.frequency_penalty != 0 ||
                 options.presence_penalty != 0),
      random_state_(options.seed) {
  if (options.repetition_penalty == 1) return;
  for (const int32_t id : prompt) counts_.try_emplace(id, 0);
}

absl::StatusOr<int32_t> Sampler::Choose(std::span<float> logits) {
  Penalize(logits);
  const std::vector<float> peaks = BlockPeaks(logits);
  if (!std::ranges::all_of(peaks, [](float peak) { return peak <= kHighest; })) {
    return absl::InternalError("the model's logits have NaN or infinity");
  }
  const auto top = std::ranges::max_element(peaks);
  if (top == peaks.end() || *top < kLowest) {
    return absl::InvalidArgumentError("no token of the model's vocabulary is allowed next");
  }

  int32_t id = 0;
  if (options_.temperature < kLeastTemperature) {
    const std::span<const float> block = BlockOf(logits, top - peaks.begin());
    id = static_cast<int32_t>(&*std::ranges::max_element(block) - logits.data());
  } else if (options_.top_k > 0 && options_.top_k < std::ssize(logits)) {
    const std::vector<int32_t> ids = TopIds(logits, peaks, options_.top_k);
    for (size_t i = 0; i < ids.size(); ++i) logits[i] = logits[ids[i]];
    id = ids[Draw(logits.first(ids.size()), *top)];
  } else {
    id = static_cast<int32_t>(Draw(logits, *top));
  }
  if (penalizes_) ++counts_[id];
  return id;
}

void Sampler::Penalize(std::span<float> logits) const {
  for (const auto& [id, count] : counts_) {
    if (static_cast<size_t>(id) >= logits.size() || !std::isfinite(logits[id])) continue;
    double logit = logits[id];
    logit = logit > 0 ? logit / options_.repetition_penalty : logit * options_.repetition_penalty;
    if (count > 0) logit -= count * options_.frequency_penalty + options_.presence_penalty;
    logits[id] = static_cast<float>(std::clamp<double>(logit, kLowest, kHighest));
  }
}

// top_p needs no sort. A token is in the nucleus if the likelier ones have less than top_p between
// them. If a drawn token is not, neither is any less likely one, so the next draw is among the
// likelier. That takes about 1/top_p draws, and never many more than log(vocabulary).
size_t Sampler::Draw(std::span<float> logits, float peak) {
  ShiftAndScale(logits, peak, static_cast<float>(1 / options_.temperature));
  simd::SoftmaxRows(logits.data(), 1, std::ssize(logits), /*logarithm=*/false, logits.data());
  const std::span<const float> probabilities = logits;
  Candidates candidates(probabilities);
  const auto least = static_cast<float>(options_.min_p * candidates.peak());
  candidates.KeepAbove(std::nextafter(least, 0.0f));
  while (true) {
    const size_t drawn = candidates.Pick(NextUniform());
    if (options_.top_p >= 1) return drawn;
    candidates.KeepAbove(probabilities[drawn]);
    if (candidates.mass() == 0 || candidates.mass() < options_.top_p) return drawn;
  }
}

// SplitMix64. The standard library's distributions differ between implementations.
double Sampler::NextUniform() {
  uint64_t bits = random_state_ += 0x9E3779B97F4A7C15;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return static_cast<double>((bits ^ (bits >> 31)) >> 11) * 0x1p-53;
}

void LogSoftmax(std::span<const float> logits, std::span<float> logprobs) {
  simd::SoftmaxRows(logits.data(), 1, std::ssize(logits), /*logarithm=*/true, logprobs.data());
}

std::vector<int32_t> Likeliest(std::span<const float> values, int64_t count) {
  if (count <= 0) return {};
  std::vector<int32_t> ids = TopIds(values, BlockPeaks(values), count);
  count = std::min(count, std::ssize(ids));
  std::ranges::partial_sort(ids, ids.begin() + count, {},
                            [&](int32_t id) { return std::pair(-values[id], id); });
  ids.resize(count);
  return ids;
}

}  // namespace onnxd
