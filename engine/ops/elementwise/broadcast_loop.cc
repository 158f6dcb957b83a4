#include "engine/ops/elementwise/broadcast_loop.h"

#include <algorithm>

#include "engine/base/status.h"
#include "engine/kernels/common/tasks.h"
#include "engine/ops/common/numbers.h"

namespace onnxd {

Shape BroadcastStrides(Dims shape, int rank) {
  Shape strides(rank, 0);
  int64_t stride = 1;
  for (size_t back = 1; back <= shape.size(); ++back) {
    const int64_t size = shape[shape.size() - back];
    if (size != 1) strides[rank - back] = stride;
    stride *= size;
  }
  return strides;
}

absl::Status CheckBroadcastsTo(std::string_view name, Dims shape, Dims target) {
  const auto fits = [](int64_t size, int64_t wanted) {
    return size == 1 || !SurelyDiffer(size, wanted);
  };
  if (shape.size() <= target.size() && std::ranges::equal(shape, target.last(shape.size()), fits)) {
    return absl::OkStatus();
  }
  return Invalid("%s must broadcast to %s, but its shape is %s", name, ShapeString(target),
                 ShapeString(shape));
}

BroadcastLoop::BroadcastLoop(const Array& output, std::initializer_list<Array> operands)
    : output_width_(ElementSize(output.dtype)), size_(ElementCount(output.shape)) {
  const int rank = static_cast<int>(output.shape.size());
  std::array<Shape, 3> strides;
  for (size_t i = 0; i < operands.size(); ++i) {
    widths_[i] = ElementSize(operands.begin()[i].dtype);
    strides[i] = BroadcastStrides(operands.begin()[i].shape, rank);
  }
  for (int axis = rank - 1; axis >= 0; --axis) {
    if (output.shape[axis] == 1) continue;
    Axis next = {output.shape[axis]};
    bool continues = !axes_.empty();
    for (size_t i = 0; i < operands.size(); ++i) {
      next.strides[i] = strides[i][axis];
      continues = continues && next.strides[i] == axes_.back().strides[i] * axes_.back().size;
    }
    if (continues) {
      axes_.back().size *= next.size;
    } else {
      axes_.push_back(next);
    }
  }
  if (axes_.size() < 2) axes_.resize(2);
}

void BroadcastLoop::RunRange(const std::array<const void*, 3>& operands, void* output,
                             int64_t begin, int64_t end, Body body) const {
  const Axis& columns = axes_[0];
  const Axis& rows = axes_[1];
  while (begin < end) {
    std::array<int64_t, 3> offsets = {};
    int64_t rest = begin;
    for (size_t axis = 0; rest > 0; rest /= axes_[axis++].size) {
      for (int i = 0; i < 3; ++i) offsets[i] += rest % axes_[axis].size * axes_[axis].strides[i];
    }
    // A block is either whole rows, up to the end of their plane, or part of one row.
    simd::ElementBlock block;
    block.columns = std::min(columns.size - begin % columns.size, end - begin);
    block.rows =
        block.columns < columns.size
            ? 1
            : std::min(rows.size - begin / columns.size % rows.size, (end - begin) / columns.size);
    block.out = static_cast<std::byte*>(output) + begin * output_width_;
    for (int i = 0; i < 3; ++i) {
      block.in[i] = {static_cast<const std::byte*>(operands[i]) + offsets[i] * widths_[i],
                     rows.strides[i], columns.strides[i]};
    }
    body(block);
    begin += block.rows * block.columns;
  }
}

void BroadcastLoop::Run(const std::array<const void*, 3>& operands, void* output,
                        Parallel& parallel, Body body) const {
  simd::ForShares(parallel, size_, kElementGrain, [&](int64_t begin, int64_t end, int) {
    RunRange(operands, output, begin, end, body);
  });
}

void BroadcastLoop::Run(simd::BinaryKind kind, const float* a, const float* b, float* output,
                        Parallel& parallel) const {
  Run({a, b}, output, parallel,
      [kind](const simd::ElementBlock& block) { simd::Binary(kind, block); });
}

}  // namespace onnxd
