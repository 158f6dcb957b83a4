// com.microsoft's variants of Conv, ConvTranspose and MaxPool that run as the standard operators:
// NhwcFusedConv, NhwcMaxPool, ConvTransposeWithDynamicPads and CausalConvWithState.
#include "absl/strings/str_cat.h"
#include "engine/ops/common/function_operator.h"
#include "engine/ops/common/operands.h"
#include "engine/ops/image/channels_last_body.h"

namespace onnxd {
namespace {

std::string ForwardWindow(NodeReader& node) {
  return absl::StrCat(ForwardAttributes(node, "ints", {"kernel_shape", "strides", "dilations"}),
                      ", ", ForwardAttributes(node, "string", {"auto_pad"}));
}

OperatorOr MakeNhwcMaxPool(NodeReader& node) {
  return FinishChannelsLast(node, FunctionBody("(X) => (Y)"),
                            std::ssize(node.Ints("kernel_shape")) + 2,
                            absl::StrFormat("y = MaxPool <%s, %s, %s> (x)", ForwardWindow(node),
                                            ForwardAttributes(node, "ints", {"pads"}),
                                            ForwardAttributes(node, "int", {"ceil_mode"})));
}

OperatorOr MakeNhwcFusedConv(NodeReader& node) {
  const int rank = node.input(1).rank();
  const std::string residual =
      node.has_input(3) && rank >= 3 ? TransposeNode("z", "Z", ToChannelsFirst(rank)) : "";
  return FinishChannelsLast(
      node, FunctionBody("(X, W, B, Z) => (Y)"), rank,
      absl::StrFormat("%s y = com.microsoft.FusedConv <%s, %s, %s, %s, %s> (x, W, B%s)", residual,
                      ForwardWindow(node), ForwardAttributes(node, "ints", {"pads"}),
                      ForwardAttributes(node, "int", {"group"}),
                      ForwardAttributes(node, "string", {"activation"}),
                      ForwardAttributes(node, "floats", {"activation_params"}),
                      residual.empty() ? "" : ", z"));
}

// A transposed convolution's pads crop its output, so they can be applied afterwards.
OperatorOr MakeConvTransposeWithDynamicPads(NodeReader& node) {
  FunctionBody body("(X, W, Pads, B) => (Y)");
  body.Add("whole = ConvTranspose <%s, %s, %s> (X, W, B)", ForwardWindow(node),
           ForwardAttributes(node, "ints", {"output_padding"}),
           ForwardAttributes(node, "int", {"group"}));
  // With auto_pad, ONNX Runtime ignores the pads.
  if (!node.has_input(2) || node.String("auto_pad", "NOTSET") != "NOTSET") {
    body.Add("Y = Identity(whole)");
    return std::move(body).Finish();
  }
  if (HasRefusedInput(node)) return nullptr;
  const int rank = std::max(node.input(0).rank(), node.input(1).rank());
  if (rank < 3) return Unsupported("X or W must have a rank of 3 or more that is known at load");
  body.Ints("spatial_axes", Dims(AllAxes(rank)).subspan(2));
  body.Add("crops = Neg(Pads) Y = Pad(whole, crops, , spatial_axes)");
  return std::move(body).Finish();
}

void RefuseCausalConvExtensions(NodeReader& node) {
  const auto require = [&node](std::string_view name, int64_t value) {
    const int64_t given = node.Int(name, value);
    if (given != value) node.Refuse(Unsupported("%s must be %d, but is %d", name, value, given));
  };
  if (node.has_output(2)) node.Refuse(Unsupported("only CUDA gives the output state_update"));
  require("ndim", 1);
  require("state_channels_last", -1);
  for (const char* name : {"state_window", "state_length", "state_update_capacity",
                           "input_channels", "input_channel_offset"}) {
    require(name, 0);
  }
}

// A depthwise convolution over the past state followed by the input. The present state is the end
// of that sequence.
OperatorOr MakeCausalConvWithState(NodeReader& node) {
  RefuseCausalConvExtensions(node);
  const bool silu =
      node.Choice<bool>("activation", {{"none", false}, {"silu", true}, {"swish", true}});
  const bool channels_last = node.Bool("channels_last", false);
  const int64_t dilation = node.Int("dilation", 1);
  if (dilation < 1) return Invalid("dilation must be positive, but is %d", dilation);
  if (HasRefusedInput(node)) return nullptr;
  const ValueInfo& weight = node.input(1);
  if (!weight.is_static() || weight.rank() != 3 || weight.size() == 0) {
    return Unsupported("weight must have a fixed shape [channels,1,k], but is %s",
                       weight.ToString());
  }
  const int64_t channels = weight.dim(0);
  const int64_t history = std::min(MultiplySizes(weight.dim(2) - 1, dilation), kMaxElements);

  FunctionBody body("(X, weight, bias, past_state) => (Y, present_state, state_update)");
  // A channels-last tensor is [batch, length, channels...], with any number of channel axes.
  const auto to_channels_first = [&](std::string_view to, std::string_view from) {
    if (!channels_last) return body.Add("%s = Identity(%s)", to, from);
    body.Add("flat_%s = Reshape(%s, flat_shape) %s = Transpose <perm = [0, 2, 1]> (flat_%s)", to,
             from, to, to);
  };
  const auto to_file_layout = [&](std::string_view to, std::string_view from) {
    if (!channels_last) return body.Add("%s = Identity(%s)", to, from);
    body.Add("flat_%s = Transpose <perm = [0, 2, 1]> (%s) %s = Reshape(flat_%s, file_shape)", from,
             from, to, from);
  };
  if (channels_last) {
    body.Ints("flat_shape", {0, 0, channels});
    body.Ints("two_kept", {0, 0});
    body.Add("channel_axes = Shape <start = 2> (X)");
    body.Add("file_shape = Concat <axis = 0> (two_kept, channel_axes)");
  }
  to_channels_first("x", "X");
  if (node.has_input(3) && history > 0) {
    to_channels_first("past", "past_state");
    // The Reshape refuses a state of another length.
    body.Ints("state_shape", {0, 0, history});
    body.Add("state = Reshape(past, state_shape) sequence = Concat <axis = 2> (state, x)");
  } else {
    body.Ints("pads", {0, 0, history, 0, 0, 0});
    body.Add("sequence = Pad(x, pads)");
  }
  body.Ints("state_start", {-history});
  body.Ints("state_end", {history > 0 ? std::numeric_limits<int64_t>::max() : 0});
  body.Ints("time_axis", {2});
  body.Add("present = Slice(sequence, state_start, state_end, time_axis)");
  body.Add("sums = Conv <group = %d, dilations = [%d]> (sequence, weight, bias) y = %s(sums)",
           channels, dilation, silu ? "Swish" : "Identity");
  to_file_layout("Y", "y");
  to_file_layout("present_state", "present");
  return std::move(body).Finish();
}

}  // namespace

void RegisterMicrosoftConvPoolOps(OperatorRegistry& ops) {
  const auto add = [&ops](std::string_view name, OperatorOr (*make)(NodeReader&),
                          int max_outputs = 1, std::string_view note = "") {
    ops.Add({.name = name,
             .domain = kMicrosoftDomain,
             .versions = {1},
             .types = {DType::kFloat32},
             .min_inputs = 2,
             .max_inputs = 4,
             .max_outputs = max_outputs,
             .make = make,
             .note = note});
  };
  add("NhwcFusedConv", MakeNhwcFusedConv);
  add("ConvTransposeWithDynamicPads", MakeConvTransposeWithDynamicPads);
  add("CausalConvWithState", MakeCausalConvWithState, 3,
      "One spatial axis, without state_window or the attributes that only CUDA has.");
  ops.Add({.name = "NhwcMaxPool",
           .domain = kMicrosoftDomain,
           .versions = {1},
           .types = {DType::kInt8, DType::kUint8},
           .make = MakeNhwcMaxPool});
}

}  // namespace onnxd
