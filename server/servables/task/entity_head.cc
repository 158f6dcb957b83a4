// Turns the classes of a text's tokens into entities, as transformers' pipeline does.
#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/string_view.h"
#include "absl/strings/strip.h"
#include "engine/base/status.h"
#include "server/servables/counted_json.h"
#include "server/servables/task/class_scores.h"
#include "server/servables/task/heads.h"

namespace onnxd {
namespace {

bool StartsCodePoint(char byte) { return (byte & 0xC0) != 0x80; }

int64_t CodePoints(std::string_view text) { return std::ranges::count_if(text, StartsCodePoint); }

// Converts byte offsets into Python's. It is quick for offsets that come nearly in order.
class CodePointOffsets {
 public:
  explicit CodePointOffsets(std::string_view text) : text_(text) {}

  int64_t Of(size_t byte) {
    byte = std::min(byte, text_.size());
    code_points_ += byte >= byte_ ? CodePoints(text_.substr(byte_, byte - byte_))
                                  : -CodePoints(text_.substr(byte, byte_ - byte));
    byte_ = byte;
    return code_points_;
  }

 private:
  std::string_view text_;
  size_t byte_ = 0;
  int64_t code_points_ = 0;
};

// A token, or the tokens of one word.
struct Piece {
  std::string word;
  // Byte offsets in the text.
  size_t begin = 0;
  size_t end = 0;
  // Of its first token.
  int64_t index = 0;
  bool continues_word = false;
  int64_t label = 0;
  float score = 0;
};

// "PER" for "B-PER", "I-PER" and "PER".
std::string_view TagOf(std::string_view label) {
  if (!absl::ConsumePrefix(&label, "B-")) absl::ConsumePrefix(&label, "I-");
  return label;
}

class EntityHead final : public Head {
 public:
  EntityHead(const TextModel& model, std::vector<std::string> labels)
      : tokenizer_(model.tokenizer),
        marks_subwords_(model.marks_subwords),
        labels_(std::move(labels)) {}

  absl::StatusOr<std::vector<Tensor>> Apply(const TaskItem& item, std::span<const Tensor> outputs,
                                            const TaskOptions& options) const override {
    RETURN_IF_ERROR(CheckRows(outputs[0], std::ssize(item.encoding.tokens), std::ssize(labels_)));
    ASSIGN_OR_RETURN(Tensor scores, outputs[0].Copy());
    std::vector<Piece> pieces = ScoreTokens(item, scores);
    const Aggregation strategy = options.aggregation;
    if (strategy != Aggregation::kNone && strategy != Aggregation::kSimple) {
      pieces = JoinWords(pieces, scores, strategy);
    }
    CountedJson json({});
    CodePointOffsets offsets(item.content);
    json.BeginArray();
    for (std::span<const Piece> rest = pieces; !rest.empty();) {
      const std::span<const Piece> group =
          rest.first(strategy == Aggregation::kNone ? 1 : GroupLength(rest));
      rest = rest.subspan(group.size());
      WriteEntity(group, options, offsets, json);
      RETURN_IF_ERROR(json.Count());
    }
    ASSIGN_OR_RETURN(Tensor entities, Tensor::Scalar(json.EndArray().text()));
    return std::vector{std::move(entities)};
  }

 private:
  std::span<float> Row(Tensor& scores, int64_t token) const {
    return scores.mutable_values<float>().subspan(token * labels_.size(), labels_.size());
  }

  // Turns the logits in `scores` into probabilities.
  std::vector<Piece> ScoreTokens(const TaskItem& item, Tensor& scores) const {
    std::vector<Piece> pieces;
    for (int64_t index = 0; index < std::ssize(item.encoding.tokens); ++index) {
      const Token& token = item.encoding.tokens[index];
      if (token.special) continue;
      const std::span<float> row = Row(scores, index);
      ApplyScoreFunction(ScoreFunction::kSoftmax, row);
      const std::string_view source =
          absl::ClippedSubstr(item.content, token.begin, token.end - token.begin);
      const bool is_unknown = token.id == tokenizer_->unknown_id();
      const std::string_view word = is_unknown ? source : tokenizer_->TokenText(token.id);
      const bool continues =
          marks_subwords_
              ? CodePoints(word) != CodePoints(source)
              : token.begin > 0 &&
                    !absl::StrContains(absl::ClippedSubstr(item.content, token.begin - 1, 2), ' ');
      const int64_t label = BestClass(row);
      pieces.push_back({std::string(word), token.begin, token.end, index, continues && !is_unknown,
                        label, row[label]});
    }
    return pieces;
  }

  std::string JoinedText(std::span<const Piece> pieces) const {
    std::vector<std::string_view> words;
    for (const Piece& piece : pieces) words.push_back(piece.word);
    return tokenizer_->Join(words);
  }

  // Gives each word one class.
  std::vector<Piece> JoinWords(std::span<const Piece> tokens, Tensor& scores,
                               Aggregation strategy) const {
    std::vector<Piece> words;
    while (!tokens.empty()) {
      size_t length = 1;
      while (length < tokens.size() && tokens[length].continues_word) ++length;
      const std::span<const Piece> parts = tokens.first(length);
      tokens = tokens.subspan(length);
      Piece& word = words.emplace_back(strategy == Aggregation::kMax
                                           ? *std::ranges::max_element(parts, {}, &Piece::score)
                                           : parts[0]);
      word.word = JoinedText(parts);
      word.begin = parts.front().begin;
      word.end = parts.back().end;
      if (strategy != Aggregation::kAverage) continue;
      std::vector<float> sums(labels_.size());
      for (const Piece& part : parts) {
        std::ranges::transform(sums, Row(scores, part.index), sums.begin(), std::plus());
      }
      word.label = BestClass(sums);
      word.score = sums[word.label] / static_cast<float>(length);
    }
    return words;
  }

  // A group ends at "B-" or at another tag.
  size_t GroupLength(std::span<const Piece> pieces) const {
    const std::string_view tag = TagOf(labels_[pieces[0].label]);
    const auto end = std::ranges::find_if(pieces.subspan(1), [&](const Piece& piece) {
      const std::string& label = labels_[piece.label];
      return label.starts_with("B-") || TagOf(label) != tag;
    });
    return end - pieces.begin();
  }

  void WriteEntity(std::span<const Piece> group, const TaskOptions& options,
                   CodePointOffsets& offsets, JsonWriter& json) const {
    const bool is_token = options.aggregation == Aggregation::kNone;
    std::string_view name = labels_[group[0].label];
    if (!is_token) name.remove_prefix(name.find('-') + 1);
    if (options.ignore_labels ? std::ranges::count(*options.ignore_labels, name) > 0
                              : name == "O") {
      return;
    }
    double sum = 0;
    for (const Piece& piece : group) sum += piece.score;
    json.BeginObject().Key(is_token ? "entity" : "entity_group").String(name);
    json.Key("score").Float(static_cast<float>(sum / static_cast<double>(group.size())));
    if (is_token) json.Key("index").Int(group[0].index);
    json.Key("word").String(is_token ? group[0].word : JoinedText(group));
    json.Key("start").Int(offsets.Of(group.front().begin));
    json.Key("end").Int(offsets.Of(group.back().end)).EndObject();
  }

  const std::shared_ptr<const Tokenizer> tokenizer_;
  const bool marks_subwords_;
  const std::vector<std::string> labels_;
};

}  // namespace

void AddEntityHead(TaskFolder& folder, const TextModel& model, Task& task) {
  AddLogits(folder, /*rank=*/3, /*unnamed_classes=*/0, task);
  task.info.outputs = {
      {.name = std::string(kEntitiesOutput), .dtype = DType::kString, .dims = {kUnknown}}};
  task.head = std::make_unique<EntityHead>(model, task.info.labels);
}

}  // namespace onnxd
