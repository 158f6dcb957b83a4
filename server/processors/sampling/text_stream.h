// Turns tokens into text as they are generated.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "server/processors/text/tokenizer.h"

namespace onnxd {

// The pieces are valid UTF-8, and join to the decoding of all the tokens but the special ones, up
// to the first stop string. The time for a token does not depend on how many came before it.
class TextStream {
 public:
  // `tokenizer` and `stop` must outlive this, and no stop string may be empty. Give `previous` if
  // the text continues another, whose last token that is: decoders drop a space at the very start.
  explicit TextStream(const Tokenizer& tokenizer, std::span<const std::string> stop = {},
                      std::optional<int32_t> previous = std::nullopt)
      : tokenizer_(tokenizer), stop_(stop), previous_(previous) {}

  // Special tokens, unknown ids and all that follows a stop string add nothing.
  void Add(int32_t id);
  // Says that no token follows, which releases the text that is held back.
  void Finish();

  // The text that is new since the last call. It leaves out what later tokens may change or
  // complete: part of a character, a run of byte tokens, and what may start a stop string.
  std::string Take();

  // Whether a stop string has come.
  bool stopped() const { return stopped_; }
  size_t buffered_bytes() const { return text_.size() + partial_.size(); }

 private:
  void AddToByteRun(std::string_view byte);
  void EndByteRun();
  void Append(std::string_view text);
  size_t SettledBytes() const;

  const Tokenizer& tokenizer_;
  std::span<const std::string> stop_;
  std::optional<int32_t> previous_;
  // Whole characters that have not been taken, and the bytes after them.
  std::string text_;
  std::string partial_;
  // The byte tokens, such as <0x0A>, at the end: how many, and where their text starts in `text_`.
  size_t run_length_ = 0;
  size_t run_start_ = 0;
  bool stopped_ = false;
  bool finished_ = false;
};

}  // namespace onnxd
