// The attributes that convolutions and pools share, and the sizes that follow from them.
#pragma once

#include <cstdint>

#include "engine/graph/node_reader.h"
#include "engine/kernels/image/window.h"

namespace onnxd {

enum class AutoPad : uint8_t { kNotSet, kValid, kSameUpper, kSameLower };

// A list is empty if the node omits that attribute.
struct Window {
  // Reads whichever of the attributes the node has, and refuses values out of range.
  static Window Read(NodeReader& node);

  // The geometry for an image and a kernel of these sizes. Where either is not known, `output` is
  // not known either, and the axis's other fields must not be used.
  absl::StatusOr<simd::WindowAxes> Slide(Dims image, Dims kernel) const;
  absl::StatusOr<simd::WindowAxes> SlideTransposed(Dims image, Dims kernel) const;

  Shape kernel_shape;
  Shape strides;
  Shape dilations;
  // The begin pads of all axes, then the end pads.
  Shape pads;
  AutoPad auto_pad = AutoPad::kNotSet;
  bool ceil_mode = false;
  // For a transposed convolution.
  Shape output_padding;
  Shape output_shape;
};

Shape OutputSizes(const simd::WindowAxes& axes);

}  // namespace onnxd
