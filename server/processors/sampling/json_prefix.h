// Recognizes the beginnings of a JSON object, one byte at a time.
#pragma once

#include <cstdint>
#include <string_view>

namespace onnxd {

// Follows RFC 8259, with valid UTF-8 and paired surrogates. It is small, so that trying a token is
// a copy and a few steps.
class JsonPrefix {
 public:
  static constexpr int kMaxDepth = 64;
  // In a row, outside strings. Without a limit, a model may write nothing else.
  static constexpr int kMaxSpaces = 64;

  static bool IsSpace(char c) { return c == ' ' || c == '\n' || c == '\t' || c == '\r'; }

  // False if no object goes on with these bytes. This is then unusable.
  bool Add(std::string_view bytes) {
    for (const char byte : bytes) {
      if (!Add(byte)) return false;
    }
    return true;
  }
  bool Add(char c);

  bool complete() const { return state_ == State::kAfterValue && depth_ == 0; }
  // Whether it is in a string, between two characters.
  bool in_string() const { return state_ == State::kString; }

 private:
  enum class State : uint8_t {
    // Between JSON's tokens, where white space may come.
    kStart,
    kFirstKey,
    kKey,
    kColon,
    kFirstValue,
    kValue,
    kAfterValue,
    // In a string.
    kString,
    kCharacter,
    kEscape,
    kHex,
    kLowSurrogate,
    // In true, false or null.
    kWord,
    // In a number, after what each is named for.
    kMinus,
    kZero,
    kInteger,
    kPoint,
    kFraction,
    kExponentMark,
    kExponentSign,
    kExponent,
  };

  bool AddBetweenTokens(char c);
  bool StartValue(char c);
  bool AddToString(uint8_t byte);
  bool AddToEscape(char c);
  bool AddHexDigit(char c);
  bool AddToNumber(char c);
  bool Open(bool is_object);
  bool Close(char c);
  bool Enter(State state) {
    state_ = state;
    return true;
  }

  // A bit for each open container, the innermost lowest: 1 for an object.
  uint64_t objects_ = 0;
  // The rest of a word, or of the "\u" before a low surrogate.
  const char* expected_ = nullptr;
  State state_ = State::kStart;
  uint8_t depth_ = 0;
  uint8_t spaces_ = 0;
  bool in_key_ = false;
  // The bytes that a character lacks, or the digits that an escape does.
  uint8_t missing_ = 0;
  // The range of a character's next byte.
  uint8_t least_ = 0;
  uint8_t most_ = 0;
  bool needs_low_surrogate_ = false;
  uint16_t code_unit_ = 0;
};

}  // namespace onnxd
