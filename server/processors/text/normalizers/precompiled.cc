#include "server/processors/text/normalizers/precompiled.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <optional>
#include <string>

#include "absl/strings/escaping.h"
#include "engine/base/status.h"

namespace onnxd::tokenizing {
namespace {

absl::Status Corrupt(std::string_view why) {
  return Invalid("\"precompiled_charsmap\" is corrupt: %s", why);
}

// The end of the grapheme cluster that starts at `at`.
size_t GraphemeEnd(std::string_view text, size_t at) {
  utf8proc_int32_t state = 0;
  char32_t last = NextChar(text, at);
  for (size_t next = at; at < text.size(); at = next) {
    const char32_t c = NextChar(text, next);
    const bool breaks = (last | c) < 0x80 ? last != '\r' || c != '\n'
                                          : utf8proc_grapheme_break_stateful(last, c, &state);
    if (breaks) break;
    last = c;
  }
  return at;
}

// Holds the last character back, since `tokenizers` charges a deletion to the character before it.
class Output {
 public:
  Output(AlignedView in, AlignedText& out) : rewriter_(in, out) {}

  void Replace(std::string_view old_text, std::string_view new_text) {
    auto old_left = static_cast<int>(CountChars(old_text));
    for (size_t at = 0; at < new_text.size();) {
      Flush();
      last_ = NextChar(new_text, at);
      change_ = old_left > 0 ? 0 : 1;
      old_left -= 1 - change_;
    }
    change_ -= old_left;
  }

  void Flush() {
    if (last_) rewriter_.Put(*last_, change_);
  }

 private:
  Rewriter rewriter_;
  std::optional<char32_t> last_;
  int change_ = 0;
};

// The map is the size of a trie in bytes, the trie as darts-clone's double array of 32-bit units,
// and the replacements, each ended by a zero byte. All numbers are little-endian.
class CharacterMap {
 public:
  absl::Status Load(const std::string& base64) {
    ASSIGN_OR_RETURN(memory_, Reservation::Make(std::ssize(base64)));
    if (!absl::Base64Unescape(base64, &bytes_)) return Corrupt("it is not base64");
    const size_t trie_bytes = bytes_.size() < 4 ? 0 : Word(0);
    if (trie_bytes < 4 || trie_bytes > bytes_.size() - 4) return Corrupt("it is cut short");
    units_ = trie_bytes / 4;
    replacements_ = std::string_view(bytes_).substr(4 + 4 * units_);
    if (ValidUtf8Prefix(replacements_) != replacements_.size()) {
      return Corrupt("its replacements are not UTF-8");
    }
    const RunControl control;
    WorkBudget budget(bytes_.size(), control);
    for (char c = ' '; c <= '~'; ++c) unchanged_[static_cast<uint8_t>(c)] = !Find({&c, 1}, budget);
    return budget.status();
  }

  AlignedView Apply(AlignedView in, AlignedText& out) const {
    const auto unchanged = [&](char c) { return unchanged_[static_cast<uint8_t>(c)]; };
    if (std::ranges::all_of(in.text, unchanged)) return in;
    WorkBudget& budget = out.budget();
    Output output(in, out);
    for (size_t at = 0; at < in.size() && budget.Spend(4);) {
      const std::string_view grapheme = in.text.substr(at, GraphemeEnd(in.text, at) - at);
      at += grapheme.size();
      // Unlike SentencePiece, `tokenizers` looks up short graphemes, and otherwise characters.
      if (grapheme.size() < 6 && grapheme.size() > CharSize(grapheme[0])) {
        if (const std::optional<std::string_view> replacement = Find(grapheme, budget)) {
          output.Replace(grapheme, *replacement);
          continue;
        }
      }
      for (size_t i = 0; i < grapheme.size() && budget.ok();) {
        const std::string_view c = grapheme.substr(i, CharSize(grapheme[i]));
        output.Replace(c, unchanged(c[0]) ? c : Find(c, budget).value_or(c));
        i += c.size();
      }
    }
    output.Flush();
    return out.view();
  }

 private:
  uint32_t Word(size_t index) const {
    uint32_t word = 0;
    std::memcpy(&word, bytes_.data() + 4 * index, 4);
    return word;
  }

  uint32_t Unit(size_t index, WorkBudget& budget) const {
    if (index < units_) return Word(1 + index);
    budget.Fail(Corrupt("its trie points outside itself"));
    return 0;
  }

  static uint32_t Offset(uint32_t unit) { return (unit >> 10) << ((unit & 0x200) != 0 ? 8 : 0); }

  // The replacement for the shortest prefix of `key` that has one.
  std::optional<std::string_view> Find(std::string_view key, WorkBudget& budget) const {
    constexpr uint32_t kIsValue = 1U << 31;
    constexpr uint32_t kHasValue = 1U << 8;
    size_t node = Offset(Word(1));
    for (const char byte : key) {
      const auto label = static_cast<uint8_t>(byte);
      if (label == 0) break;
      const uint32_t unit = Unit(node ^ label, budget);
      if ((unit & (kIsValue | 0xFF)) != label) break;
      node ^= label ^ Offset(unit);
      if ((unit & kHasValue) == 0) continue;
      const size_t start = Unit(node, budget) & ~kIsValue;
      if (start >= replacements_.size() || IsContinuation(replacements_[start])) {
        budget.Fail(Corrupt("its trie points at no replacement"));
        break;
      }
      const std::string_view rest = replacements_.substr(start);
      const std::string_view replacement = rest.substr(0, rest.find('\0'));
      budget.Spend(replacement.size());
      return replacement;
    }
    return std::nullopt;
  }

  Reservation memory_;
  std::string bytes_;
  size_t units_ = 0;
  std::string_view replacements_;
  // True for the printable ASCII characters that the map leaves alone.
  std::array<bool, 256> unchanged_ = {};
};

}  // namespace

absl::StatusOr<Normalizer::Step> ReadPrecompiled(const JsonValue& component) {
  ASSIGN_OR_RETURN(const std::string* base64,
                   component.Required<std::string>("precompiled_charsmap"));
  auto map = std::make_shared<CharacterMap>();
  RETURN_IF_ERROR(map->Load(*base64));
  return [map](AlignedView in, AlignedText& out) { return map->Apply(in, out); };
}

}  // namespace onnxd::tokenizing
