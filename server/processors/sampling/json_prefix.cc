#include "server/processors/sampling/json_prefix.h"

#include "absl/strings/ascii.h"

namespace onnxd {

bool JsonPrefix::Add(char c) {
  using enum State;
  if (state_ <= kAfterValue) return AddBetweenTokens(c);
  if (state_ <= kCharacter) return AddToString(static_cast<uint8_t>(c));
  if (state_ == kEscape) return AddToEscape(c);
  if (state_ == kHex) return AddHexDigit(c);
  if (state_ >= kMinus) return AddToNumber(c);
  if (c != *expected_++) return false;
  return *expected_ != '\0' || Enter(state_ == kWord ? kAfterValue : kHex);
}

bool JsonPrefix::AddBetweenTokens(char c) {
  using enum State;
  if (IsSpace(c)) return ++spaces_ <= kMaxSpaces;
  spaces_ = 0;
  switch (state_) {
    case kStart:
      return c == '{' && Open(/*is_object=*/true);
    case kFirstKey:
    case kKey:
      in_key_ = true;
      return c == '"' ? Enter(kString) : state_ == kFirstKey && Close(c);
    case kColon:
      return c == ':' && Enter(kValue);
    case kFirstValue:
      return c == ']' ? Close(c) : StartValue(c);
    case kValue:
      return StartValue(c);
    default:
      if (depth_ == 0) return false;
      return c == ',' ? Enter((objects_ & 1) != 0 ? kKey : kValue) : Close(c);
  }
}

bool JsonPrefix::StartValue(char c) {
  using enum State;
  in_key_ = false;
  if (c == '"') return Enter(kString);
  if (c == '{' || c == '[') return Open(c == '{');
  if (c == '-') return Enter(kMinus);
  if (absl::ascii_isdigit(c)) return Enter(c == '0' ? kZero : kInteger);
  expected_ = c == 't' ? "rue" : c == 'f' ? "alse" : c == 'n' ? "ull" : nullptr;
  return expected_ != nullptr && Enter(kWord);
}

bool JsonPrefix::AddToString(uint8_t byte) {
  using enum State;
  if (state_ == kCharacter) {
    if (byte < least_ || byte > most_) return false;
    least_ = 0x80;
    most_ = 0xBF;
    return --missing_ > 0 || Enter(kString);
  }
  if (byte == '"') return Enter(in_key_ ? kColon : kAfterValue);
  if (byte == '\\') return Enter(kEscape);
  if (byte < 0x80) return byte >= ' ';
  // The ranges leave out overlong forms, surrogates and what lies past U+10FFFF.
  missing_ = byte < 0xE0 ? 1 : byte < 0xF0 ? 2 : 3;
  least_ = byte == 0xE0 ? 0xA0 : byte == 0xF0 ? 0x90 : 0x80;
  most_ = byte == 0xED ? 0x9F : byte == 0xF4 ? 0x8F : 0xBF;
  return byte >= 0xC2 && byte <= 0xF4 && Enter(kCharacter);
}

bool JsonPrefix::AddToEscape(char c) {
  missing_ = 4;
  if (c == 'u') return Enter(State::kHex);
  return std::string_view(R"("\/bfnrt)").find(c) != std::string_view::npos && Enter(State::kString);
}

bool JsonPrefix::AddHexDigit(char c) {
  if (!absl::ascii_isxdigit(c)) return false;
  const int digit = absl::ascii_isdigit(c) ? c - '0' : absl::ascii_tolower(c) - 'a' + 10;
  code_unit_ = static_cast<uint16_t>((missing_ == 4 ? 0 : code_unit_ << 4) | digit);
  --missing_;
  if (missing_ == 3) return !needs_low_surrogate_ || code_unit_ == 0xD;
  if (missing_ == 2) return needs_low_surrogate_ == (code_unit_ >= 0xDC && code_unit_ <= 0xDF);
  if (missing_ == 1) return true;
  needs_low_surrogate_ = code_unit_ >= 0xD800 && code_unit_ <= 0xDBFF;
  expected_ = "\\u";
  missing_ = 4;
  return Enter(needs_low_surrogate_ ? State::kLowSurrogate : State::kString);
}

bool JsonPrefix::AddToNumber(char c) {
  using enum State;
  if (absl::ascii_isdigit(c)) {
    if (state_ == kMinus) return Enter(c == '0' ? kZero : kInteger);
    if (state_ == kPoint) return Enter(kFraction);
    if (state_ >= kExponentMark) return Enter(kExponent);
    return state_ != kZero;
  }
  if (state_ == kExponentMark) return (c == '+' || c == '-') && Enter(kExponentSign);
  if (state_ == kMinus || state_ == kPoint || state_ == kExponentSign) return false;
  if (c == '.') return state_ <= kInteger && Enter(kPoint);
  if (c == 'e' || c == 'E') return state_ != kExponent && Enter(kExponentMark);
  return Enter(kAfterValue) && AddBetweenTokens(c);
}

bool JsonPrefix::Open(bool is_object) {
  objects_ = objects_ << 1 | (is_object ? 1 : 0);
  return ++depth_ <= kMaxDepth && Enter(is_object ? State::kFirstKey : State::kFirstValue);
}

bool JsonPrefix::Close(char c) {
  if (c != ((objects_ & 1) != 0 ? '}' : ']')) return false;
  objects_ >>= 1;
  --depth_;
  return Enter(State::kAfterValue);
}

}  // namespace onnxd
