#include "server/processors/text/pre_tokenizer.h"

#include <string>
#include <utility>

#include "absl/strings/str_format.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/processors/text/base/byte_alphabet.h"
#include "server/processors/text/base/pattern.h"

namespace onnxd::tokenizing {
namespace {

using Step = PreTokenizer::Step;

constexpr std::string_view kGpt2Words =
    R"('(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\p{White_Space}\p{L}\p{N}]+)"
    R"(|\p{White_Space}+(?!\P{White_Space})|\p{White_Space}+)";

// What becomes of the delimiters.
enum class Behavior : uint8_t {
  kRemoved,
  kIsolated,
  kMergedWithPrevious,
  kMergedWithNext,
  kContiguous,
};

absl::StatusOr<Behavior> ReadBehavior(const JsonValue& component) {
  ASSIGN_OR_RETURN(const std::string name, GetString(component, "behavior", "Isolated"));
  if (name == "Removed") return Behavior::kRemoved;
  if (name == "Isolated") return Behavior::kIsolated;
  if (name == "MergedWithPrevious") return Behavior::kMergedWithPrevious;
  if (name == "MergedWithNext") return Behavior::kMergedWithNext;
  if (name == "Contiguous") return Behavior::kContiguous;
  return Unsupported("the behavior %s", Quoted(name));
}

// Turns a text's matches into words. With `invert`, the delimiters are what lies between them.
class Cutter {
 public:
  Cutter(AlignedView text, Behavior behavior, bool invert, WordSink sink)
      : text_(text), behavior_(behavior), invert_(invert), sink_(sink) {}

  void Match(size_t begin, size_t end) {
    if (begin > end_) Extend(begin, invert_);
    Extend(end, !invert_);
  }

  void Finish() {
    if (text_.size() > end_) Extend(text_.size(), invert_);
    Cut();
  }

 private:
  bool JoinsPrevious(bool delimiter) const {
    if (behavior_ == Behavior::kContiguous) return delimiter == after_delimiter_;
    if (behavior_ == Behavior::kMergedWithPrevious) return delimiter && !after_delimiter_;
    return behavior_ == Behavior::kMergedWithNext && !delimiter && after_delimiter_;
  }

  void Extend(size_t end, bool delimiter) {
    if (!JoinsPrevious(delimiter)) Cut();
    end_ = end;
    after_delimiter_ = delimiter;
    if (delimiter && behavior_ == Behavior::kRemoved) begin_ = end;
  }

  void Cut() {
    if (begin_ < end_) sink_(text_.Slice(begin_, end_));
    begin_ = end_;
  }

  AlignedView text_;
  Behavior behavior_;
  bool invert_;
  WordSink sink_;
  // The word so far.
  size_t begin_ = 0;
  size_t end_ = 0;
  bool after_delimiter_ = false;
};

Step SplitAtPattern(Pattern pattern, Behavior behavior, bool invert) {
  return [=, pattern = std::move(pattern)](AlignedView in, AlignedText& buffer, WordSink next) {
    Cutter cutter(in, behavior, invert, next);
    pattern.ForEachMatch(in.text, buffer.budget(),
                         [&](size_t begin, size_t end) { cutter.Match(begin, end); });
    cutter.Finish();
  };
}

template <typename Class>
Step SplitAtClass(Class is_delimiter, Behavior behavior) {
  return [=](AlignedView in, AlignedText&, WordSink next) {
    Cutter cutter(in, behavior, false, next);
    for (size_t at = 0; at < in.size();) {
      const size_t begin = at;
      if (is_delimiter(NextChar(in.text, at))) cutter.Match(begin, at);
    }
    cutter.Finish();
  };
}

Step SplitAtCharacter(std::string_view delimiter, Behavior behavior) {
  size_t at = 0;
  return SplitAtClass([code = NextChar(delimiter, at)](char32_t c) { return c == code; }, behavior);
}

// WhitespaceSplit and then Punctuation, in one pass.
void SplitForBert(AlignedView in, AlignedText&, WordSink next) {
  size_t word = 0;
  for (size_t at = 0; at < in.size();) {
    const size_t begin = at;
    const char32_t c = NextChar(in.text, at);
    if (c >= 'a' && c <= 'z') continue;
    const bool space = IsWhitespace(c);
    if (!space && !IsPunctuation(c)) continue;
    if (word < begin) next(in.Slice(word, begin));
    if (!space) next(in.Slice(begin, at));
    word = at;
  }
  next(in.Slice(word, in.size()));
}

void AddLeadingSpace(AlignedView in, AlignedText& buffer, WordSink next) {
  if (in.text.starts_with(' ')) return next(in);
  buffer.Reset(in.size() + 1);
  buffer.Append(U' ', in.origins[0]);
  buffer.Append(in);
  next(buffer.view());
}

Step MarkSpaces(Metaspace settings) {
  return [settings = std::move(settings)](AlignedView in, AlignedText& buffer, WordSink next) {
    const std::string_view mark = settings.replacement;
    const bool prepend =
        settings.prepend == Metaspace::Prepend::kAlways ||
        (settings.prepend == Metaspace::Prepend::kFirst && in.origins[0].begin == 0);
    buffer.Reset(in.size() + mark.size());
    if (prepend && !in.text.starts_with(' ') && !in.text.starts_with(mark)) {
      buffer.Append(mark, in.origins[0]);
    }
    for (size_t at = 0; at < in.size();) {
      const size_t space = std::min(in.text.find(' ', at), in.size());
      buffer.Append(in.Slice(at, space));
      if (space < in.size()) buffer.Append(mark, in.origins[space]);
      at = space + 1;
    }
    next(buffer.view());
  };
}

}  // namespace

PreTokenizer::PreTokenizer(const JsonValue& file, Problems& problems) {
  ReadComponents(file, {"pre_tokenizer", "pretokenizers"}, problems,
                 [&](std::string_view type, const JsonValue& part) { return Add(type, part); });
}

absl::Status PreTokenizer::Add(std::string_view type, const JsonValue& component) {
  if (type == "ByteLevel") return AddByteLevel(component);
  if (type == "Metaspace") return AddMetaspace(component);
  Step step;
  if (type == "BertPreTokenizer") {
    step = SplitForBert;
  } else if (type == "WhitespaceSplit") {
    step = SplitAtClass([](char32_t c) { return IsWhitespace(c); }, Behavior::kRemoved);
  } else if (type == "Whitespace") {
    ASSIGN_OR_RETURN(Pattern words, Pattern::BuiltIn(absl::StrFormat(
                                        R"([%1$s]+|[^%1$s\p{White_Space}]+)", kWordCharacters)));
    step = SplitAtPattern(std::move(words), Behavior::kRemoved, true);
  } else if (type == "Digits") {
    ASSIGN_OR_RETURN(const bool individual, component.Get("individual_digits", false));
    step = SplitAtClass(IsNumeric, individual ? Behavior::kIsolated : Behavior::kContiguous);
  } else if (type == "Punctuation") {
    ASSIGN_OR_RETURN(const Behavior behavior, ReadBehavior(component));
    step = SplitAtClass(IsPunctuation, behavior);
  } else if (type == "CharDelimiterSplit") {
    ASSIGN_OR_RETURN(const std::string delimiter, RequiredCharacter(component, "delimiter"));
    step = SplitAtCharacter(delimiter, Behavior::kRemoved);
  } else if (type == "Split") {
    ASSIGN_OR_RETURN(Pattern pattern, Pattern::Read(component));
    ASSIGN_OR_RETURN(const Behavior behavior, ReadBehavior(component));
    ASSIGN_OR_RETURN(const bool invert, component.Get("invert", false));
    step = SplitAtPattern(std::move(pattern), behavior, invert);
  } else {
    return UnknownType();
  }
  steps_.push_back(std::move(step));
  return absl::OkStatus();
}

absl::Status PreTokenizer::AddByteLevel(const JsonValue& component) {
  ASSIGN_OR_RETURN(const bool add_prefix_space, component.Get("add_prefix_space", true));
  ASSIGN_OR_RETURN(const bool use_regex, component.Get("use_regex", true));
  if (add_prefix_space) steps_.emplace_back(AddLeadingSpace);
  if (use_regex) {
    ASSIGN_OR_RETURN(Pattern words, Pattern::BuiltIn(kGpt2Words));
    steps_.push_back(SplitAtPattern(std::move(words), Behavior::kIsolated, false));
  }
  steps_.emplace_back(
      [](AlignedView in, AlignedText& buffer, WordSink next) { next(SpellBytes(in, buffer)); });
  return absl::OkStatus();
}

absl::Status PreTokenizer::AddMetaspace(const JsonValue& component) {
  ASSIGN_OR_RETURN(const Metaspace settings, Metaspace::Read(component));
  ASSIGN_OR_RETURN(const bool split, component.Get("split", true));
  steps_.push_back(MarkSpaces(settings));
  if (split) steps_.push_back(SplitAtCharacter(settings.replacement, Behavior::kMergedWithNext));
  return absl::OkStatus();
}

PreTokenizer::Buffers PreTokenizer::MakeBuffers(WorkBudget& budget) const {
  Buffers buffers;
  for (size_t i = 0; i < steps_.size(); ++i) buffers.emplace_back(budget);
  return buffers;
}

void PreTokenizer::Run(size_t step, AlignedView text, Buffers& buffers, WordSink sink) const {
  if (text.text.empty()) return;
  if (step == steps_.size()) return sink(text);
  if (!buffers[step].budget().Spend(text.size())) return;
  steps_[step](text, buffers[step],
               [&](AlignedView piece) { Run(step + 1, piece, buffers, sink); });
}

}  // namespace onnxd::tokenizing
