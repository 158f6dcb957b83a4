// The "model" of tokenizer.json, which turns one word into tokens.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/common/json_reader.h"
#include "server/processors/text/base/work_budget.h"
#include "server/processors/text/models/vocabulary.h"

namespace onnxd::tokenizing {

// Takes a token and its range of bytes, which is within the word and not empty.
using SubwordSink = absl::FunctionRef<void(int32_t id, size_t begin, size_t end)>;

class SubwordModel {
 public:
  virtual ~SubwordModel() = default;

  // `word` is not empty.
  virtual void Tokenize(std::string_view word, WorkBudget& budget, SubwordSink sink) const = 0;

  // The text whose spaces trim_offsets counts, for a token that was made of `source`.
  virtual std::string_view Spelling(int32_t id, std::string_view /*source*/) const {
    return vocabulary_.Text(id);
  }

  const Vocabulary& vocabulary() const { return vocabulary_; }
  // kNoId if there is none.
  int32_t unknown_id() const { return unknown_id_; }

 protected:
  SubwordModel(Vocabulary vocabulary, int32_t unknown_id)
      : vocabulary_(std::move(vocabulary)), unknown_id_(unknown_id) {}

  const Trie& trie() const { return vocabulary_.trie(); }

  // Fails the budget if there is no unknown token. That is no error until a text needs one.
  bool RequireUnknown(WorkBudget& budget) const {
    if (unknown_id_ != kNoId) return true;
    budget.Fail(absl::InvalidArgumentError(
        "the text needs the unknown token, which is not in the tokenizer's vocabulary"));
    return false;
  }

 private:
  Vocabulary vocabulary_;
  int32_t unknown_id_;
};

absl::StatusOr<std::unique_ptr<SubwordModel>> ReadBpe(const JsonValue& model);
absl::StatusOr<std::unique_ptr<SubwordModel>> ReadUnigram(const JsonValue& model);
absl::StatusOr<std::unique_ptr<SubwordModel>> ReadWordLevel(const JsonValue& model);
absl::StatusOr<std::unique_ptr<SubwordModel>> ReadWordPiece(const JsonValue& model);

}  // namespace onnxd::tokenizing
