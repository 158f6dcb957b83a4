// Turns text into token ids, as Hugging Face's `tokenizers` 0.23 does.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/base/memory.h"
#include "engine/graph/run_context.h"
#include "server/common/json_reader.h"

namespace onnxd {

struct Token {
  int32_t id = 0;
  int32_t type_id = 0;
  // Byte offsets in the text that the token came from. Both are 0 if it is `special`.
  uint32_t begin = 0;
  uint32_t end = 0;
  // Whether the post-processor added it, as it does [CLS]. False for one that the text spells out.
  bool special = false;
};

struct Encoding {
  std::vector<Token> tokens;
  // The number of tokens before truncation, special ones included.
  int64_t full_length = 0;
  // Counts the tokens against the budget.
  Reservation memory;
};

struct EncodeOptions {
  bool add_special_tokens = true;
  // If above 0, truncates to this many tokens, special ones included. The longer text of a pair is
  // shortened first.
  int64_t max_tokens = 0;
  // Whether truncation drops the start of a text, and not its end.
  bool truncate_left = false;
  RunControl control;
};

// Immutable and thread-safe.
class Tokenizer {
 public:
  virtual ~Tokenizer() = default;

  // Text that is not UTF-8 is INVALID_ARGUMENT.
  virtual absl::StatusOr<Encoding> Encode(std::string_view text,
                                          std::optional<std::string_view> pair,
                                          const EncodeOptions& options) const = 0;

  // The token as the vocabulary spells it, such as "##ing". Empty for an unknown id.
  virtual std::string_view TokenText(int32_t id) const = 0;
  // Joins tokens, spelled as TokenText gives them, into text with the file's decoder.
  virtual std::string Join(std::span<const std::string_view> tokens) const = 0;

  // The bytes that the token adds to a decoded text, after the token `previous` or at the start.
  // They may be part of a character. Empty for an unknown id.
  virtual std::string TokenBytes(int32_t id, std::optional<int32_t> previous) const = 0;
  // Whether it is an added token that is marked as special, such as <|endoftext|>.
  virtual bool IsSpecial(int32_t id) const = 0;
  // Whether it is one such as <0x0A>, and the decoder turns those into bytes.
  virtual bool IsByteToken(int32_t id) const = 0;
  // The inverse of TokenText.
  virtual std::optional<int32_t> FindToken(std::string_view text) const = 0;

  // One more than the largest id.
  virtual int64_t vocabulary_size() const = 0;
  virtual std::optional<int32_t> unknown_id() const = 0;
};

// From the content of tokenizer.json, whose `padding` and `truncation` are ignored. Components that
// onnxd lacks are UNIMPLEMENTED, and the message names each.
absl::StatusOr<std::unique_ptr<Tokenizer>> MakeTokenizer(const JsonValue& tokenizer_json);

// BERT's tokenizer, from the bytes of vocab.txt and the content of tokenizer_config.json, which may
// be an empty object.
absl::StatusOr<std::unique_ptr<Tokenizer>> MakeBertTokenizer(std::string_view vocabulary,
                                                             const JsonValue& tokenizer_config);

}  // namespace onnxd
