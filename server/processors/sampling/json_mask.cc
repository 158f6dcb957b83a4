#include "server/processors/sampling/json_mask.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "engine/base/status.h"
#include "server/processors/text/base/unicode.h"

namespace onnxd {
namespace {

constexpr float kMasked = -std::numeric_limits<float>::infinity();
// An offset and two ids, in vectors that may be half empty.
constexpr int64_t kBytesPerToken = 24;
constexpr int32_t kTokensBetweenChecks = 4096;

bool IsPlain(std::string_view bytes) {
  const auto is_marked = [](uint8_t byte) { return byte < ' ' || byte == '"' || byte == '\\'; };
  return !bytes.empty() && std::ranges::none_of(bytes, is_marked) &&
         tokenizing::ValidUtf8Prefix(bytes) == bytes.size();
}

}  // namespace

absl::StatusOr<std::unique_ptr<JsonMask>> JsonMask::Make(const Tokenizer& tokenizer, int64_t size,
                                                         std::span<const int32_t> end_tokens,
                                                         const RunControl& control) {
  auto mask = std::make_unique<JsonMask>();
  ASSIGN_OR_RETURN(mask->index_memory_, Reservation::Make(size * kBytesPerToken));
  mask->offsets_.reserve(size + 1);
  for (int32_t id = 0; id < size; ++id) {
    if (id % kTokensBetweenChecks == 0) RETURN_IF_ERROR(control.Check());
    if (!tokenizer.IsSpecial(id) && !std::ranges::binary_search(end_tokens, id)) {
      mask->bytes_ += tokenizer.TokenBytes(id, /*previous=*/id);
    }
    if (std::cmp_greater(mask->bytes_.capacity(), mask->text_memory_.bytes())) {
      ASSIGN_OR_RETURN(mask->text_memory_, Reservation::Make(mask->bytes_.capacity()));
    }
    mask->offsets_.push_back(mask->bytes_.size());
    mask->Classify(id);
  }
  return mask;
}

void JsonMask::Classify(int32_t id) {
  const std::string_view bytes = Bytes(id);
  if (!IsPlain(bytes)) not_plain_.push_back(id);
  if (bytes.empty()) return;
  const auto* const first = std::ranges::find_if_not(bytes, JsonPrefix::IsSpace);
  by_first_byte_[static_cast<uint8_t>(first == bytes.end() ? ' ' : *first)].push_back(id);
}

void JsonMask::Apply(const JsonPrefix& prefix, std::span<float> logits) const {
  if (prefix.in_string()) {
    for (const int32_t id : not_plain_) {
      if (Bytes(id).empty() || !Allows(prefix, id)) logits[id] = kMasked;
    }
    return;
  }
  // White space never makes a byte acceptable that was not before it.
  std::vector<std::pair<int32_t, float>> allowed;
  for (size_t byte = 0; byte < by_first_byte_.size(); ++byte) {
    if (!JsonPrefix(prefix).Add(static_cast<char>(byte))) continue;
    for (const int32_t id : by_first_byte_[byte]) {
      if (Allows(prefix, id)) allowed.emplace_back(id, logits[id]);
    }
  }
  std::ranges::fill(logits, kMasked);
  for (const auto& [id, logit] : allowed) logits[id] = logit;
}

}  // namespace onnxd
