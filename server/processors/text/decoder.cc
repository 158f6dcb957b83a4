#include "server/processors/text/decoder.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <optional>
#include <utility>

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/processors/text/base/byte_alphabet.h"
#include "server/processors/text/base/pattern.h"

namespace onnxd::tokenizing {
namespace {

using Tokens = std::vector<std::string>;

constexpr size_t kMaxSettingBytes = 1024;

constexpr TypeByMember kOldDecoderForms[] = {
    {"suffix", "BPEDecoder"}, {"prefix", "WordPiece"}, {"pad_token", "CTC"},
    {"pattern", "Replace"},   {"start", "Strip"},
};

absl::StatusOr<std::string> GetSetting(const JsonValue& component, std::string_view key,
                                       std::string_view fallback) {
  ASSIGN_OR_RETURN(std::string text, GetString(component, key, fallback));
  if (text.size() <= kMaxSettingBytes) return text;
  return Invalid("%s is longer than %d bytes", Quoted(key), kMaxSettingBytes);
}

void ReplaceAll(std::string& text, std::string_view old_part, std::string_view new_part) {
  if (text.find(old_part) != std::string::npos) absl::StrReplaceAll({{old_part, new_part}}, &text);
}

// Takes out the spaces that splitting put before punctuation and English contractions.
void CleanUp(std::string& token) {
  constexpr std::pair<std::string_view, std::string_view> kRules[] = {
      {" .", "."},   {" ?", "?"},     {" !", "!"},     {" ,", ","},
      {" ' ", "'"},  {" n't", "n't"}, {" 'm", "'m"},   {" do not", " don't"},
      {" 's", "'s"}, {" 've", "'ve"}, {" 're", "'re"},
  };
  for (const auto& [old_part, new_part] : kRules) ReplaceAll(token, old_part, new_part);
}

void Fuse(Tokens& tokens, WorkBudget&) { tokens = Tokens{absl::StrJoin(tokens, "")}; }

// A token with a character outside the alphabet, such as an added one, stands for itself.
std::string UnspellBytes(std::string_view token) {
  std::string bytes;
  for (size_t at = 0; at < token.size();) {
    const char32_t c = NextChar(token, at);
    if (c >= kByteOfChar.size() || kByteOfChar[c] < 0) return std::string(token);
    bytes += static_cast<char>(kByteOfChar[c]);
  }
  return bytes;
}

void DecodeByteLevel(Tokens& tokens, WorkBudget&) {
  std::string bytes;
  for (const std::string& token : tokens) bytes += UnspellBytes(token);
  tokens = Tokens{RepairUtf8(bytes)};
}

// The byte that a token such as <0x0A> stands for.
std::optional<char> ByteOf(std::string_view token) {
  if (token.size() != 6 || !token.starts_with("<0x") || !token.ends_with('>')) return std::nullopt;
  uint8_t byte = 0;
  if (std::from_chars(&token[3], &token[5], byte, 16).ptr != &token[5]) return std::nullopt;
  return static_cast<char>(byte);
}

// A run of byte tokens that is not UTF-8 as a whole gives one U+FFFD for each.
void DecodeByteFallback(Tokens& tokens, WorkBudget&) {
  Tokens decoded;
  for (size_t i = 0; i < tokens.size();) {
    std::string run;
    for (; i < tokens.size() && ByteOf(tokens[i]); ++i) run += *ByteOf(tokens[i]);
    if (run.empty()) {
      decoded.push_back(std::move(tokens[i++]));
    } else if (ValidUtf8Prefix(run) == run.size()) {
      decoded.push_back(std::move(run));
    } else {
      decoded.insert(decoded.end(), run.size(), std::string(kReplacementCharacter));
    }
  }
  tokens = std::move(decoded);
}

absl::StatusOr<Decoder::Step> ReadWordPieceDecoder(const JsonValue& component) {
  ASSIGN_OR_RETURN(const std::string prefix, GetSetting(component, "prefix", "##"));
  ASSIGN_OR_RETURN(const bool clean_up, component.Get("cleanup", true));
  return [=](Tokens& tokens, WorkBudget&) {
    for (size_t i = 0; i < tokens.size(); ++i) {
      std::string& token = tokens[i];
      if (i > 0 && token.starts_with(prefix)) {
        token.erase(0, prefix.size());
      } else if (i > 0) {
        token.insert(0, 1, ' ');
      }
      if (clean_up) CleanUp(token);
    }
  };
}

absl::StatusOr<Decoder::Step> ReadMetaspaceDecoder(const JsonValue& component) {
  ASSIGN_OR_RETURN(const Metaspace settings, Metaspace::Read(component));
  return [=](Tokens& tokens, WorkBudget&) {
    for (size_t i = 0; i < tokens.size(); ++i) {
      const bool prepended = i == 0 && settings.prepend != Metaspace::Prepend::kNever;
      ReplaceAll(tokens[i], settings.replacement, prepended ? "" : " ");
    }
  };
}

absl::StatusOr<Decoder::Step> ReadBpeDecoder(const JsonValue& component) {
  ASSIGN_OR_RETURN(const std::string suffix, GetSetting(component, "suffix", "</w>"));
  if (suffix.empty()) return Unsupported("an empty suffix");
  return [=](Tokens& tokens, WorkBudget&) {
    for (size_t i = 0; i < tokens.size(); ++i) {
      ReplaceAll(tokens[i], suffix, i + 1 == tokens.size() ? "" : " ");
    }
  };
}

absl::StatusOr<Decoder::Step> ReadCtcDecoder(const JsonValue& component) {
  ASSIGN_OR_RETURN(const std::string pad, GetSetting(component, "pad_token", "<pad>"));
  ASSIGN_OR_RETURN(const std::string delimiter, GetSetting(component, "word_delimiter_token", "|"));
  ASSIGN_OR_RETURN(const bool clean_up, component.Get("cleanup", true));
  if (delimiter.empty()) return Unsupported("an empty word_delimiter_token");
  return [=](Tokens& tokens, WorkBudget&) {
    tokens.erase(std::unique(tokens.begin(), tokens.end()), tokens.end());
    for (std::string& token : tokens) {
      ReplaceAll(token, pad, "");
      if (!clean_up) continue;
      CleanUp(token);
      ReplaceAll(token, delimiter, " ");
    }
    std::erase(tokens, "");
  };
}

absl::StatusOr<Decoder::Step> ReadStripDecoder(const JsonValue& component) {
  ASSIGN_OR_RETURN(const std::string content, RequiredCharacter(component, "content"));
  ASSIGN_OR_RETURN(const size_t start, GetCount(component, "start", 0));
  ASSIGN_OR_RETURN(const size_t stop, GetCount(component, "stop", 0));
  return [=](Tokens& tokens, WorkBudget&) {
    for (std::string& token : tokens) {
      std::string_view rest = token;
      for (size_t left = start; left > 0 && absl::ConsumePrefix(&rest, content);) --left;
      for (size_t left = stop; left > 0 && absl::ConsumeSuffix(&rest, content);) --left;
      token = std::string(rest);
    }
  };
}

absl::StatusOr<Decoder::Step> ReadReplaceDecoder(const JsonValue& component) {
  ASSIGN_OR_RETURN(const Pattern pattern, Pattern::Read(component));
  ASSIGN_OR_RETURN(const std::string content, GetSetting(component, "content", ""));
  return [=](Tokens& tokens, WorkBudget& budget) {
    size_t total = 0;
    for (std::string& token : tokens) {
      std::string replaced;
      size_t copied = 0;
      pattern.ForEachMatch(token, budget, [&](size_t begin, size_t end) {
        replaced.append(token, copied, begin - copied).append(content);
        copied = end;
        if (budget.AllowsText(total + replaced.size())) budget.Reserve(2 * content.size());
      });
      replaced.append(token, copied);
      total += replaced.size();
      token = std::move(replaced);
    }
  };
}

absl::StatusOr<Decoder::Step> ReadStep(std::string_view type, const JsonValue& component) {
  if (type == "ByteLevel") return DecodeByteLevel;
  if (type == "ByteFallback") return DecodeByteFallback;
  if (type == "Fuse") return Fuse;
  if (type == "WordPiece") return ReadWordPieceDecoder(component);
  if (type == "Metaspace") return ReadMetaspaceDecoder(component);
  if (type == "BPEDecoder") return ReadBpeDecoder(component);
  if (type == "CTC") return ReadCtcDecoder(component);
  if (type == "Strip") return ReadStripDecoder(component);
  if (type == "Replace") return ReadReplaceDecoder(component);
  return UnknownType();
}

}  // namespace

Decoder::Decoder(const JsonValue& file, Problems& problems)
    : present_(file.Find("decoder") != nullptr) {
  ReadComponents(file, {"decoder", "decoders", kOldDecoderForms}, problems,
                 [&](std::string_view type, const JsonValue& component) {
                   ASSIGN_OR_RETURN(Step step, ReadStep(type, component));
                   steps_.push_back(std::move(step));
                   byte_level_ |= type == "ByteLevel";
                   byte_fallback_ |= type == "ByteFallback";
                   return absl::OkStatus();
                 });
}

std::string Decoder::Join(std::span<const std::string_view> tokens) const {
  if (present_) {
    size_t bytes = 0;
    Tokens decoded;
    decoded.reserve(tokens.size());
    for (const std::string_view token : tokens) {
      bytes += decoded.emplace_back(RepairUtf8(token)).size() + 1;
    }
    const RunControl control;
    WorkBudget budget(bytes, control);
    for (size_t i = 0; i < steps_.size() && budget.ok(); ++i) steps_[i](decoded, budget);
    if (budget.ok()) return absl::StrJoin(decoded, "");
  }
  return RepairUtf8(absl::StrJoin(tokens, " "));
}

std::string Decoder::Bytes(std::string_view token, std::string_view previous) const {
  if (token.empty()) return "";
  if (byte_level_) {
    std::string bytes = UnspellBytes(RepairUtf8(token));
    if (steps_.size() == 1 || ValidUtf8Prefix(bytes) < bytes.size()) return bytes;
  }
  if (const std::optional<char> byte = byte_fallback_ ? ByteOf(token) : std::nullopt) {
    // At the start, a space may be stripped.
    if (!previous.empty() || *byte != ' ') return {*byte};
  }
  // No decoder looks further back than one token.
  const std::array pair = {previous, token};
  if (previous.empty()) return Join(std::span(pair).last(1));
  return Join(pair).erase(0, Join(std::span(pair).first(1)).size());
}

bool Decoder::IsByte(std::string_view token) const {
  return byte_fallback_ && ByteOf(token).has_value();
}

}  // namespace onnxd::tokenizing
