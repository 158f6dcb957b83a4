// Image layouts: channels-first, [N, C, spatial...], as in ONNX, and channels-last, [N, spatial...,
// C], in which convolutions and their neighbours run.
#pragma once

#include <cstdint>
#include <numeric>

#include "engine/graph/operator.h"

namespace onnxd {

enum class Layout : uint8_t { kChannelsFirst, kChannelsLast };

// An operator that the channels-last pass can move to the other layout.
class ImageOperator : public Operator {
 public:
  // The same operator for a node whose image inputs and output 0 are channels-last; its other
  // inputs stay as they are. Null if this node cannot be moved, or is already channels-last.
  virtual OperatorPtr InChannelsLast(const NodeInfo& node) const = 0;

  // An image input must have the rank of input 0.
  virtual bool IsImageInput(int input) const { return input == 0; }

  // Whether channels-last is so much faster that it pays for a Transpose on both sides. Otherwise
  // the operator is moved only when one of its images is channels-last already.
  virtual bool NeedsChannelsLast(const NodeInfo& /*node*/) const { return false; }
};

// Transpose's `perm`, from one layout to the other.
inline Shape ToChannelsLast(int rank) {
  Shape permutation(rank);
  std::iota(permutation.begin() + 1, permutation.end(), 2);
  permutation.back() = 1;
  return permutation;
}

inline Shape ToChannelsFirst(int rank) {
  Shape permutation(rank);
  std::iota(permutation.begin() + 1, permutation.end(), 0);
  permutation[1] = rank - 1;
  return permutation;
}

// A shape of rank 2 or more, whatever its layout.
struct ImageShape {
  static ImageShape Of(Dims shape, Layout layout) {
    if (layout == Layout::kChannelsFirst) {
      return {shape[0], shape[1], Shape(shape.begin() + 2, shape.end())};
    }
    return {shape[0], shape.back(), Shape(shape.begin() + 1, shape.end() - 1)};
  }

  Shape In(Layout layout) const {
    Shape shape = spatial;
    shape.insert(layout == Layout::kChannelsFirst ? shape.begin() : shape.end(), channels);
    shape.insert(shape.begin(), batch);
    return shape;
  }

  int64_t batch;
  int64_t channels;
  Shape spatial;
};

// Refuses a tensor that lacks a batch, channels or a spatial axis.
inline absl::Status CheckIsImage(const ValueInfo& x) {
  if (x.rank() >= 3) return absl::OkStatus();
  return Invalid("the input needs a batch, channels and at least one more axis, but has rank %d",
                 x.rank());
}

// Whether `x` has enough channels to fill a SIMD vector. Kernels that vectorize over the channels
// run as scalar code on channels-first images.
inline bool HasVectorsOfChannels(const ValueInfo& x) {
  return x.dtype == DType::kFloat32 && x.rank() >= 3 && x.dim(1) >= 8;
}

// BatchAxis for an operator that treats each image of input 0 independently.
inline std::optional<int> BatchAxisOfImages(const BatchContext& ctx) {
  return ctx.SoleBatchAxis(0) == 0 ? std::optional(0) : std::nullopt;
}

}  // namespace onnxd
