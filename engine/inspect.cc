#include "engine/inspect.h"

#include "engine/graph/evaluate.h"
#include "engine/import/importer.h"
#include "engine/ops/common/builtin_operators.h"

namespace onnxd {

RepairResult Repair(const std::string& path, const ModelLimits& limits) {
  RepairResult result;
  result.report = Import({.path = path}, {.limits = limits, .repaired = &result.bytes}).report;
  return result;
}

absl::StatusOr<Tensor> InCommonType(const Tensor& tensor) {
  const DType type = tensor.dtype();
  if (type < DType::kBFloat16) return tensor;
  const DType integer = IsSignedInteger(type) ? DType::kInt8 : DType::kUint8;
  const Attributes to = {{"to", static_cast<int64_t>(IsFloat(type) ? DType::kFloat32 : integer)}};
  const ValueInfo input = ValueInfo::Holding(tensor);
  const ValueInfo* const inputs[] = {&input};
  ASSIGN_OR_RETURN(const OperatorPtr cast,
                   BuiltinOperators().Make(kOnnxDomain, "Cast", to, {inputs, {}}));
  return Evaluate(*cast, {tensor});
}

}  // namespace onnxd
