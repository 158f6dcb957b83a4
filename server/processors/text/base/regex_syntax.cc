#include "server/processors/text/base/regex_syntax.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/processors/text/base/unicode.h"

namespace onnxd::tokenizing {
namespace {

constexpr std::string_view kWord = R"(\p{Alphabetic}\p{M}\p{Nd}\p{Pc})";
// Outside brackets, Oniguruma's \w also takes Latin-1's superscripts and fractions.
constexpr std::string_view kLatin1Numbers = R"(\xB2\xB3\xB9\xBC-\xBE)";

constexpr std::pair<std::string_view, std::string_view> kPosixClasses[] = {
    {"[:alnum:]", R"(\p{Alphabetic}\p{Nd})"},
    {"[:alpha:]", R"(\p{Alphabetic})"},
    {"[:digit:]", R"(\p{Nd})"},
    {"[:lower:]", R"(\p{Lowercase})"},
    {"[:space:]", R"(\p{White_Space})"},
    {"[:upper:]", R"(\p{Uppercase})"},
    {"[:word:]", kWord},
};

absl::Status Lacks(std::string_view syntax) {
  return Unsupported("%s in its regular expression", Printable(syntax));
}

class Translator {
 public:
  Translator(std::string_view source, absl::FunctionRef<bool(std::string_view)> is_script)
      : rest_(source), is_script_(is_script) {}

  absl::StatusOr<TranslatedRegex> Run() {
    while (!rest_.empty()) RETURN_IF_ERROR(class_depth_ > 0 ? ClassItem() : Item());
    return TranslatedRegex{out_, longest_repeat_};
  }

 private:
  std::string_view Take(size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(taken.size());
    return taken;
  }
  std::string_view TakeChar() { return rest_.empty() ? rest_ : Take(CharSize(rest_[0])); }
  // Takes "{...}" and gives what is inside. Empty if that does not come next.
  std::string_view TakeBraces() {
    const size_t end = rest_.find('}');
    if (!rest_.starts_with('{') || end == std::string_view::npos) return {};
    return Take(end + 1).substr(1, end - 1);
  }

  absl::Status Item() {
    const char c = rest_[0];
    if (c == '{' && Interval()) return absl::OkStatus();
    if (c == ')' && !groups_.empty()) {
      atom_ = groups_.back();
      groups_.pop_back();
    } else if (c != '*' && c != '+' && c != '?') {
      atom_ = out_.size();
    }
    if (c == '\\') return Escape();
    if (c == '(') return OpenGroup();
    if (c == '[') return OpenClass();
    if (c == '{') out_ += '\\';
    out_ += TakeChar();
    return absl::OkStatus();
  }

  // False if the brace is a literal one.
  bool Interval() {
    const size_t end = rest_.find_first_not_of("0123456789,", 1);
    if (end == std::string_view::npos || rest_[end] != '}') return false;
    const std::string_view bounds = rest_.substr(1, end - 1);
    const auto commas = std::ranges::count(bounds, ',');
    if (commas > 1 || std::ssize(bounds) == commas) return false;
    if (size_t least = 0; absl::SimpleAtoi(bounds.substr(0, bounds.find(',')), &least)) {
      longest_repeat_ = std::max(longest_repeat_, least);
    }
    out_ += Take(end + 1);
    // In Oniguruma {N,M}+ is not possessive and {N}? is not lazy: each repeats the repeat.
    if (rest_.starts_with('+') || (commas == 0 && rest_.starts_with('?'))) {
      out_.insert(atom_, "(?:");
      out_ += ')';
    }
    return true;
  }

  absl::Status OpenGroup() {
    groups_.push_back(out_.size());
    if (rest_.starts_with("(*")) return Lacks("(*");
    if (!rest_.starts_with("(?")) {
      out_ += Take(1);
      return absl::OkStatus();
    }
    for (const std::string_view start : {"(?:", "(?=", "(?!", "(?>", "(?<", "(?i:", "(?-i:"}) {
      if (!rest_.starts_with(start)) continue;
      out_ += Take(start.size());
      return absl::OkStatus();
    }
    if (absl::ConsumePrefix(&rest_, "(?m:")) {
      out_ += "(?s:";
    } else if (out_.empty() && rest_.starts_with("(?i)")) {
      // Anywhere else, the two disagree on whether it takes in the alternatives that follow.
      out_ += Take(3);
    } else {
      return Lacks(rest_.substr(0, 4));
    }
    return absl::OkStatus();
  }

  absl::Status OpenClass() {
    ++class_depth_;
    out_ += Take(rest_.starts_with("[^") ? 2 : 1);
    if (!rest_.empty() && absl::StrContains("]-:.=", rest_[0])) {
      absl::StrAppend(&out_, "\\", Take(1));
    }
    return absl::OkStatus();
  }

  absl::Status ClassItem() {
    const char c = rest_[0];
    if (c == '\\') return Escape();
    if (rest_.starts_with("[:") && absl::StrContains(rest_, ":]")) {
      const std::string_view name = Take(rest_.find(":]") + 2);
      for (const auto& [posix, members] : kPosixClasses) {
        if (name != posix) continue;
        out_ += members;
        return absl::OkStatus();
      }
      return Lacks(name);
    }
    if (c == '[') return OpenClass();
    if (c == ']') --class_depth_;
    // Doubled, these are set operations in PCRE2 alone.
    if (c == '|' || c == '~' || (c == '-' && out_.ends_with('-'))) out_ += '\\';
    out_ += TakeChar();
    return absl::OkStatus();
  }

  // Nests classes only where it must, since PCRE2 refuses those beside a look-behind.
  void AppendSet(std::string_view members, bool negated) {
    if (class_depth_ > 0 && !negated) {
      out_ += members;
    } else {
      absl::StrAppend(&out_, negated ? "[^" : "[", members, "]");
    }
  }

  absl::Status Escape() {
    rest_.remove_prefix(1);
    const std::string_view name = TakeChar();
    if (name.empty()) return Invalid("its regular expression ends in a backslash");
    const char c = name[0];
    const bool in_class = class_depth_ > 0;
    const std::string word = absl::StrCat(kWord, in_class ? "" : kLatin1Numbers);
    if (!absl::ascii_isalnum(c) || absl::StrContains("tnrfaedDAzZR", c) || (c == 'b' && in_class)) {
      absl::StrAppend(&out_, "\\", name);
    } else if (c == 's' || c == 'S') {
      // PCRE2's own also takes U+180E.
      absl::StrAppend(&out_, c == 's' ? "\\p" : "\\P", "{White_Space}");
    } else if (c == 'w' || c == 'W') {
      AppendSet(word, c == 'W');
    } else if (c == 'h' || c == 'H') {
      AppendSet(R"(\p{ASCII_Hex_Digit})", c == 'H');
    } else if (c == 'b' || c == 'B') {
      absl::StrAppendFormat(&out_, "(?:(?<=[%1$s])(?%2$c[%1$s])|(?<![%1$s])(?%3$c[%1$s]))", word,
                            c == 'b' ? '!' : '=', c == 'b' ? '=' : '!');
    } else if (c == 'v') {
      out_ += "\\x0B";
    } else if (c == 'u') {
      const std::string_view digits = Take(4);
      if (digits.size() < 4 || !std::ranges::all_of(digits, absl::ascii_isxdigit)) {
        return Invalid("\\u in its regular expression needs four hexadecimal digits");
      }
      absl::StrAppend(&out_, "\\x{", digits, "}");
    } else if (c == 'x') {
      // Without braces, \x80 and above are bytes in Oniguruma and characters in PCRE2.
      const std::string_view digits = TakeBraces();
      if (digits.empty() && (rest_.empty() || rest_[0] < '0' || rest_[0] > '7')) {
        return Lacks(absl::StrCat("\\x", rest_.substr(0, 2)));
      }
      const size_t size = rest_.size() > 1 && absl::ascii_isxdigit(rest_[1]) ? 2 : 1;
      absl::StrAppend(&out_, "\\x{", digits.empty() ? Take(size) : digits, "}");
    } else if ((c == 'p' || c == 'P') && rest_.starts_with('{')) {
      std::string_view property = TakeBraces();
      const bool negated = absl::ConsumePrefix(&property, "^") != (c == 'P');
      // By a script's bare name, PCRE2 means the Script_Extensions property.
      absl::StrAppend(&out_, negated ? "\\P{" : "\\p{", is_script_(property) ? "sc:" : "", property,
                      "}");
    } else {
      return Lacks(absl::StrCat("\\", name));
    }
    return absl::OkStatus();
  }

  std::string_view rest_;
  absl::FunctionRef<bool(std::string_view)> is_script_;
  std::string out_;
  // Where in `out_` the open groups start, and the item that a quantifier would repeat.
  std::vector<size_t> groups_;
  size_t atom_ = 0;
  int class_depth_ = 0;
  size_t longest_repeat_ = 0;
};

}  // namespace

absl::StatusOr<TranslatedRegex> TranslateRegex(
    std::string_view source, absl::FunctionRef<bool(std::string_view)> is_script) {
  return Translator(source, is_script).Run();
}

}  // namespace onnxd::tokenizing
