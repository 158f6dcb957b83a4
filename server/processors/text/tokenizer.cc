// The pipeline: added tokens, normalizer, added tokens again, pre-tokenizer, model, post-processor.
#include "server/processors/text/tokenizer.h"

#include <algorithm>
#include <array>
#include <utility>

#include "engine/base/status.h"
#include "server/processors/text/added_tokens.h"
#include "server/processors/text/decoder.h"
#include "server/processors/text/models/subword_model.h"
#include "server/processors/text/normalizers/normalizer.h"
#include "server/processors/text/post_processor.h"
#include "server/processors/text/pre_tokenizer.h"

namespace onnxd {
namespace tokenizing {
namespace {

constexpr TypeByMember kOldModels[] = {
    {"merges", "BPE"},
    {"max_input_chars_per_word", "WordPiece"},
    {"unk_token", "WordLevel"},
    {"vocab", "Unigram"},
};

absl::StatusOr<std::unique_ptr<SubwordModel>> ReadModel(std::string_view type,
                                                        const JsonValue& model) {
  if (type == "BPE") return ReadBpe(model);
  if (type == "Unigram") return ReadUnigram(model);
  if (type == "WordLevel") return ReadWordLevel(model);
  if (type == "WordPiece") return ReadWordPiece(model);
  return UnknownType();
}

absl::Status CheckUtf8(std::string_view text, std::string_view name) {
  const size_t valid = ValidUtf8Prefix(text);
  if (valid == text.size()) return absl::OkStatus();
  return Invalid("%s is not UTF-8: it has the byte 0x%02X at offset %d", name,
                 static_cast<uint8_t>(text[valid]), valid);
}

class Pipeline : public Tokenizer {
 public:
  // Usable only if this adds no problem.
  Pipeline(const JsonValue& file, Problems& problems)
      : normalizer_(file, problems),
        pre_tokenizer_(file, problems),
        post_processor_(file, problems),
        decoder_(file, problems) {
    ReadComponents(file, {"model", "", kOldModels}, problems,
                   [&](std::string_view type, const JsonValue& model) {
                     ASSIGN_OR_RETURN(model_, ReadModel(type, model));
                     return absl::OkStatus();
                   });
    if (model_ == nullptr) return;
    problems.Add("the added tokens", added_tokens_.Read(file, model_->vocabulary(), normalizer_));
    vocabulary_size_ =
        std::max({model_->vocabulary().end_id(), added_tokens_.end_id(), post_processor_.end_id()});
  }

  absl::StatusOr<Encoding> Encode(std::string_view text, std::optional<std::string_view> pair,
                                  const EncodeOptions& options) const override {
    RETURN_IF_ERROR(options.control.Check());
    RETURN_IF_ERROR(CheckUtf8(text, "the text"));
    std::array<TokenizedText, 2> texts = {{{text}, {pair.value_or("")}}};
    RETURN_IF_ERROR(CheckUtf8(texts[1].text, "the second text"));
    const std::span<TokenizedText> used(texts.data(), pair ? 2 : 1);
    const bool keeps_start = options.max_tokens > 0 && !options.truncate_left;
    WorkBudget budget(text.size() + texts[1].text.size(), options.control);
    for (TokenizedText& one : used) {
      Tokenize(one, keeps_start ? options.max_tokens : INT64_MAX, budget);
    }
    RETURN_IF_ERROR(budget.status());
    return post_processor_.Assemble(used, options);
  }

  std::string_view TokenText(int32_t id) const override {
    const std::string_view added = added_tokens_.Text(id);
    return added.empty() ? model_->vocabulary().Text(id) : added;
  }

  std::string Join(std::span<const std::string_view> tokens) const override {
    return decoder_.Join(tokens);
  }

  std::string TokenBytes(int32_t id, std::optional<int32_t> previous) const override {
    return decoder_.Bytes(TokenText(id), previous ? TokenText(*previous) : "");
  }

  bool IsSpecial(int32_t id) const override { return added_tokens_.IsSpecial(id); }
  bool IsByteToken(int32_t id) const override { return decoder_.IsByte(TokenText(id)); }

  std::optional<int32_t> FindToken(std::string_view text) const override {
    int32_t id = added_tokens_.Find(text);
    if (id == kNoId) id = model_->vocabulary().trie().Find(text);
    if (id == kNoId) return std::nullopt;
    return id;
  }

  int64_t vocabulary_size() const override { return vocabulary_size_; }

  std::optional<int32_t> unknown_id() const override {
    if (model_->unknown_id() == kNoId) return std::nullopt;
    return model_->unknown_id();
  }

 private:
  // Counts all the tokens, and keeps the first `max_kept`.
  void Tokenize(TokenizedText& result, int64_t max_kept, WorkBudget& budget) const {
    AlignedText original(budget);
    Normalizer::Buffers normalizer_buffers(budget);
    PreTokenizer::Buffers split_buffers = pre_tokenizer_.MakeBuffers(budget);

    const auto add_token = [&](AlignedView source, int32_t id, bool from_model) {
      if (++result.length > max_kept) return;
      TextToken token = {id, source.OriginOf(0, source.size())};
      if (post_processor_.trims_offsets()) {
        token.CountSpaces(from_model ? model_->Spelling(id, source.text) : source.text);
        budget.Spend(size_t{token.leading_spaces} + token.trailing_spaces);
      }
      budget.Push(result.tokens, token);
    };
    size_t word_bytes = 0;
    const auto add_word = [&](AlignedView word) {
      // A long prefix on each of many parts would pass the limit on the growth of one part.
      word_bytes += word.size();
      if (!budget.AllowsText(word_bytes) || !budget.Spend(word.size())) return;
      model_->Tokenize(word.text, budget, [&](int32_t id, size_t begin, size_t end) {
        if (budget.ok()) add_token(word.Slice(begin, end), id, true);
      });
    };
    const auto add_normalized = [&](AlignedView part, int32_t id) {
      if (id != kNoId) return add_token(part, id, false);
      pre_tokenizer_.Split(part, split_buffers, add_word);
    };
    original.Assign(result.text);
    added_tokens_.SplitOriginal(original.view(), budget, [&](AlignedView part, int32_t id) {
      if (id != kNoId) return add_token(part, id, false);
      added_tokens_.SplitNormalized(normalizer_.Apply(part, normalizer_buffers), budget,
                                    add_normalized);
    });
  }

  Normalizer normalizer_;
  PreTokenizer pre_tokenizer_;
  PostProcessor post_processor_;
  Decoder decoder_;
  std::unique_ptr<SubwordModel> model_;
  AddedTokens added_tokens_;
  int64_t vocabulary_size_ = 0;
};

}  // namespace
}  // namespace tokenizing

absl::StatusOr<std::unique_ptr<Tokenizer>> MakeTokenizer(const JsonValue& tokenizer_json) {
  RETURN_IF_ERROR(tokenizer_json.Required<JsonValue::Object>("model").status());
  tokenizing::Problems problems;
  auto tokenizer = std::make_unique<tokenizing::Pipeline>(tokenizer_json, problems);
  RETURN_IF_ERROR(problems.status());
  return tokenizer;
}

}  // namespace onnxd
