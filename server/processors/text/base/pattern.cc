#include "server/processors/text/base/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <cstdint>
#include <cstring>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/processors/text/base/regex_syntax.h"
#include "server/processors/text/base/unicode.h"

namespace onnxd::tokenizing {
namespace {

constexpr size_t kMaxRegexBytes = 8 << 10;
// For backtracking. The first is kept by each thread, and the second is taken when that runs out.
constexpr uint32_t kSmallHeapKib = 32;
constexpr uint32_t kLargeHeapKib = 16 << 10;

struct Free {
  void operator()(pcre2_code* code) const { pcre2_code_free(code); }
  void operator()(pcre2_compile_context* context) const { pcre2_compile_context_free(context); }
  void operator()(pcre2_match_context* context) const { pcre2_match_context_free(context); }
  void operator()(pcre2_match_data* data) const { pcre2_match_data_free(data); }
};
template <typename T>
using Owned = std::unique_ptr<T, Free>;

std::string ErrorText(int error) {
  PCRE2_UCHAR text[256] = {};
  pcre2_get_error_message(error, text, sizeof(text));
  return reinterpret_cast<const char*>(text);
}

absl::StatusOr<Owned<pcre2_code>> Compile(const std::string& regex, uint32_t options) {
  const Owned<pcre2_compile_context> context(pcre2_compile_context_create(nullptr));
  if (context == nullptr) return absl::ResourceExhaustedError(ErrorText(PCRE2_ERROR_NOMEMORY));
  pcre2_set_newline(context.get(), PCRE2_NEWLINE_LF);
  pcre2_set_bsr(context.get(), PCRE2_BSR_UNICODE);
  options |= PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_ALT_EXTENDED_CLASS |
             PCRE2_NEVER_BACKSLASH_C | PCRE2_NO_AUTO_CAPTURE;
  int error = 0;
  PCRE2_SIZE position = 0;
  Owned<pcre2_code> code(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(regex.c_str()), regex.size(),
                                       options, &error, &position, context.get()));
  if (error == PCRE2_ERROR_INTERNAL_BAD_CODE_LOOKBEHINDS) {
    return Unsupported("both nested classes and a look-behind or \\b in its regular expression");
  }
  if (code == nullptr) return Invalid("%s", ErrorText(error));
  return code;
}

bool IsScript(std::string_view name) { return Compile(absl::StrCat("\\p{sc:", name, "}"), 0).ok(); }

// PCRE2's match limit starts again at each position and ignores simple repeats, so it lets a*b take
// quadratic time. This is called before each item of the expression, and counts the distance moved.
struct Meter {
  static int Count(pcre2_callout_block* block, void* self) {
    auto& meter = *static_cast<Meter*>(self);
    const size_t from = std::exchange(meter.position, block->current_position);
    const size_t distance = std::max(from, meter.position) - std::min(from, meter.position);
    return meter.budget.Spend(meter.steps_per_item + distance) ? 0 : PCRE2_ERROR_CALLOUT;
  }

  WorkBudget& budget;
  size_t steps_per_item;
  size_t position;
};

struct Match {
  size_t begin;
  size_t end;
};

// PCRE2's state for one search at a time.
class Matcher {
 public:
  explicit Matcher(uint32_t heap_kib)
      : data_(pcre2_match_data_create(1, nullptr)), context_(pcre2_match_context_create(nullptr)) {
    if (context_ == nullptr) return;
    pcre2_set_heap_limit(context_.get(), heap_kib);
    pcre2_set_match_limit(context_.get(), UINT32_MAX);
  }

  // Returns PCRE2's code, which is negative unless `match` was set.
  int Search(const pcre2_code* code, std::string_view text, uint32_t options, Meter meter,
             Match& match) {
    if (data_ == nullptr || context_ == nullptr) return PCRE2_ERROR_NOMEMORY;
    pcre2_set_callout(context_.get(), Meter::Count, &meter);
    const int result =
        pcre2_match(code, reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), meter.position,
                    options | PCRE2_NO_UTF_CHECK, data_.get(), context_.get());
    const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(data_.get());
    if (result >= 0) match = {bounds[0], bounds[1]};
    return result;
  }

 private:
  Owned<pcre2_match_data> data_;
  Owned<pcre2_match_context> context_;
};

}  // namespace

class Pattern::Regex {
 public:
  static absl::StatusOr<std::shared_ptr<const Regex>> Make(const std::string& source,
                                                           uint32_t options,
                                                           size_t steps_per_item) {
    auto regex = std::make_shared<Regex>();
    regex->steps_per_item_ = steps_per_item;
    ASSIGN_OR_RETURN(regex->code_, Compile(source, options));
    // Where the system forbids generated code this fails, and searches use the interpreter.
    pcre2_jit_compile(regex->code_.get(), PCRE2_JIT_COMPLETE);
    size_t size = 0;
    size_t jit_size = 0;
    pcre2_pattern_info(regex->code_.get(), PCRE2_INFO_SIZE, &size);
    pcre2_pattern_info(regex->code_.get(), PCRE2_INFO_JITSIZE, &jit_size);
    ASSIGN_OR_RETURN(regex->memory_, Reservation::Make(static_cast<int64_t>(size + jit_size)));
    return regex;
  }

  std::optional<Match> Find(std::string_view text, size_t from, WorkBudget& budget) const {
    thread_local Matcher matcher(kSmallHeapKib);
    const Meter meter = {budget, steps_per_item_, from};
    Match match = {};
    int result = matcher.Search(code_.get(), text, 0, meter, match);
    if (result == PCRE2_ERROR_JIT_STACKLIMIT || result == PCRE2_ERROR_HEAPLIMIT) {
      // PCRE2 copies its heap when it grows it.
      Reservation memory;
      if (!budget.Hold(2 * (size_t{kLargeHeapKib} << 10), memory)) return std::nullopt;
      result = Matcher(kLargeHeapKib).Search(code_.get(), text, PCRE2_NO_JIT, meter, match);
    }
    if (result >= 0) return match;
    if (result != PCRE2_ERROR_NOMATCH) {
      budget.Fail(
          Invalid("the tokenizer's regular expression fails on this text: %s", ErrorText(result)));
    }
    return std::nullopt;
  }

 private:
  Owned<pcre2_code> code_;
  size_t steps_per_item_ = 1;
  Reservation memory_;
};

absl::StatusOr<Pattern> Pattern::Read(const JsonValue& component) {
  const JsonValue* member = component.Find("pattern");
  if (member == nullptr) return Invalid("\"pattern\" is missing");
  const bool literal = member->Find("String") != nullptr;
  ASSIGN_OR_RETURN(const std::string* source,
                   member->Required<std::string>(literal ? "String" : "Regex"));
  if (source->size() > kMaxRegexBytes) {
    return Invalid("its pattern has %d bytes; at most %d are allowed", source->size(),
                   kMaxRegexBytes);
  }
  if (literal && !source->empty()) return Literal(*source);
  ASSIGN_OR_RETURN(const TranslatedRegex translated, TranslateRegex(*source, IsScript));
  // An item such as a{1000} may read far and then fail, which the meter does not see.
  const size_t steps_per_item = 1 + translated.longest_repeat / 8;
  auto regex = Regex::Make(translated.pattern, PCRE2_AUTO_CALLOUT, steps_per_item);
  if (absl::IsUnimplemented(regex.status())) return regex.status();
  if (!regex.ok()) return At(absl::StrCat("the pattern ", Quoted(*source)), regex.status());
  Pattern pattern;
  pattern.regex_ = *std::move(regex);
  return pattern;
}

Pattern Pattern::Literal(std::string text) {
  Pattern pattern;
  pattern.literal_ = std::move(text);
  return pattern;
}

absl::StatusOr<Pattern> Pattern::BuiltIn(std::string_view regex) {
  Pattern pattern;
  ASSIGN_OR_RETURN(pattern.regex_, Regex::Make(std::string(regex), 0, 1));
  return pattern;
}

void Pattern::ForEachMatch(std::string_view text, WorkBudget& budget,
                           absl::FunctionRef<void(size_t, size_t)> found) const {
  if (text.empty()) return;
  if (regex_ == nullptr) {
    // Unlike string_view::find, memmem takes linear time.
    for (size_t from = 0; budget.Spend(1);) {
      const void* match =
          memmem(text.data() + from, text.size() - from, literal_.data(), literal_.size());
      if (match == nullptr) return;
      const size_t begin = static_cast<const char*>(match) - text.data();
      from = begin + literal_.size();
      found(begin, from);
    }
    return;
  }
  size_t last_end = std::string_view::npos;
  for (size_t from = 0; budget.Spend(1);) {
    const std::optional<Match> match = regex_->Find(text, from, budget);
    if (!match) return;
    // An empty match right after another match does not count.
    if (match->end != last_end) {
      found(match->begin, match->end);
      from = last_end = match->end;
    } else if (from < text.size()) {
      from += CharSize(text[from]);
    }
    if (last_end == text.size()) return;
  }
}

}  // namespace onnxd::tokenizing
