// The "post_processor" of tokenizer.json. It puts the tokens of one or two texts together with the
// special ones, after truncation.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/processors/text/base/aligned_text.h"
#include "server/processors/text/base/components.h"
#include "server/processors/text/tokenizer.h"

namespace onnxd::tokenizing {

struct TextToken {
  int32_t id;
  Origin origin;
  // The spaces at each end of its spelling, in characters. Only trimming needs them.
  uint32_t leading_spaces = 0;
  uint32_t trailing_spaces = 0;

  void CountSpaces(std::string_view spelling);
};

struct TokenizedText {
  std::string_view text;
  // May lack tokens at the end that truncation is sure to drop.
  std::vector<TextToken> tokens;
  // Counts those too.
  int64_t length = 0;
};

// The processors are run once, at load, on placeholders for the texts. That leaves one flat layout
// for each kind of call.
class PostProcessor {
 public:
  PostProcessor(const JsonValue& file, Problems& problems);

  // Takes one text or two.
  absl::StatusOr<Encoding> Assemble(std::span<const TokenizedText> texts,
                                    const EncodeOptions& options) const;

  bool trims_offsets() const { return !trims_.empty(); }
  // One more than the largest id that it adds.
  int64_t end_id() const;

 private:
  // A special token, or all the tokens of one text.
  struct Slot {
    bool special;
    // For a text, 0 or 1.
    int32_t id;
    int32_t type_id;
  };
  // What a processor takes as one sequence.
  using Segment = std::vector<Slot>;

  struct Layout {
    bool pair;
    bool add_special_tokens;
    std::vector<Segment> segments;
  };

  struct Trim {
    // Whether one space before the first word was added by the pre-tokenizer, and so is not
    // trimmed.
    bool add_prefix_space;
  };

  absl::Status Add(std::string_view type, const JsonValue& component);
  absl::Status AddTrim(const JsonValue& component);
  absl::Status AddBertOrRoberta(const JsonValue& component, bool roberta);
  static absl::Status ApplyTemplate(const JsonValue& component, Layout& layout);
  Origin Trimmed(const TextToken& token, bool first, std::string_view text) const;

  // By 2 * pair + add_special_tokens.
  std::array<Layout, 4> layouts_;
  std::vector<Trim> trims_;
};

}  // namespace onnxd::tokenizing
