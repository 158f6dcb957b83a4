#include "engine/graph/value_info.h"

#include "absl/strings/str_cat.h"
#include "engine/base/status.h"

namespace onnxd {

ValueInfo ValueInfo::Of(DType dtype, Dims shape) {
  ValueInfo info = Unranked(dtype);
  info.has_rank = true;
  info.shape.assign(shape.begin(), shape.end());
  return info;
}

ValueInfo ValueInfo::Unranked(DType dtype, ValueKind kind) {
  ValueInfo info;
  info.kind = kind;
  info.dtype = dtype;
  return info;
}

ValueInfo ValueInfo::Holding(const Value& value) {
  if (value.is_sequence()) return Unranked(value.dtype(), ValueKind::kSequence);
  ValueInfo info = Of(value.dtype(), value.tensor().shape());
  info.constant = value.tensor();
  return info;
}

std::optional<ValueInfo::Elements> ValueInfo::Sizes() const {
  if (elements) return elements;
  if (!is_static() || size() > kMaxSizes || !(IsInteger(dtype) || dtype == DType::kBool)) {
    return std::nullopt;
  }
  Elements sizes(size(), {kUnknown, false});
  for (int64_t i = 0; i < constant.size(); ++i) sizes[i] = {constant.IntAt(i), true};
  return sizes;
}

ValueInfo ValueInfo::WithoutContent() const {
  ValueInfo info = Unranked(dtype, kind);
  info.optional = optional;
  info.has_rank = has_rank;
  info.shape = shape;
  return info;
}

std::string ValueInfo::ToString() const {
  return absl::StrCat(optional ? "optional " : "",
                      kind == ValueKind::kSequence ? "sequence of " : "", dtype,
                      has_rank ? ShapeString(shape) : "");
}

absl::StatusOr<ValueInfo> EitherOf(const ValueInfo& a, const ValueInfo& b) {
  if (a.kind != b.kind || a.dtype != b.dtype) {
    return Invalid("%s and %s are different types", a.ToString(), b.ToString());
  }
  ValueInfo info = ValueInfo::Unranked(a.dtype, a.kind);
  info.optional = a.optional || b.optional;
  if (a.has_rank && b.has_rank && a.rank() == b.rank()) {
    info.has_rank = true;
    for (int i = 0; i < a.rank(); ++i) {
      info.shape.push_back(a.dim(i) == b.dim(i) ? a.dim(i) : kUnknown);
    }
  }
  return info;
}

}  // namespace onnxd
