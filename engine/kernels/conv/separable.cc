#include "engine/kernels/conv/separable.h"

#include <algorithm>
#include <cstring>

#include "engine/kernels/common/cache_size.h"
#include "engine/kernels/common/scratch.h"
#include "engine/kernels/common/tasks.h"
#include "engine/kernels/conv/band.h"
#include "engine/kernels/gemm/gemm.h"

namespace onnxd::simd {
namespace {

// Each image is partitioned into bands of output lines, and each band is processed in steps.
struct Plan {
  Plan(const SeparableConv& conv, const ConvShape& shape, int workers) {
    const WindowAxis& y = shape.axes[0];
    const WindowAxis& x = shape.axes[1];
    const double line_floats =
        static_cast<double>(conv.channels) * (static_cast<double>(y.stride) * x.input + x.output);
    // A step must have enough pixels to amortize reading the 1x1 weights.
    const auto cached = static_cast<int64_t>(CacheFloats() / (2 * line_floats));
    const int64_t most = std::max(cached, CeilDiv(16 * TileRows(), x.output));
    // The first stage is done twice for the lines that two bands share.
    const int64_t least =
        conv.expand.filter ? std::max<int64_t>(3 * (y.span() - y.stride) / 2, 3) : 3;
    const int64_t wanted = shape.batch % workers == 0 || shape.batch > 4 * workers ? 1 : workers;
    one_per_worker = y.output / wanted >= least || wanted == 1;
    bands = one_per_worker ? wanted : 1;
    const int64_t band_lines = CeilDiv(y.output, bands);
    step = one_per_worker ? CeilDiv(band_lines, CeilDiv(band_lines, most)) : band_lines;
    step_inputs = std::min(y.input, (step - 1) * y.stride + y.span());
  }

  // If false, each stage runs on a whole image, parallelized across the workers.
  bool one_per_worker;
  int64_t bands;
  int64_t step;
  int64_t step_inputs;
};

struct Scratch {
  Scratch(const SeparableConv& conv, const ConvShape& shape, const Plan& plan, std::byte* memory)
      : layout(memory) {
    const WindowAxis& x = shape.axes[1];
    if (conv.expand.filter) {
      expanded = layout.Take<float>(MultiplySizes(plan.step_inputs * x.input, conv.channels));
    }
    if (conv.project.filter) {
      filtered = layout.Take<float>(MultiplySizes(plan.step * x.output, conv.channels));
    }
  }

  ScratchLayout layout;
  float* expanded = nullptr;
  float* filtered = nullptr;
};

void RunPointwise(const SeparableConv::Stage& stage, int64_t pixels, const float* in,
                  const float* residual, float* out, Parallel& parallel) {
  if (pixels == 0) return;
  stage.filter->Run({pixels, {}}, {in, out, stage.bias, residual, stage.activation}, parallel);
}

void RunBand(const SeparableConv& conv, const ConvShape& shape, const ConvOperands& operands,
             const Plan& plan, int64_t task, const Scratch& scratch, Parallel& parallel) {
  const WindowAxis& y = shape.axes[0];
  const WindowAxis& x = shape.axes[1];
  const int64_t image = task / plan.bands;
  const int64_t band = task % plan.bands;
  const int64_t end = y.output * (band + 1) / plan.bands;
  const int64_t in_line = x.input * conv.in_channels;
  const int64_t wide_line = x.input * conv.channels;
  const float* in = operands.in + image * y.input * in_line;

  // The input lines that the expanded buffer holds.
  int64_t held_top = 0;
  int64_t held_bottom = 0;
  for (int64_t line = y.output * band / plan.bands; line < end; line += plan.step) {
    if (parallel.Interrupted()) return;
    const int64_t lines = std::min(plan.step, end - line);
    const auto [top, bottom, part] = Band(y, line, lines);
    const float* wide = in + top * in_line;
    if (conv.expand.filter) {
      const int64_t kept = std::max<int64_t>(held_bottom - top, 0);
      if (kept > 0) {
        std::memmove(scratch.expanded, scratch.expanded + (top - held_top) * wide_line,
                     kept * wide_line * sizeof(float));
      }
      RunPointwise(conv.expand, (bottom - top - kept) * x.input, in + (top + kept) * in_line,
                   nullptr, scratch.expanded + kept * wide_line, parallel);
      held_top = top;
      held_bottom = bottom;
      wide = scratch.expanded;
    }

    const int64_t at = (image * y.output + line) * x.output * conv.out_channels;
    float* filtered = conv.project.filter ? scratch.filtered : operands.out + at;
    conv.depthwise.filter->Run(
        {1, {part, x}}, {wide, filtered, conv.depthwise.bias, nullptr, conv.depthwise.activation},
        parallel);
    if (!conv.project.filter) continue;
    RunPointwise(conv.project, lines * x.output, filtered,
                 operands.residual ? operands.residual + at : nullptr, operands.out + at, parallel);
  }
}

}  // namespace

int64_t SeparableConv::ScratchBytes(const ConvShape& shape, int workers) const {
  const Plan plan(*this, shape, workers);
  return PartsScratchBytes(workers, shape.batch * plan.bands, plan.one_per_worker,
                           Scratch(*this, shape, plan, nullptr).layout.bytes());
}

void SeparableConv::Run(const ConvShape& shape, const ConvOperands& operands,
                        Parallel& parallel) const {
  const Plan plan(*this, shape, parallel.workers());
  RunParts(parallel, shape.batch * plan.bands, plan.one_per_worker, operands.scratch,
           Scratch(*this, shape, plan, nullptr).layout.bytes(),
           [&](int64_t task, std::byte* memory, Parallel& within) {
             RunBand(*this, shape, operands, plan, task, Scratch(*this, shape, plan, memory),
                     within);
           });
}

}  // namespace onnxd::simd
