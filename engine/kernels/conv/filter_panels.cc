#include "engine/kernels/conv/filter_panels.h"

#include <algorithm>

#include "engine/base/status.h"
#include "engine/kernels/gemm/gemm.h"
#include "engine/weights/packing_scope.h"

namespace onnxd::simd {

absl::Status ForEachFilterPanel(const ConvWeights& weights,
                                absl::FunctionRef<void(int64_t, int64_t, const float*)> body) {
  const int64_t width = PanelWidth();
  const int64_t k = weights.inputs * weights.taps;
  if (k == 0) return absl::OkStatus();
  const int64_t group_panels = CeilDiv(weights.outputs, width);
  const int64_t panels = weights.groups * group_panels;
  const int64_t panel_floats = PackedSize(k, width);
  // With several panels for each thread, their scratch memory is small beside the weights.
  const int64_t grain = std::max<int64_t>(CeilDiv(1 << 14, panel_floats), 4);
  Parallel& threads = PackingScope::Threads();
  const int workers = Parallel::WorkersFor(threads.workers(), panels, grain);
  ASSIGN_OR_RETURN(const Buffer scratch, Buffer::Allocate(workers * panel_floats * sizeof(float)));
  threads.ForRanges(panels, grain, [&](int64_t begin, int64_t end, int worker) {
    for (int64_t panel = begin; panel < end; ++panel) {
      const int64_t group = panel / group_panels;
      const int64_t first = panel % group_panels * width;
      const MatrixB matrix = {weights.data + (group * weights.outputs + first) * k, k,
                              std::min(width, weights.outputs - first), 1, k};
      body(group, first, PackB(matrix, scratch.data<float>() + worker * panel_floats).data);
    }
  });
  return PackingScope::CheckInterrupt();
}

}  // namespace onnxd::simd
