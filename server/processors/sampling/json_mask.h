// JSON mode: rules out the tokens with which a text could not become a JSON object.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/processors/sampling/json_prefix.h"
#include "server/processors/text/tokenizer.h"

namespace onnxd {

// A model's tokens, grouped so that a step tries only a few percent of them. Immutable and
// thread-safe.
class JsonMask {
 public:
  // `size` is the number of logits. Special tokens and `end_tokens`, which are sorted, are never
  // allowed: the caller ends the text once its JsonPrefix is complete.
  static absl::StatusOr<std::unique_ptr<JsonMask>> Make(const Tokenizer& tokenizer, int64_t size,
                                                        std::span<const int32_t> end_tokens,
                                                        const RunControl& control);

  // Sets the logit of each token that cannot follow `prefix` to -infinity.
  void Apply(const JsonPrefix& prefix, std::span<float> logits) const;

  // What to add to the prefix once the token is chosen.
  std::string_view Bytes(int32_t id) const {
    return std::string_view(bytes_).substr(offsets_[id], offsets_[id + 1] - offsets_[id]);
  }

 private:
  void Classify(int32_t id);
  bool Allows(JsonPrefix prefix, int32_t id) const { return prefix.Add(Bytes(id)); }

  Reservation index_memory_;
  Reservation text_memory_;
  std::string bytes_;
  std::vector<size_t> offsets_ = {0};
  // The tokens that are more than plain characters to a string, and those that have no text.
  std::vector<int32_t> not_plain_;
  // By their first byte that is not white space. Those that have none are under ' '.
  std::array<std::vector<int32_t>, 256> by_first_byte_;
};

}  // namespace onnxd
