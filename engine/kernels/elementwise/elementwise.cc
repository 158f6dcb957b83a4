#include "engine/kernels/elementwise/elementwise.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/elementwise/elementwise.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "engine/kernels/common/loops-inl.h"
#include "engine/kernels/elementwise/activation-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace {

using D = hn::ScalableTag<float>;
using V = hn::Vec<D>;
constexpr int64_t kLanes = hn::MaxLanes(D());

// One row of an operand. A broadcast element is read from a buffer holding one vector of copies, so
// that a single loop with no branches serves every kind of broadcasting.
template <typename T>
class RowReader {
 public:
  HWY_INLINE RowReader(const ElementBlock& block, int operand, int64_t row)
      : data_(block.row_of<T>(operand, row)), step_(block.in[operand].step) {
    if (step_ != 0) return;
    hn::Store(hn::Set(d_, *data_), d_, copies_);
    data_ = copies_;
  }

  template <typename Count>
  HWY_INLINE auto Load(int64_t column, Count count) const {
    return LoadSome(d_, data_ + column * step_, count);
  }

 private:
  static constexpr hn::Rebind<T, D> d_{};
  HWY_ALIGN T copies_[kLanes];
  const T* data_;
  int64_t step_;
};

template <BinaryKind kKind>
HWY_INLINE V Combine(V a, V b) {
  using enum BinaryKind;
  if constexpr (kKind == kAdd) return hn::Add(a, b);
  if constexpr (kKind == kSub) return hn::Sub(a, b);
  if constexpr (kKind == kMul) return hn::Mul(a, b);
  if constexpr (kKind == kDiv) return hn::Div(a, b);
  if constexpr (kKind == kMin) return MinOrNan(a, b);
  if constexpr (kKind == kMax) return MaxOrNan(a, b);
  return hn::IfThenElse(hn::Lt(a, hn::Zero(D())), hn::Mul(a, b), a);
}

template <BinaryKind kKind>
void BinaryRows(const ElementBlock& block) {
  for (int64_t row = 0; row < block.rows; ++row) {
    const RowReader<float> a(block, 0, row);
    const RowReader<float> b(block, 1, row);
    float* out = block.out_row<float>(row);
    ForVectors(block.columns, [&](int64_t i, auto count) HWY_ATTR {
      StoreSome(Combine<kKind>(a.Load(i, count), b.Load(i, count)), D(), out + i, count);
    });
  }
}

void BinaryOnTarget(BinaryKind kind, const ElementBlock& block) {
  using enum BinaryKind;
  // In the order of BinaryKind.
  static constexpr decltype(&BinaryRows<kAdd>) kLoops[] = {
      BinaryRows<kAdd>, BinaryRows<kSub>, BinaryRows<kMul>,  BinaryRows<kDiv>,
      BinaryRows<kMin>, BinaryRows<kMax>, BinaryRows<kPRelu>};
  kLoops[static_cast<int>(kind)](block);
}

void CompareOnTarget(Comparison comparison, const ElementBlock& block) {
  using enum Comparison;
  const hn::RebindToSigned<D> words;
  const hn::Rebind<uint8_t, D> bytes;
  const bool swapped = comparison == kGreater || comparison == kGreaterOrEqual;
  const auto if_less = hn::Set(words, comparison == kEqual ? 0 : 1);
  const auto if_equal = hn::Set(words, comparison == kLess || comparison == kGreater ? 0 : 1);
  for (int64_t row = 0; row < block.rows; ++row) {
    const RowReader<float> left(block, swapped ? 1 : 0, row);
    const RowReader<float> right(block, swapped ? 0 : 1, row);
    auto* out = block.out_row<uint8_t>(row);
    ForVectors(block.columns, [&](int64_t i, auto count) HWY_ATTR {
      const V a = left.Load(i, count);
      const V b = right.Load(i, count);
      const auto truth = hn::Or(hn::IfThenElseZero(hn::RebindMask(words, hn::Lt(a, b)), if_less),
                                hn::IfThenElseZero(hn::RebindMask(words, hn::Eq(a, b)), if_equal));
      StoreSome(hn::DemoteTo(bytes, truth), bytes, out + i, count);
    });
  }
}

void SelectOnTarget(const ElementBlock& block) {
  const hn::RebindToUnsigned<D> d;
  for (int64_t row = 0; row < block.rows; ++row) {
    const RowReader<uint8_t> condition(block, 0, row);
    const RowReader<uint32_t> yes(block, 1, row);
    const RowReader<uint32_t> no(block, 2, row);
    auto* out = block.out_row<uint32_t>(row);
    ForVectors(block.columns, [&](int64_t i, auto count) HWY_ATTR {
      const auto is_false = hn::Eq(hn::PromoteTo(d, condition.Load(i, count)), hn::Zero(d));
      StoreSome(hn::IfThenElse(is_false, no.Load(i, count), yes.Load(i, count)), d, out + i, count);
    });
  }
}

// log(1 + x) for x in [-0.5, 1], as twice the inverse hyperbolic tangent of x / (2 + x).
HWY_INLINE V LogNearOne(V x) {
  const D d;
  const V s = hn::Div(x, hn::Add(x, hn::Set(d, 2.0f)));
  return hn::Mul(s, Polynomial(d, hn::Mul(s, s), 2.0f / 13, 2.0f / 11, 2.0f / 9, 2.0f / 7, 2.0f / 5,
                               2.0f / 3, 2.0f));
}

HWY_INLINE V Log(V x) {
  using Limits = std::numeric_limits<float>;
  const D d;
  const hn::RebindToSigned<D> words;
  const auto subnormal = hn::Lt(x, hn::Set(d, Limits::min()));
  const auto bits =
      hn::BitCast(words, hn::IfThenElse(subnormal, hn::Mul(x, hn::Set(d, 0x1p23f)), x));
  // x is 2^exponent times a mantissa between the square roots of 1/2 and 2.
  constexpr int32_t kRootOfHalf = 0x3f3504f3;
  const auto exponent = hn::ShiftRight<23>(hn::Sub(bits, hn::Set(words, kRootOfHalf)));
  const V mantissa = hn::BitCast(d, hn::Sub(bits, hn::ShiftLeft<23>(exponent)));
  const V twos = hn::Sub(hn::ConvertTo(d, exponent), hn::IfThenElseZero(subnormal, hn::Set(d, 23)));
  V log = hn::MulAdd(twos, hn::Set(d, 0.693147181f), LogNearOne(hn::Sub(mantissa, hn::Set(d, 1))));
  log = hn::IfThenElse(hn::Lt(x, hn::Set(d, Limits::infinity())), log, x);
  log = hn::IfThenElse(hn::Eq(x, hn::Zero(d)), hn::Set(d, -Limits::infinity()), log);
  return hn::IfThenElse(hn::Lt(x, hn::Zero(d)), hn::Set(d, Limits::quiet_NaN()), log);
}

HWY_INLINE V Softplus(V x) {
  const D d;
  return hn::Add(AtLeast(x, hn::Zero(d)), LogNearOne(FullExp(d, hn::Neg(hn::Abs(x)))));
}

// exp(x) - 1 for x up to 0. Near 0 the subtraction would lose the digits that the series keeps.
HWY_INLINE V ExpMinusOne(V x) {
  const D d;
  const V series =
      hn::Mul(x, Polynomial(d, x, 1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f));
  return hn::IfThenElse(hn::Gt(x, hn::Set(d, -0.3f)), series,
                        hn::Sub(FastExp(d, x), hn::Set(d, 1.0f)));
}

// sin(x + turn * pi), for a turn of 0 or 1/2 and |x| up to 2^20. Range reduction modulo pi needs
// double precision.
template <class Doubles>
HWY_INLINE auto TurnedSine(Doubles d, hn::Vec<Doubles> x, double turn) {
  const hn::RebindToUnsigned<Doubles> words;
  // Adding this rounds to a whole number, and leaves its parity in the lowest bit.
  const auto rounder = hn::Set(d, 0x1.8p52);
  const auto halves = hn::MulAdd(x, hn::Set(d, std::numbers::inv_pi), hn::Set(d, turn));
  const auto rounded = hn::Add(halves, rounder);
  const auto n = hn::Sub(hn::Sub(rounded, rounder), hn::Set(d, turn));
  // The high part of pi has few significant bits, so that its product with n is exact.
  auto r = hn::NegMulAdd(n, hn::Set(d, 0x1.921fb544p+1), x);
  r = hn::NegMulAdd(n, hn::Set(d, 0x1.0b4611a626331p-33), r);
  const auto series = Polynomial(d, hn::Mul(r, r), 1.0f / 6227020800, -1.0f / 39916800,
                                 1.0f / 362880, -1.0f / 5040, 1.0f / 120, -1.0f / 6, 1.0f);
  return hn::Xor(hn::Mul(r, series),
                 hn::BitCast(d, hn::ShiftLeft<63>(hn::BitCast(words, rounded))));
}

template <bool kCosine>
HWY_INLINE V SineOrCosine(V x) {
  const D d;
  if (HWY_UNLIKELY(!hn::AllTrue(d, hn::Le(hn::Abs(x), hn::Set(d, 0x1p20f))))) {
    HWY_ALIGN float lanes[kLanes];
    hn::Store(x, d, lanes);
    for (float& lane : lanes) lane = kCosine ? std::cos(lane) : std::sin(lane);
    return hn::Load(d, lanes);
  }
  const hn::Repartition<double, D> doubles;
  const hn::Half<D> half;
  const double turn = kCosine ? 0.5 : 0;
  return hn::Combine(d,
                     hn::DemoteTo(half, TurnedSine(doubles, hn::PromoteUpperTo(doubles, x), turn)),
                     hn::DemoteTo(half, TurnedSine(doubles, hn::PromoteLowerTo(doubles, x), turn)));
}

template <UnaryKind kKind>
HWY_INLINE V Apply(V x, V alpha, V beta) {
  using enum UnaryKind;
  const D d;
  if constexpr (kKind == kAbs) return hn::Abs(x);
  if constexpr (kKind == kNeg) return hn::Neg(x);
  if constexpr (kKind == kFloor) return hn::Floor(x);
  if constexpr (kKind == kCeil) return hn::Ceil(x);
  if constexpr (kKind == kRound) return hn::Round(x);
  if constexpr (kKind == kSqrt) return hn::Sqrt(x);
  if constexpr (kKind == kReciprocal) return hn::Div(hn::Set(d, 1.0f), x);
  if constexpr (kKind == kSquare) return hn::Mul(x, x);
  if constexpr (kKind == kCube) return hn::Mul(hn::Mul(x, x), x);
  if constexpr (kKind == kExp) return FullExp(d, x);
  if constexpr (kKind == kLog) return Log(x);
  if constexpr (kKind == kErf) return Erf(d, x);
  if constexpr (kKind == kSoftsign) return hn::Div(x, hn::Add(hn::Set(d, 1.0f), hn::Abs(x)));
  if constexpr (kKind == kSoftplus) return Softplus(x);
  if constexpr (kKind == kMish) return hn::Mul(x, Tanh(d, Softplus(x)));
  if constexpr (kKind == kSin || kKind == kCos) return SineOrCosine<kKind == kCos>(x);
  return hn::Mul(beta, hn::IfThenElse(hn::Gt(x, hn::Zero(d)), x, hn::Mul(alpha, ExpMinusOne(x))));
}

template <UnaryKind kKind>
void UnaryRun(const UnaryFunction& function, const float* in, int64_t size, float* out) {
  const D d;
  const V alpha = hn::Set(d, function.alpha);
  const V beta = hn::Set(d, function.beta);
  ForVectors(size, [&](int64_t i, auto count) HWY_ATTR {
    StoreSome(Apply<kKind>(LoadSome(d, in + i, count), alpha, beta), d, out + i, count);
  });
}

template <int... kKinds>
constexpr auto UnaryRuns(std::integer_sequence<int, kKinds...> /*kinds*/) {
  return std::array{UnaryRun<static_cast<UnaryKind>(kKinds)>...};
}

void UnaryOnTarget(const UnaryFunction& function, const float* in, int64_t count, float* out) {
  static constexpr auto kRuns =
      UnaryRuns(std::make_integer_sequence<int, static_cast<int>(UnaryKind::kSelu) + 1>());
  kRuns[static_cast<int>(function.kind)](function, in, count, out);
}

}  // namespace
}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {

HWY_EXPORT(BinaryOnTarget);
HWY_EXPORT(CompareOnTarget);
HWY_EXPORT(SelectOnTarget);
HWY_EXPORT(UnaryOnTarget);

void Binary(BinaryKind kind, const ElementBlock& block) {
  HWY_DYNAMIC_DISPATCH(BinaryOnTarget)(kind, block);
}

void Compare(Comparison comparison, const ElementBlock& block) {
  HWY_DYNAMIC_DISPATCH(CompareOnTarget)(comparison, block);
}

void Select(const ElementBlock& block) { HWY_DYNAMIC_DISPATCH(SelectOnTarget)(block); }

void Unary(const UnaryFunction& function, const float* in, int64_t count, float* out) {
  HWY_DYNAMIC_DISPATCH(UnaryOnTarget)(function, in, count, out);
}

}  // namespace onnxd::simd
#endif
