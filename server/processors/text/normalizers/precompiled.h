// SentencePiece's compiled map from characters to their replacements.
#pragma once

#include "absl/status/statusor.h"
#include "server/common/json_reader.h"
#include "server/processors/text/normalizers/normalizer.h"

namespace onnxd::tokenizing {

absl::StatusOr<Normalizer::Step> ReadPrecompiled(const JsonValue& component);

}  // namespace onnxd::tokenizing
