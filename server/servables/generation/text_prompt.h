// The prompt of a request for text, from its input to its tokens.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/servables/generation/language_model.h"
#include "server/servables/infer_request.h"
#include "server/servables/task_info.h"

namespace onnxd {

struct TextPrompt {
  enum class Form : uint8_t { kText, kIds, kMessages };

  Form form = Form::kText;
  // Borrowed from the request.
  std::string_view content;
};

// Checks the request's inputs, which takes no time.
absl::StatusOr<TextPrompt> FindPrompt(const InferRequest& request, const TaskLimits& limits);

// At least one token, and few enough for the model to write one more.
absl::StatusOr<std::vector<int32_t>> TokenizePrompt(const TextPrompt& prompt,
                                                    const LanguageModel& model,
                                                    const TaskInfo& info,
                                                    const RunControl& control);

}  // namespace onnxd
