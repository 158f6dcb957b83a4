// Reads GenerationOptions from a request, under the names that OpenAI, vLLM, Triton and
// transformers give them. docs/sampling.md lists them.
#pragma once

#include <string_view>

#include "absl/status/status.h"
#include "server/common/json_reader.h"
#include "server/servables/infer_request.h"

namespace onnxd {

// The inputs of Triton's vLLM backend that hold options: a BOOL, and a JSON object as BYTES.
inline constexpr std::string_view kStreamInput = "stream";
inline constexpr std::string_view kSamplingParametersInput = "sampling_parameters";

// Whether it is an option of generation, or one that is refused because ignoring it would do harm.
bool IsGenerationParameter(std::string_view key);

// These do nothing for another key, or for null.
absl::Status SetGenerationParameter(std::string_view key, const Parameter& value,
                                    GenerationOptions& options);
absl::Status SetGenerationParameter(std::string_view key, const JsonValue& value,
                                    GenerationOptions& options);

// Whether the error is from SetGenerationParameter. Other tasks ignore those.
bool IsGenerationError(const absl::Status& status);

// Takes the inputs that hold options out of a request for a generator, and sets those options.
// Returns the first error in any of the request's options. A second call changes nothing.
absl::Status ApplyOptionInputs(InferRequest& request);

}  // namespace onnxd
