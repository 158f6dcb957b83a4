// An input is a tokenizer.json or a vocab.txt, a zero byte and a text. Another zero byte starts the
// second text of a pair. The file must load or be refused, and every token must lie in its text.
#include <algorithm>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_split.h"
#include "engine/base/status.h"
#include "server/processors/text/base/unicode.h"
#include "server/processors/text/tokenizer.h"
#include "tests/fuzz/fuzzer.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace onnxd::fuzz {
namespace {

bool IsUtf8(std::string_view text) { return tokenizing::ValidUtf8Prefix(text) == text.size(); }

absl::StatusOr<std::unique_ptr<Tokenizer>> Load(std::string_view file) {
  if (!file.starts_with('{')) return MakeBertTokenizer(file, JsonValue{JsonValue::Object()});
  ASSIGN_OR_RETURN(const JsonTree tree, ParseJsonFile(std::string(file)));
  return MakeTokenizer(tree.root);
}

bool LiesIn(const Token& token, std::string_view text) {
  const auto is_boundary = [&](size_t at) {
    return at == text.size() || (at < text.size() && !tokenizing::IsContinuation(text[at]));
  };
  return token.begin <= token.end && is_boundary(token.begin) && is_boundary(token.end);
}

void Encode(const Tokenizer& tokenizer, std::string_view text, std::optional<std::string_view> pair,
            const EncodeOptions& options) {
  const absl::StatusOr<Encoding> encoding = tokenizer.Encode(text, pair, options);
  RequireNotInternal(encoding.status());
  if (!encoding.ok()) return;
  Require(IsUtf8(text) && IsUtf8(pair.value_or("")), "broken UTF-8 is refused");
  const int64_t length = std::ssize(encoding->tokens);
  Require(options.max_tokens == 0 ? length == encoding->full_length
                                  : length <= std::min(options.max_tokens, encoding->full_length),
          "only truncation drops tokens, and it keeps to its limit");
  std::vector<std::string_view> spellings;
  for (const Token& token : encoding->tokens) {
    Require(token.id >= 0 && token.id < tokenizer.vocabulary_size(), "ids are in the vocabulary");
    Require(LiesIn(token, text) || LiesIn(token, pair.value_or("")), "offsets are in the text");
    if (spellings.size() < 64) spellings.push_back(tokenizer.TokenText(token.id));
  }
  Require(IsUtf8(tokenizer.Join(spellings)), "joined tokens are UTF-8");
}

void Try(std::string_view input) {
  const std::vector<std::string_view> parts = absl::StrSplit(input, absl::MaxSplits('\0', 2));
  const absl::StatusOr<std::unique_ptr<Tokenizer>> tokenizer = Load(parts[0]);
  RequireNotInternal(tokenizer.status());
  if (!tokenizer.ok() || parts.size() < 2) return;
  std::optional<std::string_view> pair;
  if (parts.size() == 3) pair = parts[2];
  Encode(**tokenizer, parts[1], pair, {});
  Encode(**tokenizer, parts[1], pair,
         {.add_special_tokens = input.size() % 2 == 0,
          .max_tokens = 1 + std::ssize(input) % 13,
          .truncate_left = input.size() % 3 == 0});
  Require(IsUtf8((*tokenizer)->Join(std::span(parts).subspan(1))), "any bytes join into UTF-8");
}

// Most changes to raw bytes would only break the JSON. So this mostly picks the texts, or what lies
// between two quotes.
std::string_view PartToMutate(std::string_view input, unsigned seed) {
  std::minstd_rand dice(seed);
  const size_t file_size = input.find('\0');
  const auto choice = dice() % 8;
  if (file_size == 0 || file_size == std::string_view::npos || choice == 0) return input;
  if (choice < 4) return input.substr(file_size + 1);
  const std::string_view file = input.substr(0, file_size);
  const size_t begin = file.rfind('"', dice() % file_size) + 1;
  return file.substr(begin, file.find('"', begin) - begin);
}

}  // namespace
}  // namespace onnxd::fuzz

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  const std::string_view input = onnxd::fuzz::AsText(data, size);
  const std::string_view part = onnxd::fuzz::PartToMutate(input, seed);
  if (part.empty() || size >= max_size) return LLVMFuzzerMutate(data, size, max_size);
  const size_t begin = part.data() - input.data();
  const std::string tail(input.substr(begin + part.size()));
  const size_t end =
      begin + LLVMFuzzerMutate(data + begin, part.size(), max_size - begin - tail.size());
  std::ranges::copy(tail, data + end);
  return end + tail.size();
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  onnxd::SetMemoryBudget(onnxd::fuzz::kMemoryBudget);
  onnxd::fuzz::Try(onnxd::fuzz::AsText(data, size));
  onnxd::fuzz::Require(onnxd::MemoryInUse() == 0, "all memory is given back");
  return 0;
}
