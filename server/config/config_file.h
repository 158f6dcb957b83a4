// Reads Triton's model configuration. What it says is checked against the graph in validate.h.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/config/serving_config.h"
#include "server/store/findings.h"

namespace onnxd {

enum class ConfigSyntax : uint8_t { kText, kJson };

// Returns nullopt if `text` cannot be parsed. The config's `name` must equal `model_name`, unless
// that is empty. Tensor fields that the file omits stay unset: kUndefined, or `any_rank`.
std::optional<ServingConfig> ParseConfig(std::string_view text, ConfigSyntax syntax,
                                         std::string_view model_name, FileFindings& findings);

// For a model that does not generate: adds an error if its config has `decoupled`.
void RefuseDecoupled(const ServingConfig& config, FileFindings findings);

// The number of Triton's DataType; 0 for a type that Triton lacks.
int ConfigTypeNumber(DType dtype);
// The reverse; kUndefined for an unknown number.
DType ConfigType(int number);
// "TYPE_FP32".
std::string ConfigTypeName(DType dtype);

// Caps a count or a time in microseconds. The cap is large enough to mean "for ever", and small
// enough to add to a clock that counts nanoseconds.
int64_t BoundedSetting(uint64_t value);

}  // namespace onnxd
