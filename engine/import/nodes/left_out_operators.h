// The operators of ONNX Runtime's own domains that onnxd deliberately does not run. The findings
// come from this table, and docs/operators.md from the findings.
#pragma once

#include <optional>
#include <string_view>

namespace onnxd {

struct LeftOutReason {
  // Continues "onnxd does not run NAME: ".
  std::string_view why;
  // How to get a model without the operator.
  std::string_view advice;
};

// Returns nullopt for an operator that is supported, or that is unknown to onnxd.
std::optional<LeftOutReason> FindLeftOutOperator(std::string_view domain, std::string_view name);

}  // namespace onnxd
