// Packs a whole int8 B, panel by panel (see pack.cc), and puts it in the shared weight store.
#include <algorithm>
#include <limits>
#include <vector>

#include "engine/base/status.h"
#include "engine/kernels/gemm/partition.h"
#include "engine/kernels/int8/gemm.h"
#include "engine/kernels/int8/tile.h"
#include "engine/weights/packing_scope.h"

namespace onnxd::simd {
namespace {

// The minimum number of bytes of B per thread.
constexpr int64_t kMinThreadBytes = 64 << 10;

// Copies each panel's quads, which take `quad_bytes` each in `sparse`, to lie one after another.
absl::StatusOr<SharedWeights> CloseGaps(const Buffer& sparse, int64_t quad_bytes,
                                        const std::vector<PackedInt8::Panel>& panels) {
  int64_t quads = 0;
  for (const PackedInt8::Panel& panel : panels) quads += panel.quads();
  if (quads * quad_bytes == sparse.size()) return ShareWeights(sparse);
  ASSIGN_OR_RETURN(const Buffer dense, Buffer::Allocate(quads * quad_bytes));
  std::byte* to = dense.data();
  for (const PackedInt8::Panel& panel : panels) {
    to = std::copy_n(sparse.data() + panel.first * quad_bytes, panel.quads() * quad_bytes, to);
  }
  return ShareWeights(dense);
}

absl::StatusOr<SharedWeights> PlacesOfQuads(const PackedInt8& b) {
  const int64_t quads = CeilDiv(b.k, 4);
  ASSIGN_OR_RETURN(const Buffer places,
                   Buffer::Allocate(std::ssize(b.panels) * quads * sizeof(uint32_t)));
  for (const PackedInt8::Panel& panel : b.panels) {
    const uint32_t* rows = b.quad_rows.data<uint32_t>() + panel.first;
    for (uint32_t i = 0; i < quads; ++i) places.data<uint32_t>()[panel.first + rows[i] / 4] = i;
  }
  return ShareWeights(places);
}

absl::StatusOr<PackedInt8> PackQuads(const Int8Matrix& b, Int8Spread a, Int8Method method,
                                     bool widened) {
  const int64_t width = Int8PanelWidth();
  const GemmAxis columns = {b.columns, width};
  const int64_t quad_bytes = 4 * width;
  const bool splits_a = method == Int8Method::kPairs && a == Int8Spread::kMostlySmall && !widened;
  const bool splits_b = method == Int8Method::kPairs && !splits_a && !widened;
  const int64_t max_panel_quads = (splits_b ? 2 : 1) * CeilDiv(b.k, 4);
  const int64_t max_quads = max_panel_quads * columns.units();
  ASSIGN_OR_RETURN(const Buffer weights, Buffer::Allocate(max_quads * quad_bytes));
  ASSIGN_OR_RETURN(const Buffer quad_rows, Buffer::Allocate(max_quads * sizeof(uint32_t)));
  ASSIGN_OR_RETURN(const Reservation tables, Reservation::Make(b.columns * 8));
  PackedInt8 packed = {.k = b.k,
                       .columns = b.columns,
                       .was_signed = b.is_signed,
                       .method = method,
                       .splits_a = splits_a,
                       .widened = widened};
  packed.column_sums.resize(RoundUp(b.columns, width));
  packed.panels.resize(columns.units());

  // A panel's length is not known before it is packed. So each thread writes its panels densely
  // from their worst-case start offset, and the unused pages are never
  // touched.
  Parallel& threads = PackingScope::Threads();
  const int64_t parts =
      std::clamp<int64_t>(b.k * b.columns / kMinThreadBytes, 1, threads.workers());
  threads.For(parts, [&](int64_t part, int) {
    const int64_t begin = columns.Start(part, parts);
    const int64_t end = columns.Start(part + 1, parts);
    int64_t next = begin / width * max_panel_quads;
    for (int64_t column = begin; column < end; column += width) {
      PackedInt8::Panel& panel = packed.panels[column / width];
      panel = PackInt8Panel(b, a, method, widened, column, next, weights.data<int8_t>(),
                            quad_rows.data<uint32_t>(), &packed.column_sums[column]);
      next += panel.quads();
    }
  });
  ASSIGN_OR_RETURN(packed.weights, CloseGaps(weights, quad_bytes, packed.panels));
  ASSIGN_OR_RETURN(packed.quad_rows, CloseGaps(quad_rows, sizeof(uint32_t), packed.panels));
  int64_t quads = 0;
  for (PackedInt8::Panel& panel : packed.panels) {
    panel.first = quads;
    quads += panel.quads();
  }
  if (splits_a) {
    ASSIGN_OR_RETURN(packed.quad_places, PlacesOfQuads(packed));
  }
  return packed;
}

absl::StatusOr<PackedInt8> PackFastest(const Int8Matrix& b, Int8Spread a, Int8Method method) {
  // Splitting off A's high bits costs more than it saves if few columns share that work.
  const bool is_narrow = a == Int8Spread::kMostlySmall && b.columns <= 32 && b.k <= 1024;
  if (method != Int8Method::kPairs || is_narrow) {
    return PackQuads(b, a, method, method == Int8Method::kPairs);
  }
  {
    ASSIGN_OR_RETURN(PackedInt8 packed, PackQuads(b, a, method, false));
    // Widening is faster once a third of the quads are split.
    int64_t quads = 0;
    for (const PackedInt8::Panel& panel : packed.panels) quads += panel.quads();
    if (3 * quads <= 4 * CeilDiv(b.k, 4) * std::ssize(packed.panels)) return packed;
  }
  return PackQuads(b, a, method, true);
}

}  // namespace

absl::StatusOr<PackedInt8> PackedInt8::Pack(const Int8Matrix& b, Int8Spread a, Int8Method method) {
  if (b.k > std::numeric_limits<int32_t>::max()) {
    return Unsupported("an int8 matmul may sum up to 2^31 terms, but this one sums %d", b.k);
  }
  return PackingScope::PackOnce<PackedInt8>(
      b.data,
      {b.is_signed ? 1 : 0, b.k, b.columns, b.k_stride, b.column_stride, static_cast<int64_t>(a),
       static_cast<int64_t>(method)},
      [&] { return PackFastest(b, a, method); });
}

absl::StatusOr<PackedInt8> PackedInt8::PackDepthwise(const Int8Matrix& b) {
  PackedInt8 packed = {
      .k = b.k, .columns = b.columns, .was_signed = b.is_signed, .depthwise = true};
  const int64_t stride = RoundUp(b.columns, kInt8StripColumns);
  ASSIGN_OR_RETURN(const Buffer buffer, Buffer::Allocate(b.k * stride * sizeof(int32_t)));
  packed.column_sums.resize(b.columns);
  auto* weights = buffer.data<int32_t>();
  std::fill_n(weights, b.k * stride, 0);
  for (int64_t k = 0; k < b.k; ++k) {
    for (int64_t n = 0; n < b.columns; ++n) {
      weights[k * stride + n] = b.SignedAt(k, n);
      packed.column_sums[n] += static_cast<uint32_t>(weights[k * stride + n]);
    }
  }
  packed.weights = ShareWeights(buffer);
  return packed;
}

}  // namespace onnxd::simd
