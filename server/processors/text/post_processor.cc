#include "server/processors/text/post_processor.h"

#include <algorithm>
#include <string>
#include <utility>

#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/processors/text/base/byte_alphabet.h"

namespace onnxd::tokenizing {
namespace {

constexpr size_t kMaxSlots = 256;
// Each is a copy of a text's tokens.
constexpr int kMaxTextSlots = 4;

constexpr TypeByMember kOldPostProcessorForms[] = {{"single", "TemplateProcessing"}};

absl::Status TemplateTooLong() { return Invalid("a template has more than %d tokens", kMaxSlots); }

// The id in a member such as "sep": ["[SEP]", 102].
absl::StatusOr<int32_t> ReadNamedId(const JsonValue& component, std::string_view key) {
  ASSIGN_OR_RETURN(const auto* pair, component.Required<JsonValue::Array>(key));
  if (pair->size() != 2) return Invalid("%s is not a token and its id", Quoted(key));
  return ReadId((*pair)[1]);
}

absl::StatusOr<const JsonValue::Array*> SpecialIds(const JsonValue& component,
                                                   std::string_view name) {
  const JsonValue* tokens = component.Find("special_tokens");
  const JsonValue* token = tokens == nullptr ? nullptr : tokens->Find(name);
  if (token == nullptr) return Invalid("%s is not in \"special_tokens\"", Quoted(name));
  return token->Required<JsonValue::Array>("ids");
}

// Shortens the longer text first. If both must be cut they share the room, and an odd token goes to
// the longer one, or else to the second.
void ShareRoom(int64_t room, std::array<int64_t, 2>& lengths) {
  if (lengths[0] + lengths[1] <= room) return;
  const int shorter = lengths[0] > lengths[1] ? 1 : 0;
  lengths[shorter] = std::min(lengths[shorter], room / 2);
  lengths[1 - shorter] = room - lengths[shorter];
}

}  // namespace

void TextToken::CountSpaces(std::string_view spelling) {
  const auto is_space = [](char32_t c) { return c == kCharOfByte[' '] || IsWhitespace(c); };
  leading_spaces = CountChars(spelling.substr(0, SkipForward(spelling, 0, is_space)));
  trailing_spaces = CountChars(spelling.substr(SkipBackward(spelling, spelling.size(), is_space)));
}

PostProcessor::PostProcessor(const JsonValue& file, Problems& problems) {
  for (size_t i = 0; i < layouts_.size(); ++i) {
    Layout& layout = layouts_[i];
    layout.pair = i >= 2;
    layout.add_special_tokens = i % 2 == 1;
    layout.segments.emplace_back(1, Slot{false, 0, 0});
    if (layout.pair) layout.segments.emplace_back(1, Slot{false, 1, 1});
  }
  ReadComponents(file, {"post_processor", "processors", kOldPostProcessorForms}, problems,
                 [&](std::string_view type, const JsonValue& part) { return Add(type, part); });
}

absl::Status PostProcessor::Add(std::string_view type, const JsonValue& component) {
  if (type == "ByteLevel") return AddTrim(component);
  if (type == "BertProcessing") return AddBertOrRoberta(component, false);
  if (type == "RobertaProcessing") {
    RETURN_IF_ERROR(AddTrim(component));
    return AddBertOrRoberta(component, true);
  }
  if (type != "TemplateProcessing") return UnknownType();
  for (Layout& layout : layouts_) RETURN_IF_ERROR(ApplyTemplate(component, layout));
  return absl::OkStatus();
}

absl::Status PostProcessor::AddTrim(const JsonValue& component) {
  ASSIGN_OR_RETURN(const bool trim, component.Get("trim_offsets", true));
  ASSIGN_OR_RETURN(const bool add_prefix_space, component.Get("add_prefix_space", true));
  if (trim) trims_.push_back({add_prefix_space});
  return absl::OkStatus();
}

absl::Status PostProcessor::AddBertOrRoberta(const JsonValue& component, bool roberta) {
  ASSIGN_OR_RETURN(const int32_t cls, ReadNamedId(component, "cls"));
  ASSIGN_OR_RETURN(const int32_t sep, ReadNamedId(component, "sep"));
  for (Layout& layout : layouts_) {
    for (size_t i = 0; i < layout.segments.size(); ++i) {
      Segment& segment = layout.segments[i];
      if (layout.add_special_tokens) {
        if (i == 0 || roberta) segment.insert(segment.begin(), Slot{true, i == 0 ? cls : sep, 0});
        segment.push_back({true, sep, i == 0 ? 0 : 1});
      }
      if (!roberta) continue;
      for (Slot& slot : segment) slot.type_id = 0;
    }
  }
  return absl::OkStatus();
}

absl::Status PostProcessor::ApplyTemplate(const JsonValue& component, Layout& layout) {
  const size_t count = layout.segments.size();
  if (count != 1 && count != 2) return Unsupported("another template before it");
  ASSIGN_OR_RETURN(const auto* pieces,
                   component.Required<JsonValue::Array>(count == 1 ? "single" : "pair"));
  if (pieces->size() > kMaxSlots) return TemplateTooLong();
  std::vector<Segment> segments;
  size_t slots = 0;
  int64_t text_slots = 0;
  for (const JsonValue& piece : *pieces) {
    const JsonValue* sequence = piece.Find("Sequence");
    const JsonValue* body = sequence != nullptr ? sequence : piece.Find("SpecialToken");
    if (body == nullptr) return Invalid("a template's piece is no Sequence or SpecialToken");
    ASSIGN_OR_RETURN(const std::string* name, body->Required<std::string>("id"));
    int32_t type_id = 0;
    if (const JsonValue* member = body->Find("type_id")) {
      ASSIGN_OR_RETURN(type_id, ReadId(*member));
    }
    if (sequence != nullptr) {
      if (*name != "A" && (*name != "B" || count == 1)) {
        return Invalid("a template for %s has the sequence %s", Counted(count, "text"),
                       Quoted(*name));
      }
      segments.push_back(layout.segments[*name == "A" ? 0 : 1]);
      for (Slot& slot : segments.back()) slot.type_id = type_id;
    } else if (layout.add_special_tokens) {
      ASSIGN_OR_RETURN(const auto* ids, SpecialIds(component, *name));
      if (ids->size() > kMaxSlots) return TemplateTooLong();
      segments.emplace_back();
      for (const JsonValue& value : *ids) {
        ASSIGN_OR_RETURN(const int32_t id, ReadId(value));
        segments.back().push_back({true, id, type_id});
      }
    } else {
      continue;
    }
    slots += segments.back().size();
    if (slots > kMaxSlots) return TemplateTooLong();
    text_slots += std::ranges::count(segments.back(), false, &Slot::special);
    if (text_slots > kMaxTextSlots) {
      return Invalid("a template has more than %d sequences", kMaxTextSlots);
    }
  }
  layout.segments = std::move(segments);
  return absl::OkStatus();
}

int64_t PostProcessor::end_id() const {
  int64_t end = 0;
  for (const Layout& layout : layouts_) {
    for (const Segment& segment : layout.segments) {
      for (const Slot& slot : segment) {
        if (slot.special) end = std::max(end, int64_t{slot.id} + 1);
      }
    }
  }
  return end;
}

// Moves by characters, as the Python package does, so an offset never falls inside one.
Origin PostProcessor::Trimmed(const TextToken& token, bool first, std::string_view text) const {
  size_t begin = token.origin.begin;
  size_t end = token.origin.end;
  for (const Trim& trim : trims_) {
    const bool added = trim.add_prefix_space && token.leading_spaces == 1 && (first || begin == 0);
    for (uint32_t i = 0; !added && i < token.leading_spaces && begin < end; ++i) {
      begin += CharSize(text[begin]);
    }
    size_t new_end = end;
    uint32_t left = token.trailing_spaces;
    for (; left > 0 && new_end > 0; --left) PreviousChar(text, new_end);
    if (left == 0) end = std::max(begin, new_end);
  }
  return {static_cast<uint32_t>(begin), static_cast<uint32_t>(end)};
}

absl::StatusOr<Encoding> PostProcessor::Assemble(std::span<const TokenizedText> texts,
                                                 const EncodeOptions& options) const {
  const Layout& layout = layouts_[2 * (texts.size() - 1) + (options.add_special_tokens ? 1 : 0)];
  int64_t specials = 0;
  // How often each text appears, which is once in any published template.
  std::array<int64_t, 2> uses = {};
  for (const Segment& segment : layout.segments) {
    for (const Slot& slot : segment) ++(slot.special ? specials : uses[slot.id]);
  }
  std::array<int64_t, 2> lengths = {texts[0].length, layout.pair ? texts[1].length : 0};
  const auto total = [&] { return specials + uses[0] * lengths[0] + uses[1] * lengths[1]; };

  Encoding encoding;
  encoding.full_length = total();
  if (options.max_tokens > 0) {
    if (options.max_tokens < specials) {
      return Invalid("the limit of %s is less than the %d special ones that the tokenizer adds",
                     Counted(options.max_tokens, "token"), specials);
    }
    ShareRoom((options.max_tokens - specials) / std::max({uses[0], uses[1], int64_t{1}}), lengths);
  }
  ASSIGN_OR_RETURN(encoding.memory, Reservation::Make(total() * sizeof(Token)));
  encoding.tokens.reserve(total());
  for (const Segment& segment : layout.segments) {
    for (const Slot& slot : segment) {
      if (slot.special) {
        encoding.tokens.push_back({.id = slot.id, .type_id = slot.type_id, .special = true});
        continue;
      }
      const TokenizedText& text = texts[slot.id];
      const int64_t skipped = options.truncate_left ? text.length - lengths[slot.id] : 0;
      for (int64_t i = 0; i < lengths[slot.id]; ++i) {
        const TextToken& token = text.tokens[skipped + i];
        const Origin origin = Trimmed(token, i == 0, text.text);
        encoding.tokens.push_back({token.id, slot.type_id, origin.begin, origin.end});
      }
    }
  }
  return encoding;
}

}  // namespace onnxd::tokenizing
