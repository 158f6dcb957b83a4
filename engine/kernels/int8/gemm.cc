#include "engine/kernels/int8/gemm.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "engine/base/status.h"
#include "engine/kernels/common/cache_size.h"
#include "engine/kernels/int8/tile.h"

namespace onnxd::simd {
namespace {

constexpr int64_t kProductsPerTask = 400'000;
constexpr int64_t kProductsBetweenChecks = 100'000'000;

absl::StatusOr<Buffer> Shrunk(const Buffer& buffer, int64_t bytes) {
  if (bytes == buffer.size()) return buffer;
  ASSIGN_OR_RETURN(Buffer copy, Buffer::Allocate(bytes));
  std::copy_n(buffer.data(), bytes, copy.data());
  return copy;
}

// An odd number of cache lines, so that the rows of a block do not compete for the same sets.
int64_t StagedStride(int64_t a_width) {
  return (CeilDiv(a_width + kInt8StripColumns, kAlignment) | 1) * kAlignment;
}

// A block of A takes up to half of the second-level cache.
int64_t MostBlockRows(int64_t a_width) {
  const int64_t fitting = CacheFloats() * int64_t{sizeof(float)} / 2 / StagedStride(a_width);
  return std::clamp(fitting / kInt8TileRows * kInt8TileRows, kInt8TileRows, kInt8MaxBlockRows);
}

// One worker's copy of a block's rows, and then room for their high bits.
int64_t StagedBytes(int64_t a_width) { return MostBlockRows(a_width) * StagedStride(a_width); }
int64_t WorkerBytes(int64_t a_width) { return StagedBytes(a_width) * (1 + sizeof(HighBits) / 4); }
int64_t TermBytes(int64_t columns) { return (4 * 4 + 1) * RoundUp(columns, kInt8StripColumns); }

template <typename T, typename To, typename Function>
void FillColumns(PerColumn<T> from, T otherwise, int64_t columns, To* to, Function function) {
  if (from.varies) {
    std::transform(from.data, from.data + columns, to, function);
  } else {
    std::fill_n(to, columns, function(from.data == nullptr ? otherwise : *from.data));
  }
  std::fill(to + columns, to + RoundUp(columns, kInt8StripColumns), To{0});
}

ColumnTerms ComputeTerms(const Int8GemmArgs& args, std::byte* memory) {
  const PackedInt8& b = *args.b;
  const Int8Epilogue& epilogue = args.epilogue;
  const int64_t columns = b.columns;
  const int64_t padded = RoundUp(columns, kInt8StripColumns);
  auto* ints = reinterpret_cast<int32_t*>(memory);
  auto* floats = reinterpret_cast<float*>(ints + 2 * padded);
  auto* padding = reinterpret_cast<uint8_t*>(floats + 2 * padded);
  ColumnTerms terms = {ints, ints + padded, floats, floats + padded, padding};
  if (b.depthwise) std::fill_n(padding, columns, args.a_quantization.zero_point);

  const uint8_t flip = b.was_signed ? 0 : 0x80;
  FillColumns<uint8_t>(args.b_zeros, 0, columns, terms.b_zeros,
                       [flip](uint8_t zero) { return static_cast<int8_t>(zero ^ flip); });
  FillColumns(epilogue.int_bias, 0, columns, terms.offsets, std::identity());
  // sum((a - za) * (b - zb)) = sum(a * b) - zb * sum(a) - za * (sum(b) - depth * zb)
  const uint32_t a_zero = args.a_quantization.unsigned_zero();
  const uint32_t depth = b.depth;
  const int32_t* sums = b.column_sums.data();
  int32_t any_zero = 0;
  for (int64_t n = 0; n < columns; ++n) {
    terms.offsets[n] -= a_zero * (sums[n] - depth * terms.b_zeros[n]);
    any_zero |= terms.b_zeros[n];
  }
  if (any_zero == 0) terms.b_zeros = nullptr;

  const float a_scale = args.a_quantization.scale;
  const float step = epilogue.type == DType::kFloat32 ? 1
                     : epilogue.addend != nullptr     ? epilogue.product.scale
                                                      : epilogue.output.scale;
  FillColumns(epilogue.b_scales, 1.0f, columns, terms.scales,
              [=](float b_scale) { return a_scale * b_scale / step; });
  FillColumns(epilogue.bias, 0.0f, columns, terms.biases, [=](float bias) { return bias / step; });
  return terms;
}

void StageTaps(Int8Block& block, uint8_t* staging) {
  auto* taps = reinterpret_cast<const uint8_t**>(staging);
  const int64_t stride = RoundUp(block.rows, kInt8TileRows);
  std::fill_n(taps, block.args.b->depth * stride, block.terms.padding);
  block.args.locate(block.first_row, block.rows, taps, stride);
  block.taps = taps;
}

// Points the block at its rows of A, which are copied unless the kernel can read them in place.
void StageRows(Int8Block& block, uint8_t* staging) {
  const Int8GemmArgs& args = block.args;
  const int64_t width = args.b->a_width();
  const int64_t stride = StagedStride(width);
  const uint8_t flip = args.a_quantization.flip();
  if (args.gather) args.gather(block.first_row, block.rows, staging, stride);
  block.a = args.gather ? staging : args.a + block.first_row * args.a_stride;
  block.a_stride = args.gather ? stride : args.a_stride;
  const bool has_slack = args.gather || width % 4 == 0;
  if (args.b->splits_a) {
    auto* found = reinterpret_cast<HighBits*>(staging + StagedBytes(width));
    block.high_bits = {found, found + SplitHighBits(block, width, flip, staging, stride, found)};
  } else if (flip == 0 && has_slack) {
    return;
  } else {
    for (int64_t r = 0; r < block.rows; ++r) {
      const uint8_t* row = block.a + r * block.a_stride;
      std::transform(row, row + width, staging + r * stride, [=](uint8_t x) { return x ^ flip; });
    }
  }
  block.a = staging;
  block.a_stride = stride;
}

absl::StatusOr<Buffer> PlacesOfQuads(const PackedInt8& b) {
  ASSIGN_OR_RETURN(Buffer places, Buffer::Allocate(b.quad_rows.size()));
  for (const PackedInt8::Panel& panel : b.panels) {
    const uint32_t* rows = b.quad_rows.data<uint32_t>() + panel.first;
    for (uint32_t i = 0; i < CeilDiv(b.depth, 4); ++i) {
      places.data<uint32_t>()[panel.first + rows[i] / 4] = i;
    }
  }
  return places;
}

}  // namespace

absl::StatusOr<PackedInt8> PackedInt8::Pack(const Int8Matrix& b, ByteSpread a, Int8Method method) {
  if (b.depth > std::numeric_limits<int32_t>::max()) {
    return Unsupported("an 8-bit product may sum up to 2^31 terms, but this one sums %d", b.depth);
  }
  const int64_t width = Int8PanelWidth();
  const int64_t quad_bytes = 4 * width;
  const bool splits_a = method == Int8Method::kPairs && a == ByteSpread::kMostlySmall;
  const bool splits_b = method == Int8Method::kPairs && !splits_a;
  const int64_t most_quads = (splits_b ? 2 : 1) * CeilDiv(b.depth, 4) * CeilDiv(b.columns, width);
  ASSIGN_OR_RETURN(const Buffer weights, Buffer::Allocate(most_quads * quad_bytes));
  ASSIGN_OR_RETURN(const Buffer quad_rows, Buffer::Allocate(most_quads * sizeof(uint32_t)));
  ASSIGN_OR_RETURN(const Reservation tables, Reservation::Make(b.columns * 8));
  PackedInt8 packed = {.depth = b.depth,
                       .columns = b.columns,
                       .was_signed = b.is_signed,
                       .method = method,
                       .splits_a = splits_a};
  packed.column_sums.resize(RoundUp(b.columns, width));
  int64_t quads = 0;
  for (int64_t column = 0; column < b.columns; column += width) {
    const Panel panel = PackInt8Panel(b, a, method, column, quads, weights.data<int8_t>(),
                                      quad_rows.data<uint32_t>(), &packed.column_sums[column]);
    packed.panels.push_back(panel);
    quads += panel.quads();
  }
  ASSIGN_OR_RETURN(packed.weights, Shrunk(weights, quads * quad_bytes));
  ASSIGN_OR_RETURN(packed.quad_rows, Shrunk(quad_rows, quads * sizeof(uint32_t)));
  if (splits_a) {
    ASSIGN_OR_RETURN(packed.quad_places, PlacesOfQuads(packed));
  }
  return packed;
}

absl::StatusOr<PackedInt8> PackedInt8::PackDepthwise(const Int8Matrix& b) {
  PackedInt8 packed = {
      .depth = b.depth, .columns = b.columns, .was_signed = b.is_signed, .depthwise = true};
  const int64_t stride = RoundUp(b.columns, kInt8StripColumns);
  ASSIGN_OR_RETURN(packed.weights, Buffer::Allocate(b.depth * stride * sizeof(int32_t)));
  packed.column_sums.resize(b.columns);
  auto* weights = packed.weights.data<int32_t>();
  std::fill_n(weights, b.depth * stride, 0);
  for (int64_t k = 0; k < b.depth; ++k) {
    for (int64_t n = 0; n < b.columns; ++n) {
      const uint8_t byte = b.data[k * b.depth_stride + n * b.column_stride];
      weights[k * stride + n] = b.is_signed ? static_cast<int8_t>(byte) : byte - 128;
      packed.column_sums[n] += static_cast<uint32_t>(weights[k * stride + n]);
    }
  }
  return packed;
}

int64_t Int8GemmScratchBytes(int64_t a_width, int64_t columns, int workers) {
  return TermBytes(columns) + workers * WorkerBytes(a_width);
}

void Int8Gemm(const Int8GemmArgs& args, std::byte* scratch, Parallel& parallel) {
  const PackedInt8& b = *args.b;
  if (args.rows == 0 || b.columns == 0) return;
  const ColumnTerms terms = ComputeTerms(args, scratch);
  auto* staging = reinterpret_cast<uint8_t*>(scratch + TermBytes(b.columns));

  // Rows are cut into blocks. When those are too few to share out evenly, so are the columns.
  const int64_t tiles = CeilDiv(args.rows, kInt8TileRows);
  const int64_t strips = CeilDiv(b.columns, kInt8StripColumns);
  const double products = static_cast<double>(args.rows) * b.columns * (b.depth + 32);
  const auto workers =
      static_cast<int64_t>(std::clamp<double>(products / kProductsPerTask, 1, parallel.workers()));
  int64_t row_parts = CeilDiv(args.rows, MostBlockRows(b.a_width()));
  int64_t column_parts = 1;
  if (row_parts < workers && strips >= workers) {
    column_parts = workers;
  } else {
    row_parts = std::min(tiles, RoundUp(row_parts, workers));
  }
  const int64_t tasks = row_parts * column_parts;

  const auto multiply = [&](int64_t task, int worker) {
    if (products > kProductsBetweenChecks && parallel.Interrupted()) return;
    const int64_t row_part = task / column_parts;
    const int64_t column_part = task % column_parts;
    const auto row = [&](int64_t part) {
      const int64_t tile = tiles / row_parts * part + std::min(part, tiles % row_parts);
      return std::min(args.rows, tile * kInt8TileRows);
    };
    const auto column = [&](int64_t part) {
      return std::min(b.columns, strips * part / column_parts * kInt8StripColumns);
    };
    Int8Block block = {.args = args,
                       .terms = terms,
                       .first_row = row(row_part),
                       .rows = row(row_part + 1) - row(row_part),
                       .first_column = column(column_part),
                       .columns = column(column_part + 1) - column(column_part)};
    (b.depthwise ? StageTaps : StageRows)(block, staging + worker * WorkerBytes(b.a_width()));
    MultiplyInt8Block(block);
  };
  if (workers == 1) {
    Serial().For(tasks, multiply);
  } else {
    parallel.For(tasks, multiply);
  }
}

}  // namespace onnxd::simd
