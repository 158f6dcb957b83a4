// These loops fill the core's issue slots, and with AVX2 its registers too. They are in assembly
// because any copy or spill that a compiler adds makes them slower than the dense kernel.
#include "engine/kernels/gemm/paired_tile.h"

#if defined(__x86_64__)

namespace onnxd::simd {
namespace {

// clang-format off

// Repeats `text` for each row \r of the tile. That row's sums are in registers \r and 1\r.
#define ONNXD_EACH_ROW(text) \
  ".irp r,0,1,2,3,4,5,6,7\n" ".if \\r < %c[rows]\n" text ".endif\n" ".endr\n"

// Adds the plain terms in the last third of `a` and `b`, by way of three spare registers.
#define ONNXD_PLAIN_TERMS(vector, left, right, value)                     \
  "vmovups (%[b],%[b_third],2), %%" left "\n"                             \
  "vmovups %c[bytes](%[b],%[b_third],2), %%" right "\n"                   \
  ONNXD_EACH_ROW(                                                         \
      "vbroadcastss \\r*%c[stride](%[a],%[a_third],2), %%" value "\n"     \
      "vfmadd231ps %%" left ", %%" value ", %%" vector "\\r\n"            \
      "vfmadd231ps %%" right ", %%" value ", %%" vector "1\\r\n")

// A whole kernel. `step` adds one term from each third of K, and `plain_step` adds one of the terms
// that are left over. The other arguments are the vector registers beyond the first 16.
#define ONNXD_PAIRED_TILE(vector, vector_bytes, step, plain_step, ...)                          \
  const float* a = tile.a;                                                                      \
  const float* b = tile.b;                                                                      \
  const char* fetch = tile.fetch;                                                               \
  const int64_t third = tile.k / 3;                                                             \
  asm volatile(                                                                                 \
      ONNXD_EACH_ROW("vxorps %%" vector "\\r, %%" vector "\\r, %%" vector "\\r\n"               \
                     "vmovaps %%" vector "\\r, %%" vector "1\\r\n")                             \
      ".p2align 6\n"                                                                            \
      "1:\n"                                                                                    \
      "prefetcht1 (%[fetch])\n"                                                                 \
      "prefetcht1 (%[fetch],%[stream])\n"                                                       \
      "prefetcht1 (%[fetch],%[stream],2)\n"                                                     \
      "add %[fetch_step], %[fetch]\n"                                                           \
      step                                                                                      \
      "add $4, %[a]\n"                                                                          \
      "add $2*%c[bytes], %[b]\n"                                                                \
      "cmp %[steps_end], %[a]\n"                                                                \
      "jb 1b\n"                                                                                 \
      "jmp 3f\n"                                                                                \
      "2:\n"                                                                                    \
      plain_step                                                                                \
      "add $4, %[a]\n"                                                                          \
      "add $2*%c[bytes], %[b]\n"                                                                \
      "3:\n"                                                                                    \
      "cmp %[end], %[a]\n"                                                                      \
      "jb 2b\n"                                                                                 \
      ONNXD_EACH_ROW("vmovups %%" vector "\\r, 2*\\r*%c[bytes](%[sums])\n"                      \
                     "vmovups %%" vector "1\\r, %c[bytes]+2*\\r*%c[bytes](%[sums])\n")          \
      : [a] "+&r"(a), [b] "+&r"(b), [fetch] "+&r"(fetch)                                        \
      : [a_third] "r"(third * 4), [b_third] "r"(third * 2 * (vector_bytes)),                    \
        [steps_end] "r"(a + third), [end] "r"(a + tile.k - 2 * third), [sums] "r"(tile.sums),   \
        [stream] "r"(tile.stream_bytes), [fetch_step] "r"(tile.fetch_step), [rows] "i"(kRows),  \
        [stride] "i"(kPairedRowStride * 4), [bytes] "i"(vector_bytes)                           \
      : "memory", "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", \
        "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15"                            \
        __VA_OPT__(,) __VA_ARGS__)

// The plain terms go between the pairs, which keeps both kinds of unit busy.
template <int kRows>
__attribute__((target("avx512f,avx512dq"))) void PairedTileAvx512(const PairedTile& tile) {
  ONNXD_PAIRED_TILE("zmm", 64,
      "vmovups (%[b]), %%zmm20\n"
      "vmovups (%[b],%[b_third]), %%zmm22\n"
      "vmovups 64(%[b]), %%zmm21\n"
      "vmovups 64(%[b],%[b_third]), %%zmm23\n"
      "vmovups (%[b],%[b_third],2), %%zmm24\n"
      "vmovups 64(%[b],%[b_third],2), %%zmm25\n"
      ONNXD_EACH_ROW(
          "vbroadcastss \\r*%c[stride](%[a]), %%zmm26\n"
          "vbroadcastss \\r*%c[stride](%[a],%[a_third]), %%zmm27\n"
          "vbroadcastss \\r*%c[stride](%[a],%[a_third],2), %%zmm28\n"
          "vaddps %%zmm22, %%zmm26, %%zmm8\n"
          "vaddps %%zmm20, %%zmm27, %%zmm9\n"
          "vfmadd231ps %%zmm24, %%zmm28, %%zmm\\r\n"
          "vfmadd231ps %%zmm8, %%zmm9, %%zmm\\r\n"
          "vaddps %%zmm23, %%zmm26, %%zmm26\n"
          "vaddps %%zmm21, %%zmm27, %%zmm27\n"
          "vfmadd231ps %%zmm25, %%zmm28, %%zmm1\\r\n"
          "vfmadd231ps %%zmm26, %%zmm27, %%zmm1\\r\n"),
      ONNXD_PLAIN_TERMS("zmm", "zmm24", "zmm25", "zmm28"),
      "xmm16", "xmm17", "xmm20", "xmm21", "xmm22", "xmm23", "xmm24", "xmm25", "xmm26", "xmm27",
      "xmm28");
}

// Four rows have too few sums to hide the latency of an FMA. To free two registers for a fifth row,
// the right vector's factors are made from the left one's, by adding the difference of the weights.
template <int kRows>
__attribute__((target("avx2,fma"))) void PairedTileAvx2(const PairedTile& tile) {
  ONNXD_PAIRED_TILE("ymm", 32,
      "vmovups (%[b]), %%ymm5\n"
      "vmovups (%[b],%[b_third]), %%ymm7\n"
      "vmovups 32(%[b]), %%ymm6\n"
      "vmovups 32(%[b],%[b_third]), %%ymm8\n"
      "vsubps %%ymm5, %%ymm6, %%ymm6\n"
      "vsubps %%ymm7, %%ymm8, %%ymm8\n"
      ONNXD_EACH_ROW(
          "vbroadcastss \\r*%c[stride](%[a]), %%ymm9\n"
          "vbroadcastss \\r*%c[stride](%[a],%[a_third]), %%ymm15\n"
          "vaddps %%ymm7, %%ymm9, %%ymm9\n"
          "vaddps %%ymm5, %%ymm15, %%ymm15\n"
          "vfmadd231ps %%ymm9, %%ymm15, %%ymm\\r\n"
          "vaddps %%ymm8, %%ymm9, %%ymm9\n"
          "vaddps %%ymm6, %%ymm15, %%ymm15\n"
          "vfmadd231ps %%ymm9, %%ymm15, %%ymm1\\r\n")
      ONNXD_PLAIN_TERMS("ymm", "ymm5", "ymm6", "ymm9"),
      ONNXD_PLAIN_TERMS("ymm", "ymm5", "ymm6", "ymm9"));
}

#undef ONNXD_PAIRED_TILE
#undef ONNXD_PLAIN_TERMS
#undef ONNXD_EACH_ROW

// clang-format on

}  // namespace

const std::array<PairedKernel, 5> kPairedKernelsAvx2 = {
    PairedTileAvx2<1>, PairedTileAvx2<2>, PairedTileAvx2<3>, PairedTileAvx2<4>, PairedTileAvx2<5>};

const std::array<PairedKernel, 8> kPairedKernelsAvx512 = {
    PairedTileAvx512<1>, PairedTileAvx512<2>, PairedTileAvx512<3>, PairedTileAvx512<4>,
    PairedTileAvx512<5>, PairedTileAvx512<6>, PairedTileAvx512<7>, PairedTileAvx512<8>};

}  // namespace onnxd::simd

#endif
