// The "decoder" of tokenizer.json, which turns tokens back into text.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "server/processors/text/base/components.h"
#include "server/processors/text/base/work_budget.h"

namespace onnxd::tokenizing {

class Decoder {
 public:
  // Rewrites a list of tokens, which are valid UTF-8 before and after.
  using Step = std::function<void(std::vector<std::string>& tokens, WorkBudget& budget)>;

  Decoder(const JsonValue& file, Problems& problems);

  // The result is valid UTF-8. If the file has no decoder, or one that exceeds the limits on work
  // and growth, it is the tokens with spaces between them.
  std::string Join(std::span<const std::string_view> tokens) const;

  // What `token` adds to a text that ends in the token `previous`, which is empty at the start. It
  // may be part of a character.
  std::string Bytes(std::string_view token, std::string_view previous) const;
  // Whether ByteFallback turns the token into a byte.
  bool IsByte(std::string_view token) const;

 private:
  bool present_;
  bool byte_level_ = false;
  bool byte_fallback_ = false;
  std::vector<Step> steps_;
};

}  // namespace onnxd::tokenizing
