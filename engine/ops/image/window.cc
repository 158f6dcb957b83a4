#include "engine/ops/image/window.h"

#include <algorithm>
#include <limits>

namespace onnxd {
namespace {

using simd::WindowAxes;
using simd::WindowAxis;

// Far above any real use, and low enough that sums of attributes and sizes cannot overflow.
constexpr int64_t kLargestAttribute = kMaxElements;

Shape ReadSizes(NodeReader& node, std::string_view name, int64_t least) {
  const std::vector<int64_t> values = node.Ints(name);
  for (const int64_t value : values) {
    if (value >= least && value <= kLargestAttribute) continue;
    node.Refuse(
        Invalid("%s must be in [%d, %d], but holds %d", name, least, kLargestAttribute, value));
    break;
  }
  return {values.begin(), values.end()};
}

absl::Status CheckLength(std::string_view name, const Shape& values, size_t expected, size_t axes) {
  if (values.empty() || values.size() == expected) return absl::OkStatus();
  return Invalid("%s needs %d values for %d spatial axes, but has %d", name, expected, axes,
                 values.size());
}

bool IsSame(AutoPad mode) { return mode == AutoPad::kSameUpper || mode == AutoPad::kSameLower; }

void SharePadding(int64_t total, AutoPad mode, WindowAxis& axis) {
  total = std::max<int64_t>(total, 0);
  axis.pad_begin = mode == AutoPad::kSameUpper ? total / 2 : total - total / 2;
  axis.pad_end = total - axis.pad_begin;
}

// The axes as the attributes give them, with their outputs unknown.
absl::StatusOr<WindowAxes> StatedAxes(const Window& window, Dims image, Dims kernel) {
  const size_t count = image.size();
  RETURN_IF_ERROR(CheckLength("kernel_shape", window.kernel_shape, count, count));
  RETURN_IF_ERROR(CheckLength("strides", window.strides, count, count));
  RETURN_IF_ERROR(CheckLength("dilations", window.dilations, count, count));
  RETURN_IF_ERROR(CheckLength("pads", window.pads, 2 * count, count));
  if (kernel.size() != count) {
    return Invalid("the kernel needs %d axes, like the image, but has %d", count, kernel.size());
  }
  WindowAxes axes(count);
  for (size_t i = 0; i < count; ++i) {
    WindowAxis& axis = axes[i];
    axis = {.input = image[i], .output = kUnknown, .kernel = kernel[i]};
    if (!window.kernel_shape.empty()) {
      if (SurelyDiffer(window.kernel_shape[i], kernel[i])) {
        return Invalid("kernel_shape is %s, but the weights have %s",
                       ShapeString(window.kernel_shape), ShapeString(kernel));
      }
      axis.kernel = window.kernel_shape[i];
    }
    if (axis.kernel == 0) return Invalid("the kernel %s is empty", ShapeString(kernel));
    if (!window.strides.empty()) axis.stride = window.strides[i];
    if (!window.dilations.empty() && axis.kernel != 1) axis.dilation = window.dilations[i];
    if (!window.pads.empty() && window.auto_pad == AutoPad::kNotSet) {
      axis.pad_begin = window.pads[i];
      axis.pad_end = window.pads[count + i];
    }
    if (IsKnown(axis.kernel) && MultiplySizes(axis.kernel - 1, axis.dilation) > kMaxElements) {
      return Invalid("a kernel of %d with dilation %d is too large", axis.kernel, axis.dilation);
    }
  }
  return axes;
}

}  // namespace

Window Window::Read(NodeReader& node) {
  Window window = {
      .kernel_shape = ReadSizes(node, "kernel_shape", 1),
      .strides = ReadSizes(node, "strides", 1),
      .dilations = ReadSizes(node, "dilations", 1),
      .pads = ReadSizes(node, "pads", 0),
      .auto_pad = node.Choice<AutoPad>("auto_pad", {{"NOTSET", AutoPad::kNotSet},
                                                    {"VALID", AutoPad::kValid},
                                                    {"SAME_UPPER", AutoPad::kSameUpper},
                                                    {"SAME_LOWER", AutoPad::kSameLower},
                                                    {"", AutoPad::kNotSet}}),
      .ceil_mode = node.Bool("ceil_mode", false),
      .output_padding = ReadSizes(node, "output_padding", 0),
      .output_shape = ReadSizes(node, "output_shape", 0),
  };
  // Exporters write zero pads together with auto_pad. Nonzero pads contradict it.
  if (window.auto_pad != AutoPad::kNotSet &&
      std::ranges::any_of(window.pads, [](int64_t pad) { return pad != 0; })) {
    node.Refuse(Invalid("pads is %s, but auto_pad also sets the padding; keep one of the two",
                        ShapeString(window.pads)));
  }
  return window;
}

absl::StatusOr<WindowAxes> Window::Slide(Dims image, Dims kernel) const {
  ASSIGN_OR_RETURN(WindowAxes axes, StatedAxes(*this, image, kernel));
  for (size_t i = 0; i < axes.size(); ++i) {
    WindowAxis& axis = axes[i];
    if (!IsKnown(axis.kernel)) continue;
    if (!IsKnown(axis.input)) {
      const bool keeps_size = IsSame(auto_pad) || axis.pad_begin + axis.pad_end == axis.span() - 1;
      if (axis.stride == 1 && keeps_size) axis.output = axis.input;
      continue;
    }
    if (IsSame(auto_pad)) {
      axis.output = CeilDiv(axis.input, axis.stride);
      SharePadding((axis.output - 1) * axis.stride + axis.span() - axis.input, auto_pad, axis);
    } else {
      const int64_t padded = axis.input + axis.pad_begin + axis.pad_end;
      const int64_t slack = padded - axis.span() + (ceil_mode ? axis.stride - 1 : 0);
      if (slack < 0) {
        return Invalid("the window spans %d on spatial axis %d, but the padded input has only %d",
                       axis.span(), i, padded);
      }
      axis.output = slack / axis.stride + 1;
      // ceil_mode never adds a window that starts beyond the image.
      if (ceil_mode && axis.start(axis.output - 1) >= axis.input) --axis.output;
    }
    if (axis.output == 1) axis.stride = 1;
  }
  return axes;
}

absl::StatusOr<WindowAxes> Window::SlideTransposed(Dims image, Dims kernel) const {
  ASSIGN_OR_RETURN(WindowAxes axes, StatedAxes(*this, image, kernel));
  const size_t count = axes.size();
  RETURN_IF_ERROR(CheckLength("output_padding", output_padding, count, count));
  // Some exporters include the batch and channel dimensions in output_shape.
  const size_t skipped = output_shape.size() == count + 2 ? 2 : 0;
  RETURN_IF_ERROR(CheckLength("output_shape", output_shape, count + skipped, count));
  for (size_t i = 0; i < count; ++i) {
    WindowAxis& axis = axes[i];
    if (!output_shape.empty()) axis.output = output_shape[skipped + i];
    if (!IsKnown(axis.input) || !IsKnown(axis.kernel)) continue;
    const int64_t stretched = MultiplySizes(axis.input, axis.stride);
    if (stretched > kMaxElements) {
      return Invalid("a size of %d with stride %d is too large", axis.input, axis.stride);
    }
    const int64_t whole =
        stretched - axis.stride + axis.span() + (output_padding.empty() ? 0 : output_padding[i]);
    if (output_shape.empty() && IsSame(auto_pad)) axis.output = stretched;
    if (IsKnown(axis.output)) {
      SharePadding(whole - axis.output, auto_pad, axis);
      continue;
    }
    axis.output = whole - axis.pad_begin - axis.pad_end;
    if (axis.output < 0) {
      return Invalid("pads take %d from spatial axis %d, but the output has only %d",
                     axis.pad_begin + axis.pad_end, i, whole);
    }
  }
  return axes;
}

Shape OutputSizes(const WindowAxes& axes) {
  Shape sizes;
  for (const WindowAxis& axis : axes) sizes.push_back(axis.output);
  return sizes;
}

}  // namespace onnxd
