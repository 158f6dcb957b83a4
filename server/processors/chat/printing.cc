#include "server/processors/chat/printing.h"

#include <utf8proc.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <string>

#include "absl/strings/str_cat.h"
#include "server/processors/chat/operators.h"
#include "server/processors/text/base/unicode.h"

namespace onnxd::jinja {
namespace {

// The shortest digits that read back the same, with an exponent outside of [1e-4, 1e16).
std::string FloatText(double value) {
  if (std::isnan(value)) return "nan";
  const double size = std::abs(value);
  const bool fixed = size == 0 || (size >= 1e-4 && size < 1e16);
  char buffer[40];
  const auto format = fixed ? std::chars_format::fixed : std::chars_format::scientific;
  const std::string text(buffer, std::to_chars(buffer, std::end(buffer), value, format).ptr);
  return fixed && text.find('.') == std::string::npos ? text + ".0" : text;
}

bool IsPrintable(char32_t c) {
  if (c < 0x80) return c >= ' ' && c != 0x7F;
  const utf8proc_category_t category = utf8proc_category(static_cast<utf8proc_int32_t>(c));
  // The separators and the controls come last among the categories.
  return category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS;
}

// `escape` gives what to write for a character, or nothing to keep it.
void PrintQuoted(std::string_view text, char quote, TextBuilder& out, auto escape) {
  if (!out.runtime().Scan(text.size())) return;
  out.AddCharacter(quote);
  size_t written = 0;
  for (size_t at = 0; at < text.size();) {
    const size_t start = at;
    const char32_t c = tokenizing::NextChar(text, at);
    std::string escaped = c == '\n' ? "\\n" : c == '\r' ? "\\r" : c == '\t' ? "\\t" : escape(c);
    if (c == '\\' || c == static_cast<char32_t>(quote)) escaped = {'\\', static_cast<char>(c)};
    if (escaped.empty()) continue;
    if (!out.Add(text.substr(written, start - written)) || !out.Add(escaped)) return;
    written = at;
  }
  out.Add(text.substr(written));
  out.AddCharacter(quote);
}

std::string PythonEscape(uint32_t c) {
  if (IsPrintable(c)) return "";
  if (c < 0x100) return absl::StrFormat("\\x%02x", c);
  return c < 0x10000 ? absl::StrFormat("\\u%04x", c) : absl::StrFormat("\\U%08x", c);
}

std::string JsonEscape(uint32_t c, bool ensure_ascii) {
  if (c == '\b' || c == '\f') return c == '\b' ? "\\b" : "\\f";
  if (c >= ' ' && (c < 0x7F || !ensure_ascii)) return "";
  if (c < 0x10000) return absl::StrFormat("\\u%04x", c);
  return absl::StrFormat("\\u%04x\\u%04x", 0xD7C0 + (c >> 10), 0xDC00 + (c & 0x3FF));
}

// Python's repr().
void PrintLiteral(const Value& value, TextBuilder& out) {
  const Runtime::Level level(out.runtime());
  if (!out.runtime().ok()) return;
  if (value.Is<Undefined>()) {
    out.Add("Undefined");
  } else if (const Text* text = value.text()) {
    const auto has = [&](char c) { return text->view.find(c) != std::string_view::npos; };
    PrintQuoted(text->view, has('\'') && !has('"') ? '"' : '\'', out, PythonEscape);
  } else {
    Print(value, out);
  }
}

void PrintList(const List& list, TextBuilder& out) {
  const bool is_tuple = list.kind == List::Kind::kTuple;
  out.Add(is_tuple ? "(" : "[");
  for (size_t i = 0; i < list.items.size() && out.Add(i > 0 ? ", " : ""); ++i) {
    PrintLiteral(list.items[i], out);
  }
  out.Add(!is_tuple ? "]" : list.items.size() == 1 ? ",)" : ")");
}

void PrintDict(const Dict& dict, TextBuilder& out) {
  out.Add(dict.is_namespace ? "<Namespace {" : "{");
  for (size_t i = 0; i < dict.items.size() && out.Add(i > 0 ? ", " : ""); ++i) {
    PrintLiteral(dict.items[i].first, out);
    out.Add(": ");
    PrintLiteral(dict.items[i].second, out);
  }
  out.Add(dict.is_namespace ? "}>" : "}");
}

class JsonPrinter {
 public:
  JsonPrinter(const JsonStyle& style, TextBuilder& out)
      : style_(style), out_(out), runtime_(out.runtime()) {}

  void Write(const Value& value) {
    const Runtime::Level level(runtime_);
    if (!runtime_.ok()) return;
    if (const Text* text = value.text()) {
      PrintQuoted(text->view, '"', out_,
                  [&](char32_t c) { return JsonEscape(c, style_.ensure_ascii); });
    } else if (const List* list = value.list()) {
      WriteItems("[]", list->items.size(), [&](size_t i) { Write(list->items[i]); });
    } else if (value.dict() != nullptr) {
      WriteDict(value.dict()->items);
    } else {
      WriteScalar(value);
    }
  }

 private:
  void WriteScalar(const Value& value) {
    const std::optional<double> number = value.number();
    if (value.Is<None>() || value.Is<bool>()) {
      out_.Add(value.Is<None>() ? "null" : value.IsTrue() ? "true" : "false");
    } else if (!number) {
      runtime_.Fail("%s cannot be written as JSON", value.KindName());
    } else if (!std::isfinite(*number)) {
      out_.Add(std::isnan(*number) ? "NaN" : *number > 0 ? "Infinity" : "-Infinity");
    } else {
      Print(value, out_);
    }
  }

  void WriteDict(const Dict::Items& items) {
    std::vector<const Dict::Items::value_type*> order;
    order.reserve(items.size());
    for (const auto& item : items) order.push_back(&item);
    if (style_.sort_keys) {
      std::ranges::stable_sort(
          order, [&](const auto* a, const auto* b) { return Less(runtime_, a->first, b->first); });
    }
    WriteItems("{}", order.size(), [&](size_t i) {
      const auto& [key, value] = *order[i];
      if (key.text() != nullptr) {
        Write(key);
      } else {
        out_.Add("\"");
        WriteScalar(key);
        out_.Add("\"");
      }
      out_.Add(style_.key_separator);
      Write(value);
    });
  }

  void WriteItems(std::string_view brackets, size_t count, auto write_item) {
    out_.Add(brackets.substr(0, 1));
    ++depth_;
    for (size_t i = 0; i < count && out_.Add(i > 0 ? style_.item_separator : ""); ++i) {
      BreakLine();
      write_item(i);
    }
    --depth_;
    if (count > 0) BreakLine();
    out_.Add(brackets.substr(1));
  }

  void BreakLine() {
    if (!style_.indent) return;
    out_.Add("\n");
    for (int i = 0; i < depth_; ++i) out_.Add(*style_.indent);
  }

  const JsonStyle& style_;
  TextBuilder& out_;
  Runtime& runtime_;
  int depth_ = 0;
};

}  // namespace

void Print(const Value& value, TextBuilder& out) {
  if (value.text() != nullptr) {
    out.Add(value.text()->view);
  } else if (value.Is<None>() || value.Is<bool>()) {
    out.Add(value.Is<None>() ? "None" : value.IsTrue() ? "True" : "False");
  } else if (value.Is<int64_t>()) {
    out.Add(absl::StrCat(std::get<int64_t>(value.content)));
  } else if (value.Is<double>()) {
    out.Add(FloatText(std::get<double>(value.content)));
  } else if (value.list() != nullptr && value.list()->kind != List::Kind::kGenerator) {
    PrintList(*value.list(), out);
  } else if (value.Is<Dict*>()) {
    PrintDict(*std::get<Dict*>(value.content), out);
  } else if (!value.Is<Undefined>()) {
    out.runtime().Fail("%s cannot be printed",
                       value.list() != nullptr ? "a generator" : value.KindName());
  }
}

Text ToText(Runtime& runtime, const Value& value) {
  if (value.text() != nullptr) return *value.text();
  TextBuilder out(runtime);
  Print(value, out);
  return std::get<Text>(out.Finish().content);
}

void PrintJson(const Value& value, const JsonStyle& style, TextBuilder& out) {
  JsonPrinter(style, out).Write(value);
}

}  // namespace onnxd::jinja
