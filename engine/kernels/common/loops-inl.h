// Loops over arrays of any length, a vector of floats at a time. Include it after
// hwy/foreach_target.h.
#include <cstddef>
#include <cstdint>

#if defined(ONNXD_KERNELS_LOOPS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ONNXD_KERNELS_LOOPS_INL_H_
#undef ONNXD_KERNELS_LOOPS_INL_H_
#else
#define ONNXD_KERNELS_LOOPS_INL_H_
#endif

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

// The `count` passed for a full vector. A final partial vector passes a size_t instead.
struct AllLanes {};

// Calls body(index, count) for each vector of floats in [0, size).
template <typename Body>
HWY_INLINE void ForVectors(int64_t size, const Body& body) {
  const int64_t lanes = hn::Lanes(hn::ScalableTag<float>());
  int64_t i = 0;
  for (; i + lanes <= size; i += lanes) body(i, AllLanes());
  if (i < size) body(i, static_cast<size_t>(size - i));
}

// Lanes past the count are zero.
template <class D>
HWY_INLINE hn::Vec<D> LoadSome(D d, const hn::TFromD<D>* from, AllLanes /*count*/) {
  return hn::LoadU(d, from);
}
template <class D>
HWY_INLINE hn::Vec<D> LoadSome(D d, const hn::TFromD<D>* from, size_t count) {
  return hn::LoadN(d, from, count);
}

template <class D>
HWY_INLINE void StoreSome(hn::Vec<D> v, D d, hn::TFromD<D>* to, AllLanes /*count*/) {
  hn::StoreU(v, d, to);
}
template <class D>
HWY_INLINE void StoreSome(hn::Vec<D> v, D d, hn::TFromD<D>* to, size_t count) {
  hn::StoreN(v, d, to, count);
}

// `v`, with `filler` in the lanes past the count.
template <class V>
HWY_INLINE V Padded(V v, AllLanes /*count*/, V /*filler*/) {
  return v;
}
template <class V>
HWY_INLINE V Padded(V v, size_t count, V filler) {
  return hn::IfThenElse(hn::FirstN(hn::DFromV<V>(), count), v, filler);
}

// The maximum, or NaN if either operand is NaN.
template <class V>
HWY_INLINE V MaxOrNan(V a, V b) {
  return hn::IfThenElse(hn::Or(hn::Gt(a, b), hn::IsNaN(a)), a, b);
}
template <class V>
HWY_INLINE V MinOrNan(V a, V b) {
  return hn::IfThenElse(hn::Or(hn::Lt(a, b), hn::IsNaN(a)), a, b);
}

}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
