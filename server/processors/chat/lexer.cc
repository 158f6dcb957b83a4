#include "server/processors/chat/lexer.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/processors/chat/characters.h"

namespace onnxd::jinja {
namespace {

using enum Lexeme::Kind;

// Longer ones come first.
constexpr std::string_view kSymbols[] = {"//", "**", "==", "!=", "<=", ">=", "+", "-", "*",
                                         "/",  "%",  "~",  "<",  ">",  "=",  "(", ")", "[",
                                         "]",  "{",  "}",  ",",  ".",  ":",  "|"};

bool IsNameCharacter(char32_t c) {
  return c == '_' || (c < 0x80 && absl::ascii_isalnum(static_cast<unsigned char>(c)));
}

void AppendUtf8(uint32_t c, std::string& text) {
  const int continuations = c < 0x80 ? 0 : c < 0x800 ? 1 : c < 0x10000 ? 2 : 3;
  constexpr uint8_t kLeads[] = {0x00, 0xC0, 0xE0, 0xF0};
  text += static_cast<char>(kLeads[continuations] | c >> (6 * continuations));
  for (int i = continuations - 1; i >= 0; --i) {
    text += static_cast<char>(0x80 | ((c >> (6 * i)) & 0x3F));
  }
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source) {}

  absl::StatusOr<std::vector<Lexeme>> Run() {
    while (at_ < source_.size()) {
      const size_t tag = FindTag();
      AddText(tag);
      if (tag == source_.size()) break;
      const char kind = source_[tag + 1];
      at_ = tag + 2;
      const int line = Line();
      if (Peek() == '-' || Peek() == '+') ++at_;
      const absl::Status status = kind == '#' ? SkipComment() : ReadTag(kind == '%');
      if (!status.ok()) return Invalid("line %d: %s", line, status.message());
    }
    Add(kEnd, "");
    return std::move(lexemes_);
  }

 private:
  char CharAt(size_t at) const { return at < source_.size() ? source_[at] : '\0'; }
  char Peek(size_t ahead = 0) const { return CharAt(at_ + ahead); }

  bool Consume(std::string_view text) {
    if (!source_.substr(at_).starts_with(text)) return false;
    at_ += text.size();
    return true;
  }

  void SkipSpaces() { at_ = tokenizing::SkipForward(source_, at_, IsSpace); }

  int Line() {
    line_ += static_cast<int>(std::ranges::count(source_.substr(counted_, at_ - counted_), '\n'));
    counted_ = at_;
    return line_;
  }

  void Add(Lexeme::Kind kind, std::string_view text) {
    lexemes_.push_back({kind, Line(), std::string(text)});
  }

  size_t FindTag() const {
    for (size_t at = source_.find('{', at_); at != std::string_view::npos;
         at = source_.find('{', at + 1)) {
      const char next = CharAt(at + 1);
      if (next == '{' || next == '%' || next == '#') return at;
    }
    return source_.size();
  }

  // The text up to the tag. Only a tag that prints keeps the indentation of its line.
  void AddText(size_t tag) {
    std::string_view text = source_.substr(at_, tag - at_);
    const size_t spaces = tokenizing::SkipBackward(text, text.size(), IsSpace);
    const size_t line_start = text.rfind('\n') + 1;
    const bool starts_line = line_start > 0 || at_ == 0 || source_[at_ - 1] == '\n';
    const bool is_block = tag < source_.size() && CharAt(tag + 1) != '{';
    if (CharAt(tag + 2) == '-') {
      text = text.substr(0, spaces);
    } else if (is_block && CharAt(tag + 2) != '+' && starts_line && spaces <= line_start) {
      text = text.substr(0, line_start);
    }
    if (!text.empty()) Add(kText, text);
    at_ = tag;
  }

  void TrimAfterTag(char sign, bool is_block) {
    if (sign == '-') {
      SkipSpaces();
    } else if (is_block && sign != '+') {
      Consume("\n");
    }
  }

  absl::Status SkipComment() {
    const size_t end = source_.find("#}", at_);
    if (end == std::string_view::npos) return Invalid("a comment is not closed");
    const char sign = end > at_ ? source_[end - 1] : '\0';
    at_ = end + 2;
    TrimAfterTag(sign, /*is_block=*/true);
    return absl::OkStatus();
  }

  absl::Status ReadTag(bool is_block) {
    const std::string_view close = is_block ? "%}" : "}}";
    Add(kSymbol, is_block ? "{%" : "{{");
    // In brackets, }} closes two dicts.
    brackets_ = 0;
    for (SkipSpaces(); at_ < source_.size(); SkipSpaces()) {
      const char sign = Peek() == '-' || (is_block && Peek() == '+') ? Peek() : '\0';
      const size_t end = sign == '\0' ? at_ : at_ + 1;
      if (brackets_ <= 0 && source_.substr(end).starts_with(close)) {
        Add(kSymbol, close);
        at_ = end + close.size();
        TrimAfterTag(sign, is_block);
        return absl::OkStatus();
      }
      RETURN_IF_ERROR(ReadLexeme());
    }
    return Invalid("a tag is not closed by \"%s\"", close);
  }

  absl::Status ReadLexeme() {
    const size_t start = at_;
    const char c = Peek();
    if (c == '"' || c == '\'') return ReadString();
    if (absl::ascii_isdigit(c)) return ReadNumber();
    at_ = tokenizing::SkipForward(source_, at_, IsNameCharacter);
    if (at_ > start) {
      Add(kName, source_.substr(start, at_ - start));
      return absl::OkStatus();
    }
    for (const std::string_view symbol : kSymbols) {
      if (!Consume(symbol)) continue;
      if (c == '(' || c == '[' || c == '{') ++brackets_;
      if (c == ')' || c == ']' || c == '}') --brackets_;
      Add(kSymbol, symbol);
      return absl::OkStatus();
    }
    return Invalid("unexpected %s", Quoted(source_.substr(at_, tokenizing::CharSize(c))));
  }

  absl::Status ReadNumber() {
    const size_t start = at_;
    const auto skip_digits = [&](size_t first) {
      if (!absl::ascii_isdigit(Peek(first))) return false;
      for (at_ += first; absl::ascii_isdigit(Peek()) || Peek() == '_';) ++at_;
      return true;
    };
    skip_digits(0);
    bool is_float = false;
    // In a.0.1 the numbers are indices.
    if (source_[start - 1] != '.') {
      is_float = Peek() == '.' && skip_digits(1);
      const size_t sign = Peek(1) == '+' || Peek(1) == '-' ? 1 : 0;
      is_float |= absl::ascii_tolower(Peek()) == 'e' && skip_digits(1 + sign);
    }
    Add(is_float ? kFloat : kInteger,
        absl::StrReplaceAll(source_.substr(start, at_ - start), {{"_", ""}}));
    return absl::OkStatus();
  }

  absl::Status ReadString() {
    const char quote = source_[at_++];
    std::string text;
    while (at_ < source_.size()) {
      const char c = source_[at_++];
      if (c == quote) {
        Add(kString, text);
        return absl::OkStatus();
      }
      if (c == '\\') {
        RETURN_IF_ERROR(ReadEscape(text));
      } else {
        text += c;
      }
    }
    return Invalid("a string is not closed");
  }

  // Python's escapes. An unknown one keeps its backslash.
  absl::Status ReadEscape(std::string& text) {
    constexpr std::string_view kLetters = "\\'\"abfnrtv";
    constexpr std::string_view kMeanings = "\\'\"\a\b\f\n\r\t\v";
    const char c = Peek();
    uint32_t code = 0;
    if (const size_t letter = kLetters.find(c); letter != std::string_view::npos) {
      code = static_cast<uint8_t>(kMeanings[letter]);
      ++at_;
    } else if (c >= '0' && c <= '7') {
      for (int i = 0; i < 3 && Peek() >= '0' && Peek() <= '7'; ++i) {
        code = 8 * code + (source_[at_++] - '0');
      }
    } else if (c == 'x' || c == 'u' || c == 'U') {
      ++at_;
      for (int digits = c == 'x' ? 2 : c == 'u' ? 4 : 8; digits > 0; --digits, ++at_) {
        const size_t digit = std::string_view("0123456789abcdef").find(absl::ascii_tolower(Peek()));
        if (digit == std::string_view::npos) return Invalid("the escape \\%c lacks digits", c);
        code = 16 * code + static_cast<uint32_t>(digit);
      }
    } else if (c == 'N') {
      return Invalid("onnxd lacks the escape \\N");
    } else if (Consume("\n")) {
      return absl::OkStatus();
    } else {
      code = '\\';
    }
    if (code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF)) {
      return Invalid("an escape gives U+%04X, which is not a character", code);
    }
    AppendUtf8(code, text);
    return absl::OkStatus();
  }

  std::string_view source_;
  size_t at_ = 0;
  // The line of the position `counted_`.
  size_t counted_ = 0;
  int line_ = 1;
  int brackets_ = 0;
  std::vector<Lexeme> lexemes_;
};

}  // namespace

absl::StatusOr<std::vector<Lexeme>> Lex(std::string_view source) {
  if (const size_t valid = tokenizing::ValidUtf8Prefix(source); valid < source.size()) {
    return Invalid("it is not UTF-8: it has the byte 0x%02X at offset %d",
                   static_cast<uint8_t>(source[valid]), valid);
  }
  std::string text = absl::StrReplaceAll(source, {{"\r\n", "\n"}, {"\r", "\n"}});
  if (text.ends_with('\n')) text.pop_back();
  return Lexer(text).Run();
}

}  // namespace onnxd::jinja
