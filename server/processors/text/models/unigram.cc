// SentencePiece's Unigram model: the split whose tokens have the highest sum of scores, by Viterbi.
#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "engine/base/status.h"
#include "server/processors/text/base/components.h"
#include "server/processors/text/base/unicode.h"
#include "server/processors/text/models/subword_model.h"

namespace onnxd::tokenizing {
namespace {

// How far below the lowest score an unknown character is.
constexpr double kUnknownPenalty = 10;

// `tokenizers` reads a number by rounding its digits to a double and dividing by a power of ten,
// which can be off by one unit in the last place. That decides between splits that would tie, such
// as "00" "0" and "0" "00". Files hold the shortest digits, so the same error can be made here.
double AsTokenizersReads(double score) {
  constexpr int kMaxExactPower = 22;
  char text[48];
  const auto [end, error] =
      std::to_chars(text, text + sizeof(text), std::abs(score), std::chars_format::fixed);
  const char* point = std::find(text, end, '.');
  if (error != std::errc() || point == end || end - point - 1 > kMaxExactPower) return score;
  uint64_t digits = 0;
  double power = 1;
  for (const char* c = text; c < end; ++c) {
    if (c != point) digits = 10 * digits + (*c - '0');
    if (c > point) power *= 10;
  }
  return std::copysign(static_cast<double>(digits) / power, score);
}

class Unigram : public SubwordModel {
 public:
  Unigram(Vocabulary vocabulary, int32_t unknown_id, std::vector<double> scores, Reservation memory,
          bool byte_fallback)
      : SubwordModel(std::move(vocabulary), unknown_id),
        memory_(std::move(memory)),
        scores_(std::move(scores)),
        unknown_score_(std::ranges::min(scores_) - kUnknownPenalty) {
    byte_tokens_.fill(kNoId);
    if (byte_fallback) byte_tokens_ = this->vocabulary().ByteTokens();
  }

  void Tokenize(std::string_view word, WorkBudget& budget, SubwordSink sink) const override {
    Reservation memory;
    if (!budget.Hold((word.size() + 1) * sizeof(Path), memory)) return;
    Paths paths(word.size() + 1);
    if (!FindBestPaths(word, budget, paths)) return;
    // Turns the best path's links around, so that each token is found at its start.
    Path token = paths.back();
    for (auto end = static_cast<uint32_t>(word.size()); end > 0;) {
      const uint32_t begin = std::exchange(token.link, end);
      std::swap(token, paths[begin]);
      end = begin;
    }
    for (size_t begin = 0, end = 0; begin < word.size(); begin = end) {
      end = paths[begin].link;
      if (paths[begin].id != unknown_id()) {
        sink(paths[begin].id, begin, end);
        continue;
      }
      while (end < word.size() && paths[end].id == unknown_id()) end = paths[end].link;
      WriteUnknown(word, begin, end, sink);
    }
  }

  std::string_view Spelling(int32_t id, std::string_view source) const override {
    return id == unknown_id() ? source : vocabulary().Text(id);
  }

 private:
  // The best way to split the word up to one position.
  struct Path {
    double score = 0;
    // The last token, and where it starts.
    int32_t id = kNoId;
    uint32_t link = 0;
  };
  using Paths = absl::InlinedVector<Path, 64>;

  bool FindBestPaths(std::string_view word, WorkBudget& budget, Paths& paths) const {
    for (size_t at = 0; at < word.size(); at += CharSize(word[at])) {
      const auto offer = [&](size_t size, int32_t id, double score) {
        Path& path = paths[at + size];
        score += paths[at].score;
        if (path.id != kNoId && !(score > path.score)) return false;
        path = {score, id, static_cast<uint32_t>(at)};
        return true;
      };
      const size_t char_size = CharSize(word[at]);
      bool known = false;
      const size_t steps =
          trie().ForEachPrefix(Trie::kRoot, word.substr(at), [&](size_t size, int32_t id) {
            known = known || size == char_size;
            offer(size, id, scores_[id]);
          });
      if (!known && offer(char_size, unknown_id(), unknown_score_)) RequireUnknown(budget);
      if (!budget.Spend(steps)) return false;
    }
    return true;
  }

  // A run of unknown characters is one token, or one for each byte, which all get the run's range.
  void WriteUnknown(std::string_view word, size_t begin, size_t end, SubwordSink sink) const {
    const std::string_view run = word.substr(begin, end - begin);
    const auto byte_id = [&](char byte) { return byte_tokens_[static_cast<uint8_t>(byte)]; };
    const int32_t id = trie().Find(run);
    if (id != kNoId || std::ranges::any_of(run, [&](char c) { return byte_id(c) == kNoId; })) {
      sink(id != kNoId ? id : unknown_id(), begin, end);
      return;
    }
    for (const char byte : run) sink(byte_id(byte), begin, end);
  }

  Reservation memory_;
  // By id.
  std::vector<double> scores_;
  double unknown_score_;
  // All kNoId without byte_fallback.
  std::array<int32_t, 256> byte_tokens_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<SubwordModel>> ReadUnigram(const JsonValue& model) {
  ASSIGN_OR_RETURN(const bool byte_fallback, model.Get("byte_fallback", false));
  ASSIGN_OR_RETURN(const auto* entries, model.Required<JsonValue::Array>("vocab"));
  const int64_t count = std::ssize(*entries);
  if (count == 0) return Invalid("\"vocab\" is empty");
  int32_t unknown_id = kNoId;
  if (const JsonValue* member = model.Find("unk_id")) {
    ASSIGN_OR_RETURN(unknown_id, ReadId(*member));
    if (unknown_id >= count) {
      return Invalid("\"unk_id\" is %d, but the last token is %d", unknown_id, count - 1);
    }
  }
  ASSIGN_OR_RETURN(Reservation memory, Reservation::Make(count * sizeof(double)));
  ASSIGN_OR_RETURN(const Reservation scratch, Reservation::Make(count * sizeof(Trie::Key)));
  std::vector<Trie::Key> tokens;
  std::vector<double> scores;
  tokens.reserve(count);
  scores.reserve(count);
  for (const JsonValue& entry : *entries) {
    const auto* pair = entry.As<JsonValue::Array>();
    const bool is_pair = pair != nullptr && pair->size() == 2;
    const std::string* text = is_pair ? (*pair)[0].As<std::string>() : nullptr;
    const std::optional<double> score = is_pair ? (*pair)[1].Number() : std::nullopt;
    if (text == nullptr || !score || !std::isfinite(*score)) {
      return Invalid("entry %d of \"vocab\" is not a token and its finite score", tokens.size());
    }
    tokens.push_back({*text, static_cast<int32_t>(tokens.size())});
    scores.push_back(AsTokenizersReads(*score));
  }
  ASSIGN_OR_RETURN(Vocabulary vocabulary, Vocabulary::Build(std::move(tokens)));
  return std::make_unique<Unigram>(std::move(vocabulary), unknown_id, std::move(scores),
                                   std::move(memory), byte_fallback);
}

}  // namespace onnxd::tokenizing
