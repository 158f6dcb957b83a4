#include "server/processors/text/normalizers/normalizer.h"

#include <utf8proc.h>

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "engine/base/status.h"
#include "server/processors/text/base/byte_alphabet.h"
#include "server/processors/text/base/pattern.h"
#include "server/processors/text/normalizers/normal_forms.h"
#include "server/processors/text/normalizers/precompiled.h"

namespace onnxd::tokenizing {
namespace {

constexpr TypeByMember kOldForms[] = {
    {"clean_text", "BertNormalizer"},        {"strip_left", "Strip"}, {"pattern", "Replace"},
    {"precompiled_charsmap", "Precompiled"}, {"prepend", "Prepend"},
};

// Calls `write(character, origin)` for each character. It appends what takes its place to `out`.
template <typename Write>
AlignedView MapCharacters(AlignedView in, AlignedText& out, Write write) {
  out.Reset(in.size());
  for (size_t at = 0; at < in.size();) {
    const Origin origin = in.origins[at];
    write(NextChar(in.text, at), origin);
  }
  return out.view();
}

bool IsPrintableAscii(std::string_view text) {
  return std::ranges::all_of(text, [](char c) { return c >= ' ' && c <= '~'; });
}

AlignedView CleanText(AlignedView in, AlignedText& out) {
  if (IsPrintableAscii(in.text)) return in;
  return MapCharacters(in, out, [&](char32_t c, Origin origin) {
    if (!IsBertControl(c)) out.Append(IsWhitespace(c) ? U' ' : c, origin);
  });
}

// The blocks that `tokenizers` lists, which leave out the start of CJK Extension E.
bool IsChinese(char32_t c) {
  return (c >= 0x3400 && c <= 0x4DBF) || (c >= 0x4E00 && c <= 0x9FFF) ||
         (c >= 0xF900 && c <= 0xFAFF) || (c >= 0x20000 && c <= 0x2A6DF) ||
         (c >= 0x2A700 && c <= 0x2B81F) || (c >= 0x2B920 && c <= 0x2CEAF) ||
         (c >= 0x2F800 && c <= 0x2FA1F);
}

AlignedView SpaceChinese(AlignedView in, AlignedText& out) {
  if (IsAscii(in.text)) return in;
  return MapCharacters(in, out, [&](char32_t c, Origin origin) {
    const bool chinese = IsChinese(c);
    if (chinese) out.Append(U' ', origin);
    out.Append(c, origin);
    if (chinese) out.Append(U' ', origin);
  });
}

template <bool (*IsAccent)(char32_t)>
AlignedView DropAccents(AlignedView in, AlignedText& out) {
  if (IsAscii(in.text)) return in;
  return MapCharacters(in, out, [&](char32_t c, Origin origin) {
    if (!IsAccent(c)) out.Append(c, origin);
  });
}

// Each character on its own, so there is no final sigma.
AlignedView Lowercase(AlignedView in, AlignedText& out) {
  if (IsAscii(in.text)) {
    out.Reset(in.size());
    out.Append(in);
    std::ranges::transform(out.view().text, out.mutable_bytes(), absl::ascii_tolower);
    return out.view();
  }
  return MapCharacters(in, out, [&](char32_t c, Origin origin) {
    out.Append(static_cast<char32_t>(utf8proc_tolower(c)), origin);
    // The one capital whose small form is two characters: the dotted I.
    if (c == 0x130) out.Append(char32_t{0x307}, origin);
  });
}

AlignedView CleanForNmt(AlignedView in, AlignedText& out) {
  if (IsPrintableAscii(in.text)) return in;
  return MapCharacters(in, out, [&](char32_t c, Origin origin) {
    const bool space = c == '\t' || c == '\n' || c == '\f' || c == '\r' || c == 0x1680 ||
                       (c >= 0x200B && c <= 0x200F) || c == 0x2028 || c == 0x2029 || c == 0x2581 ||
                       c == 0xFEFF || c == 0xFFFD;
    const bool control = (c > 0 && c < ' ') || c == 0x7F || c == 0x8F || c == 0x9F;
    if (space || !control) out.Append(space ? U' ' : c, origin);
  });
}

Normalizer::Step Strip(bool left, bool right) {
  return [=](AlignedView in, AlignedText&) {
    if (left) in = in.Slice(SkipForward(in.text, 0, IsWhitespace), in.size());
    if (right) in = in.Slice(0, SkipBackward(in.text, in.size(), IsWhitespace));
    return in;
  };
}

Normalizer::Step Prepend(std::string prefix) {
  return [prefix = std::move(prefix)](AlignedView in, AlignedText& out) {
    out.Reset(prefix.size() + in.size());
    out.Append(prefix, in.origins[0]);
    out.Append(in);
    return out.view();
  };
}

Normalizer::Step Replace(Pattern pattern, std::string content) {
  return [pattern = std::move(pattern), content = std::move(content)](AlignedView in,
                                                                      AlignedText& out) {
    bool matched = false;
    size_t copied = 0;
    pattern.ForEachMatch(in.text, out.budget(), [&](size_t begin, size_t end) {
      if (!std::exchange(matched, true)) out.Reset(in.size());
      out.Append(in.Slice(copied, begin));
      out.Append(content, in.OriginBefore(end));
      copied = end;
    });
    if (!matched) return in;
    out.Append(in.Slice(copied, in.size()));
    return out.view();
  };
}

}  // namespace

Normalizer::Normalizer(const JsonValue& file, Problems& problems) {
  ReadComponents(file, {"normalizer", "normalizers", kOldForms}, problems,
                 [&](std::string_view type, const JsonValue& part) { return Add(type, part); });
}

absl::Status Normalizer::Add(std::string_view type, const JsonValue& component) {
  if (type == "BertNormalizer" || type == "Bert") return AddBert(component);
  Step step;
  if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
    step = NormalForm{.compatibility = type[2] == 'K', .compose = type.back() == 'C'};
  } else if (type == "Lowercase") {
    step = Lowercase;
  } else if (type == "StripAccents") {
    step = DropAccents<IsMark>;
  } else if (type == "Nmt") {
    step = CleanForNmt;
  } else if (type == "ByteLevel") {
    step = SpellBytes;
  } else if (type == "Precompiled") {
    ASSIGN_OR_RETURN(step, ReadPrecompiled(component));
  } else if (type == "Strip") {
    ASSIGN_OR_RETURN(const bool left, component.Get("strip_left", true));
    ASSIGN_OR_RETURN(const bool right, component.Get("strip_right", true));
    step = Strip(left, right);
  } else if (type == "Prepend") {
    ASSIGN_OR_RETURN(std::string prefix, KeepString(component, "prepend"));
    step = Prepend(std::move(prefix));
  } else if (type == "Replace") {
    ASSIGN_OR_RETURN(Pattern pattern, Pattern::Read(component));
    ASSIGN_OR_RETURN(std::string content, KeepString(component, "content"));
    step = Replace(std::move(pattern), std::move(content));
  } else {
    return UnknownType();
  }
  steps_.push_back(std::move(step));
  return absl::OkStatus();
}

absl::Status Normalizer::AddBert(const JsonValue& component) {
  ASSIGN_OR_RETURN(const bool clean, component.Get("clean_text", true));
  ASSIGN_OR_RETURN(const bool chinese, component.Get("handle_chinese_chars", true));
  ASSIGN_OR_RETURN(const bool lowercase, component.Get("lowercase", true));
  ASSIGN_OR_RETURN(const bool strip_accents, component.Get("strip_accents", lowercase));
  if (clean) steps_.emplace_back(CleanText);
  if (chinese) steps_.emplace_back(SpaceChinese);
  if (strip_accents) {
    steps_.emplace_back(NormalForm{});
    steps_.emplace_back(DropAccents<IsNonspacingMark>);
  }
  if (lowercase) steps_.emplace_back(Lowercase);
  return absl::OkStatus();
}

absl::StatusOr<std::string> Normalizer::KeepString(const JsonValue& component,
                                                   std::string_view key) {
  ASSIGN_OR_RETURN(const std::string* text, component.Required<std::string>(key));
  ASSIGN_OR_RETURN(memory_.emplace_back(), Reservation::Make(std::ssize(*text)));
  return *text;
}

AlignedView Normalizer::Apply(AlignedView text, Buffers& buffers) const {
  AlignedText* out = &buffers.first;
  AlignedText* other = &buffers.second;
  for (const Step& step : steps_) {
    if (text.text.empty() || !out->budget().Spend(text.size())) return {};
    text = step(text, *out);
    if (text.origins == out->view().origins) std::swap(out, other);
  }
  return out->budget().Spend(text.size()) ? text : AlignedView{};
}

}  // namespace onnxd::tokenizing
