// For micro-kernels, whose arrays of vectors must stay in registers.
#pragma once

// Put this before a loop to unroll it.
#define ONNXD_UNROLLED _Pragma("GCC unroll 32")
#define ONNXD_ROLLED _Pragma("GCC unroll 1")

// With only 16 registers, GCC shuffles and spills a Highway vector, or loads it once for each use,
// unless it is pinned to a register.
#if defined(__x86_64__)
#define ONNXD_KEEP_IN_REGISTER(vector) asm volatile("" : "+v"((vector).raw))
#else
#define ONNXD_KEEP_IN_REGISTER(vector) static_cast<void>(vector)
#endif
