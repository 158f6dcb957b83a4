#include "engine/runtime/request_check.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "engine/base/setting_names.h"
#include "engine/base/status.h"
#include "engine/base/text.h"

namespace onnxd {
namespace {

absl::Status CheckTensor(const ValueSpec& spec, const Tensor& tensor, int64_t max_rank) {
  const auto refuse = [&](std::string_view difference) {
    return Invalid("input %s must be %s, but is %s: %s", Quoted(spec.name), spec.TypeString(),
                   tensor.TypeString(), difference);
  };
  if (tensor.dtype() != spec.dtype) return refuse("the element type differs");
  if (tensor.rank() > max_rank)
    return refuse(absl::StrCat(SettingName(Setting::kMaxRank), " is ", max_rank));
  if (!spec.has_rank) return absl::OkStatus();
  if (tensor.rank() != std::ssize(spec.shape)) {
    return refuse(absl::StrCat("the rank is ", tensor.rank(), ", not ", spec.shape.size()));
  }
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (!SurelyDiffer(spec.shape[axis], tensor.dim(axis))) continue;
    return refuse(absl::StrCat("axis ", axis, " has the size ", tensor.dim(axis), ", not ",
                               spec.shape[axis]));
  }
  return absl::OkStatus();
}

}  // namespace

SpecIndex::SpecIndex(const std::vector<ValueSpec>& specs, std::string_view role)
    : specs_(specs), role_(role) {
  for (int i = 0; i < std::ssize(specs); ++i) indices_[specs[i].name] = i;
}

absl::StatusOr<int> SpecIndex::Find(std::string_view name) const {
  if (const auto found = indices_.find(name); found != indices_.end()) return found->second;
  constexpr size_t kMostNamed = 20;
  std::vector<std::string> names;
  for (const ValueSpec& spec : specs_) {
    if (!spec.has_default && names.size() < kMostNamed) names.push_back(Quoted(spec.name));
  }
  return Invalid("the model has no %s %s; it has %s", role_, Quoted(name),
                 names.empty() ? "none" : absl::StrJoin(names, ", "));
}

absl::Status CheckInput(const ValueSpec& spec, const Value& value, int64_t max_rank) {
  if (value.is_none()) {
    if (spec.optional) return absl::OkStatus();
    return Invalid("input %s (%s) is missing", Quoted(spec.name), spec.TypeString());
  }
  if (value.is_sequence() != (spec.kind == ValueKind::kSequence) ||
      (value.is_sequence() && value.dtype() != spec.dtype)) {
    return Invalid("input %s must be %s, but is a %s of %v", Quoted(spec.name), spec.TypeString(),
                   value.is_sequence() ? "sequence" : "tensor", value.dtype());
  }
  if (value.is_tensor()) return CheckTensor(spec, value.tensor(), max_rank);
  for (const Tensor& item : value.items()) RETURN_IF_ERROR(CheckTensor(spec, item, max_rank));
  return absl::OkStatus();
}

}  // namespace onnxd
