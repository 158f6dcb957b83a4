// StringConcat, StringSplit, StringNormalizer, RegexFullMatch and com.microsoft's Tokenizer.
#include <utf8proc.h>

#include <algorithm>
#include <cstring>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "engine/base/memory.h"
#include "engine/base/text.h"
#include "engine/base/work_meter.h"
#include "engine/ops/common/operands.h"
#include "engine/ops/text/regex_search.h"
#include "re2/re2.h"
#include "utf8_validity.h"

namespace onnxd {
namespace {

using Pieces = std::vector<std::string_view>;
using Regex = std::unique_ptr<const RE2>;

Regex CompileRegex(NodeReader& node, std::string_view attribute, const std::string& pattern,
                   bool longest_match) {
  RE2::Options options(RE2::Quiet);
  options.set_longest_match(longest_match);
  auto regex = std::make_unique<RE2>(pattern, options);
  if (!regex->ok()) {
    node.Refuse(Invalid("attribute \"%s\" must be an RE2 expression, but %s is not: %s", attribute,
                        Quoted(pattern), Printable(regex->error())));
  }
  return regex;
}

absl::Status CheckUtf8(std::string_view text) {
  if (utf8_range::IsStructurallyValid(text)) return absl::OkStatus();
  return Invalid("the text must be UTF-8, but %s is not", Quoted(text));
}

bool StartsCharacter(char byte) { return (byte & 0xc0) != 0x80; }

// The position after the character that starts at `at`.
size_t NextCharacter(std::string_view text, size_t at) {
  do ++at;
  while (at < text.size() && !StartsCharacter(text[at]));
  return at;
}

// Output 0 gets the shape of input 0, plus a last axis that holds each string's pieces and then
// padding. `split` appends the pieces of one string.
absl::Status SplitStrings(RunContext& run, const Tensor& padding,
                          absl::FunctionRef<absl::Status(int64_t index, Pieces& pieces)> split) {
  const Tensor& input = run.input_tensor(0);
  // Reserve for the worst case: one piece per byte, in a vector whose capacity doubles.
  int64_t bytes = 0;
  for (const std::string& text : input.values<std::string>()) bytes += std::ssize(text) + 3;
  ASSIGN_OR_RETURN(const Reservation pieces_memory,
                   Reservation::Make(bytes * 2 * sizeof(std::string_view)));
  WorkMeter meter(run.parallel());
  Pieces pieces;
  std::vector<int64_t> starts = {0};
  int64_t max_pieces = 0;
  for (int64_t i = 0; i < input.size(); ++i) {
    if (meter.ShouldStop(std::ssize(input.data<std::string>()[i]) + 8)) return run.CheckInterrupt();
    RETURN_IF_ERROR(split(i, pieces));
    max_pieces = std::max(max_pieces, std::ssize(pieces) - starts.back());
    starts.push_back(std::ssize(pieces));
  }
  if (!run.has_output(0)) return absl::OkStatus();
  Shape shape = input.shape();
  shape.push_back(max_pieces);
  ASSIGN_OR_RETURN(Tensor* const output, run.AllocateOutput(0, DType::kString, shape));
  RETURN_IF_ERROR(CheckCopiesFit(padding, output->size()));
  for (int64_t i = 0; i < input.size(); ++i) {
    if (meter.ShouldStop(8 * max_pieces)) return run.CheckInterrupt();
    std::string* line = output->mutable_data<std::string>() + i * max_pieces;
    std::string* rest = std::copy(pieces.begin() + starts[i], pieces.begin() + starts[i + 1], line);
    if (padding) std::fill(rest, line + max_pieces, *padding.data<std::string>());
  }
  return absl::OkStatus();
}

Shape WithPiecesAxis(Shape shape) {
  shape.push_back(kUnknown);
  return shape;
}

class StringConcat final : public Operator {
 public:
  explicit StringConcat(NodeReader& /*node*/) {}

  absl::Status Infer(InferContext& ctx) const override {
    ASSIGN_OR_RETURN(const Shape shape, Broadcast(ctx.input(0).shape, ctx.input(1).shape));
    ctx.set_output_shape(0, shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& /*ctx*/) const override {
    return [](RunContext& run) {
      Tensor& output = run.output_tensor(0);
      ASSIGN_OR_RETURN(Tensor part, Tensor::Allocate(DType::kString, output.shape()));
      for (const int input : {0, 1}) {
        const Tensor& from = run.input_tensor(input);
        RETURN_IF_ERROR(CheckCopiesFit(from, 2 * output.size()));
        simd::StridedCopy::Broadcasting(DType::kString, from.shape(), output.shape())
            .Run(from.data(), (input == 0 ? output : part).mutable_data(), run.parallel());
      }
      run.parallel().ForRanges(output.size(), 1024, [&](int64_t begin, int64_t end, int) {
        for (int64_t i = begin; i < end; ++i) {
          output.mutable_data<std::string>()[i] += part.data<std::string>()[i];
        }
      });
      return absl::OkStatus();
    };
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    return ctx.BroadcastBatchAxis();
  }
};

class StringSplit final : public Operator {
 public:
  explicit StringSplit(NodeReader& node)
      : delimiter_(node.String("delimiter", "")), max_splits_(node.Int("maxsplit", -1)) {}

  DType OutputType(const NodeInfo& /*node*/, int output) const override {
    return output == 0 ? DType::kString : DType::kInt64;
  }

  absl::Status Infer(InferContext& ctx) const override {
    ctx.set_output_shape(0, WithPiecesAxis(ctx.input(0).shape));
    ctx.set_output_shape(1, ctx.input(0).shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& /*ctx*/) const override {
    return [this](RunContext& run) {
      return SplitStrings(run, Tensor(), [&](int64_t i, Pieces& pieces) {
        const int64_t before = std::ssize(pieces);
        Split(run.input<std::string>(0)[i], pieces);
        if (run.has_output(1)) run.output<int64_t>(1)[i] = std::ssize(pieces) - before;
        return absl::OkStatus();
      });
    };
  }

 private:
  // memmem takes linear time, which string_view::find does not promise.
  size_t FindDelimiter(std::string_view text) const {
    const void* found = memmem(text.data(), text.size(), delimiter_.data(), delimiter_.size());
    return found == nullptr ? std::string_view::npos
                            : static_cast<const char*>(found) - text.data();
  }

  void Split(std::string_view text, Pieces& pieces) const {
    const bool at_spaces = delimiter_.empty();
    if (at_spaces) text = absl::StripAsciiWhitespace(text);
    if (at_spaces && text.empty()) return;
    for (int64_t splits = 0; splits != max_splits_; ++splits) {
      const size_t at = at_spaces ? text.find_first_of(" \t\n\v\f\r") : FindDelimiter(text);
      if (at == std::string_view::npos) break;
      pieces.push_back(text.substr(0, at));
      text.remove_prefix(at + delimiter_.size());
      if (at_spaces) text = absl::StripLeadingAsciiWhitespace(text);
    }
    pieces.push_back(text);
  }

  std::string delimiter_;
  int64_t max_splits_;
};

enum class LetterCase : uint8_t { kKept, kLower, kUpper };

// Unicode's one-to-one case mappings. The C library's mappings need locale files, which minimal
// container images lack.
utf8proc_int32_t InCase(utf8proc_int32_t letter, bool lower) {
  // utf8proc would give the capital sharp s, which is not Unicode's default.
  constexpr utf8proc_int32_t kSharpS = 0xDF;
  if (letter == kSharpS) return letter;
  return lower ? utf8proc_tolower(letter) : utf8proc_toupper(letter);
}

absl::StatusOr<std::string> InCase(std::string_view text, LetterCase letter_case) {
  if (letter_case == LetterCase::kKept) return std::string(text);
  const bool lower = letter_case == LetterCase::kLower;
  if (std::ranges::all_of(text, absl::ascii_isascii)) {
    return lower ? absl::AsciiStrToLower(text) : absl::AsciiStrToUpper(text);
  }
  RETURN_IF_ERROR(CheckUtf8(text));
  std::string changed;
  for (size_t at = 0; at < text.size();) {
    utf8proc_int32_t letter = 0;
    at += utf8proc_iterate(reinterpret_cast<const uint8_t*>(&text[at]), text.size() - at, &letter);
    uint8_t bytes[4];
    changed.append(bytes, bytes + utf8proc_encode_char(InCase(letter, lower), bytes));
  }
  return changed;
}

class StringNormalizer final : public Operator {
 public:
  explicit StringNormalizer(NodeReader& node)
      : output_case_(
            node.Choice<LetterCase>("case_change_action", {{"NONE", LetterCase::kKept},
                                                           {"LOWER", LetterCase::kLower},
                                                           {"UPPER", LetterCase::kUpper}})),
        stop_case_(node.Bool("is_case_sensitive", false) ? LetterCase::kKept : LetterCase::kLower) {
    const std::string locale = node.String("locale", "");
    if (absl::StartsWithIgnoreCase(locale, "tr") || absl::StartsWithIgnoreCase(locale, "az")) {
      node.Refuse(Unsupported(
          "locale %s has case rules of its own, and only Unicode's default ones are supported",
          Quoted(locale)));
    }
    const std::vector<std::string> words = node.Strings("stopwords");
    for (const std::string& word : words) {
      absl::StatusOr<std::string> key = InCase(word, stop_case_);
      node.Refuse(At("attribute \"stopwords\"", key.status()));
      if (key.ok()) stop_words_.insert(*std::move(key));
    }
  }

  absl::Status Infer(InferContext& ctx) const override {
    Shape shape = ctx.input(0).shape;
    if (shape.size() != 1 && (shape.size() != 2 || SurelyDiffer(shape[0], 1))) {
      return Invalid("the input must have shape [C] or [1,C], but has %s", ShapeString(shape));
    }
    if (!stop_words_.empty()) shape.back() = kUnknown;
    ctx.set_output_shape(0, shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& /*ctx*/) const override {
    return [this](RunContext& run) {
      std::vector<std::string> kept;
      WorkMeter meter(run.parallel());
      for (const std::string& text : run.input_tensor(0).values<std::string>()) {
        if (meter.ShouldStop(4 * std::ssize(text) + 16)) return run.CheckInterrupt();
        if (!stop_words_.empty()) {
          ASSIGN_OR_RETURN(const std::string key, InCase(text, stop_case_));
          if (stop_words_.contains(key)) continue;
        }
        ASSIGN_OR_RETURN(kept.emplace_back(), InCase(text, output_case_));
      }
      if (kept.empty()) kept.emplace_back();
      Shape shape = run.input_tensor(0).shape();
      shape.back() = std::ssize(kept);
      ASSIGN_OR_RETURN(Tensor* const output, run.AllocateOutput(0, DType::kString, shape));
      std::ranges::move(kept, output->mutable_data<std::string>());
      return absl::OkStatus();
    };
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    return stop_words_.empty() && ctx.input(0).rank() == 1 ? ctx.SoleBatchAxis(0) : std::nullopt;
  }

 private:
  LetterCase output_case_;
  LetterCase stop_case_;
  absl::flat_hash_set<std::string> stop_words_;
};

class RegexFullMatch final : public Operator {
 public:
  explicit RegexFullMatch(NodeReader& node)
      : regex_(CompileRegex(node, "pattern", node.String("pattern"), false)) {}

  DType OutputType(const NodeInfo& /*node*/, int /*output*/) const override { return DType::kBool; }

  absl::Status Infer(InferContext& ctx) const override {
    ctx.set_output_shape(0, ctx.input(0).shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& /*ctx*/) const override {
    return [this](RunContext& run) {
      bool* matches = run.output<bool>(0);
      for (const std::string& text : run.input_tensor(0).values<std::string>()) {
        ASSIGN_OR_RETURN(const auto match, SearchRegex(*regex_, text, 0, RE2::ANCHOR_BOTH, run));
        *matches++ = match.has_value();
      }
      return absl::OkStatus();
    };
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    return ctx.SoleBatchAxis(0);
  }

 private:
  Regex regex_;
};

class Tokenizer final : public Operator {
 public:
  explicit Tokenizer(NodeReader& node)
      : marked_(node.Bool("mark")),
        min_characters_(node.Int("mincharnum")),
        padding_(node.String("pad_value")) {
    if (min_characters_ < 1) {
      node.Refuse(
          Invalid("attribute \"mincharnum\" must be 1 or more, but is %d", min_characters_));
    }
    const std::vector<std::string> separators = node.Strings("separators");
    const std::string token = node.String("tokenexp", "");
    if (separators.empty() == token.empty()) {
      node.Refuse(
          Invalid("exactly one of the attributes \"separators\" and \"tokenexp\" must be given"));
    } else if (token == "." || separators == std::vector<std::string>{""}) {
      token_ = CompileRegex(node, "tokenexp", "(?s).", true);
    } else if (!token.empty()) {
      token_ = CompileRegex(node, "tokenexp", token, true);
    } else {
      for (const std::string& separator : separators) {
        separators_.push_back(CompileRegex(node, "separators", separator, true));
      }
    }
  }

  absl::Status Infer(InferContext& ctx) const override {
    RETURN_IF_ERROR(CheckRank(ctx.input(0), "the input", 1, 2));
    ctx.set_output_shape(0, WithPiecesAxis(ctx.input(0).shape));
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& /*ctx*/) const override {
    return [this](RunContext& run) {
      return SplitStrings(
          run, Tensor::Borrow(DType::kString, {}, &padding_), [&](int64_t i, Pieces& pieces) {
            const std::string& text = run.input<std::string>(0)[i];
            RETURN_IF_ERROR(CheckUtf8(text));
            if (marked_) pieces.emplace_back("\x02");
            RETURN_IF_ERROR(token_ ? FindTokens(text, run, pieces) : Separate(text, run, pieces));
            if (marked_) pieces.emplace_back("\x03");
            return absl::OkStatus();
          });
    };
  }

 private:
  bool IsLongEnough(std::string_view piece) const {
    return std::ranges::count_if(piece, StartsCharacter) >= min_characters_;
  }

  absl::Status FindTokens(std::string_view text, RunContext& run, Pieces& pieces) const {
    for (size_t from = 0;;) {
      ASSIGN_OR_RETURN(const auto match, SearchRegex(*token_, text, from, RE2::UNANCHORED, run));
      if (!match) break;
      const size_t at = match->data() - text.data();
      const bool taken = IsLongEnough(*match);
      if (taken) pieces.push_back(*match);
      from = taken ? at + match->size() : NextCharacter(text, at);
    }
    return absl::OkStatus();
  }

  // Each separator splits the pieces that the earlier separators produced.
  absl::Status Separate(std::string_view whole, RunContext& run, Pieces& pieces) const {
    Pieces parts = {whole};
    for (const Regex& separator : separators_) {
      for (const std::string_view text : std::exchange(parts, {})) {
        for (size_t from = 0; from < text.size();) {
          ASSIGN_OR_RETURN(const auto found,
                           SearchRegex(*separator, text, from, RE2::UNANCHORED, run));
          const std::string_view match = found.value_or(text.substr(text.size()));
          const size_t at = match.data() - text.data();
          if (IsLongEnough(text.substr(from, at - from)))
            parts.push_back(text.substr(from, at - from));
          from = match.empty() ? NextCharacter(text, at) : at + match.size();
        }
      }
    }
    pieces.insert(pieces.end(), parts.begin(), parts.end());
    return absl::OkStatus();
  }

  bool marked_;
  int64_t min_characters_;
  std::string padding_;
  Regex token_;
  std::vector<Regex> separators_;
};

}  // namespace

void RegisterStringOps(OperatorRegistry& ops) {
  ops.Add({.name = "StringConcat", .versions = {20}, .make = FromNode<StringConcat>});
  ops.Add({.name = "StringSplit", .versions = {20}, .make = FromNode<StringSplit>});
  ops.Add({.name = "StringNormalizer",
           .versions = {10},
           .make = FromNode<StringNormalizer>,
           .note = "Case follows Unicode's default rules; Turkish and Azeri locales are refused."});
  ops.Add({.name = "RegexFullMatch", .versions = {20}, .make = FromNode<RegexFullMatch>});
  ops.Add({.name = "Tokenizer",
           .domain = kMicrosoftDomain,
           .versions = {1},
           .types = {DType::kString},
           .make = FromNode<Tokenizer>});
}

}  // namespace onnxd
