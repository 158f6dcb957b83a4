// Turns a conversation into a prompt with the model's Jinja template, as transformers does.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "engine/graph/run_context.h"
#include "server/common/json_reader.h"

namespace onnxd {

// Immutable and thread-safe.
class ChatTemplate {
 public:
  virtual ~ChatTemplate() = default;

  // `messages` is an array of objects, each with a role and a content that is a string or a list of
  // text parts. The prompt ends where the assistant's turn begins. A malformed message, a prompt
  // over `max_bytes` and the template's own raise_exception are INVALID_ARGUMENT.
  virtual absl::StatusOr<std::string> Render(const JsonValue& messages, int64_t max_bytes,
                                             const RunControl& control) const = 0;
};

// `special_tokens` become variables, such as bos_token. An error gives the line, and names each
// construct that onnxd lacks.
absl::StatusOr<std::unique_ptr<ChatTemplate>> ParseChatTemplate(
    std::string_view source, std::map<std::string, std::string> special_tokens);

}  // namespace onnxd
