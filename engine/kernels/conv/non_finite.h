// Exact handling of NaN and infinity for a convolution that mixes neighbouring windows.
//
// Winograd's transforms spread one such input over a whole tile of outputs, and turn infinities
// into NaN. The kernel only reports that it saw a non-finite value, which costs almost nothing. The
// convolution is then run again on the finite inputs, and the non-finite inputs are added to the
// outputs whose windows contain them. Their products depend only on the weights' signs, so the
// weights themselves need not be kept.
#pragma once

#include <cstdint>
#include <utility>

#include "engine/kernels/conv/filter.h"
#include "engine/weights/shared_weights.h"

namespace onnxd::simd {

// Immutable, and cheap to copy. It takes one byte for each weight.
class NonFiniteFallback {
 public:
  // The weights must be finite, and have two spatial axes.
  static absl::StatusOr<NonFiniteFallback> Make(const ConvWeights& weights);

  // Computes the whole output again. `filter` is packed from the same weights, and must not add its
  // residual in place.
  absl::Status Run(const Filter& filter, const ConvShape& shape, const ConvOperands& operands,
                   Parallel& parallel) const;

 private:
  // An input in a window that is NaN or infinite.
  struct Term {
    // The index of the matching weight within one output channel's weights.
    int64_t weight;
    float value;
  };

  NonFiniteFallback(const ConvWeights& sizes, SharedWeights signs)
      : sizes_(sizes), signs_(std::move(signs)) {}

  // Lists the terms of one group in the window of an output pixel, and returns their count. A NaN
  // decides the result, so it is then returned as the only term.
  int64_t FindTerms(const ConvShape& shape, const float* in, int64_t pixel, int64_t group,
                    Term* terms) const;
  // Returns 0, an infinity or NaN.
  float SumOfTerms(const Term* terms, int64_t count, int64_t channel) const;

  // Only the dimensions are used, not the data.
  ConvWeights sizes_;
  // -1, 0 or 1 as int8, in the layout of the weights.
  SharedWeights signs_;
};

}  // namespace onnxd::simd
