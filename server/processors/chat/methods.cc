// The methods of Python's strings and dicts.
#include <utf8proc.h>

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/numbers.h"
#include "engine/base/text.h"
#include "server/processors/chat/builtins.h"
#include "server/processors/chat/characters.h"
#include "server/processors/chat/operators.h"
#include "server/processors/chat/printing.h"

namespace onnxd::jinja {
namespace {

using tokenizing::NextChar;
using tokenizing::SkipBackward;
using tokenizing::SkipForward;

constexpr size_t kNowhere = std::string_view::npos;

template <Value (*method)(const Call&, const Text&)>
Value OfString(const Call& call) {
  const Text* text = call.self.text();
  if (text == nullptr) return call.WrongSelf("a string");
  return call.runtime.Scan(text->view.size()) ? method(call, *text) : Value();
}

template <bool left, bool right>
Value Strip(const Call& call, const Text& text) {
  const bool strips_spaces = call.Get(0).Is<None>();
  absl::flat_hash_set<char32_t> listed;
  if (!strips_spaces) {
    const Text characters = call.GetText(0);
    call.runtime.Scan(characters.view.size());
    for (size_t at = 0; at < characters.view.size();) listed.insert(NextChar(characters.view, at));
  }
  const auto strips = [&](char32_t c) { return strips_spaces ? IsSpace(c) : listed.contains(c); };
  std::string_view rest = text.view;
  if (left) rest.remove_prefix(SkipForward(rest, 0, strips));
  if (right) rest = rest.substr(0, SkipBackward(rest, rest.size(), strips));
  return {text.Part(rest)};
}

Value SplitAtSpaces(Runtime& runtime, const Text& text, int64_t splits) {
  List& parts = runtime.NewList();
  const std::string_view view = text.view;
  for (size_t at = SkipForward(view, 0, IsSpace); at < view.size() && runtime.ok();) {
    const size_t end = std::ssize(parts.items) == splits
                           ? view.size()
                           : SkipForward(view, at, [](char32_t c) { return !IsSpace(c); });
    runtime.Append(parts, {text.Part(view.substr(at, end - at))});
    at = SkipForward(view, end, IsSpace);
  }
  return {&parts};
}

Value Split(const Call& call, const Text& text) {
  const int64_t splits = call.GetInteger(1, -1);
  if (call.Get(0).Is<None>()) return SplitAtSpaces(call.runtime, text, splits);
  const Text separator = call.GetText(0);
  if (separator.view.empty()) return call.runtime.Fail("\"split\" got an empty separator");
  List& parts = call.runtime.NewList();
  size_t at = 0;
  while (std::ssize(parts.items) != splits && call.runtime.ok()) {
    const size_t end = FindText(call.runtime, text.view, separator.view, at);
    if (end == kNowhere) break;
    call.runtime.Append(parts, {text.Part(text.view.substr(at, end - at))});
    at = end + separator.view.size();
  }
  call.runtime.Append(parts, {text.Part(text.view.substr(at))});
  return {&parts};
}

// The argument is a string, or a tuple of them.
template <bool at_start>
Value HasAffix(const Call& call, const Text& text) {
  const Value given = call.Get(0);
  const List* list = given.list();
  for (const Value& item : list != nullptr ? std::span(list->items) : std::span(&given, 1)) {
    if (item.text() == nullptr) {
      return call.runtime.Fail("\"%s\" cannot take %s", call.builtin.name, item.KindName());
    }
    const std::string_view affix = item.text()->view;
    if (!call.runtime.Scan(affix.size() + sizeof(Value))) break;
    if (at_start ? text.view.starts_with(affix) : text.view.ends_with(affix)) return {true};
  }
  return {false};
}

Value Replace(const Call& call, const Text& text) {
  const Text old_part = call.GetText(0);
  const Text new_part = call.GetText(1);
  const int64_t most = call.GetInteger(2, -1);
  TextBuilder out(call.runtime);
  size_t written = 0;
  size_t from = 0;
  for (int64_t count = 0; count != most && from <= text.view.size(); ++count) {
    const size_t at = FindText(call.runtime, text.view, old_part.view, from);
    if (at == kNowhere || !out.Add(text.view.substr(written, at - written))) break;
    out.Add(new_part.view);
    from = written = at + old_part.view.size();
    // An empty string is found before each character, and at the end.
    if (from == at) from += at < text.view.size() ? tokenizing::CharSize(text.view[at]) : 1;
  }
  out.Add(text.view.substr(written));
  return out.Finish();
}

Value Find(const Call& call, const Text& text) {
  const size_t at = FindText(call.runtime, text.view, call.GetText(0).view);
  if (at == kNowhere) return {int64_t{-1}};
  return Count(tokenizing::CountChars(text.view.substr(0, at)));
}

enum class Case : uint8_t { kLower, kUpper, kCapitalized, kTitle };

template <Case wanted>
Value ChangeCase(const Call& call, const Text& text) {
  TextBuilder out(call.runtime);
  bool after_letter = false;
  for (size_t at = 0; at < text.view.size() && call.runtime.ok();) {
    const bool raises = wanted == Case::kUpper || (wanted == Case::kCapitalized && at == 0) ||
                        (wanted == Case::kTitle && !after_letter);
    const auto c = static_cast<utf8proc_int32_t>(NextChar(text.view, at));
    after_letter = utf8proc_toupper(c) != utf8proc_tolower(c);
    if (raises && c == U'ß') {
      out.Add(wanted == Case::kUpper ? "SS" : "Ss");
    } else {
      out.AddCharacter(raises ? utf8proc_toupper(c) : utf8proc_tolower(c));
    }
  }
  return out.Finish();
}

Value Join(const Call& call, const Text& separator) {
  const std::vector<Value>& items = Iterate(call.runtime, call.Get(0)).items;
  TextBuilder out(call.runtime);
  for (size_t i = 0; i < items.size() && out.Add(i > 0 ? separator.view : ""); ++i) {
    if (items[i].text() == nullptr) {
      return call.runtime.Fail("\"join\" takes strings, but got %s", items[i].KindName());
    }
    out.Add(items[i].text()->view);
  }
  return out.Finish();
}

// The argument for a field of `format`. `next` is the position for one that is empty.
Value FieldValue(const Call& call, std::string_view field, size_t& next) {
  for (const auto& [name, value] : call.arguments.named) {
    if (!call.runtime.Scan(field.size() + sizeof(Value)) || name == field) return value;
  }
  size_t position = 0;
  if (field.empty()) position = next++;
  if ((field.empty() || absl::SimpleAtoi(field, &position)) &&
      position < call.arguments.positional.size()) {
    return call.arguments.positional[position];
  }
  return call.runtime.Fail("\"format\" takes only the position or name of an argument, but got %s",
                           Quoted(field));
}

Value Format(const Call& call, const Text& text) {
  TextBuilder out(call.runtime);
  std::string_view rest = text.view;
  size_t next = 0;
  for (size_t at = 0; call.runtime.Step() && (at = rest.find_first_of("{}")) != kNowhere;) {
    const bool is_doubled = at + 1 < rest.size() && rest[at + 1] == rest[at];
    const size_t end = is_doubled ? at + 1 : rest.find('}', at);
    if (end == at || end == kNowhere) return call.runtime.Fail("\"format\" got a single brace");
    out.Add(rest.substr(0, is_doubled ? end : at));
    if (!is_doubled) Print(FieldValue(call, rest.substr(at + 1, end - at - 1), next), out);
    rest.remove_prefix(end + 1);
  }
  out.Add(rest);
  return out.Finish();
}

// A list of the keys, of the values, or of pairs of both.
template <bool keys, bool values>
Value ListItems(const Call& call) {
  if (call.self.dict() == nullptr) return call.WrongSelf("a dict");
  List& list = call.runtime.NewList();
  for (const auto& [key, value] : call.self.dict()->items) {
    Value item = keys ? key : value;
    if (keys && values) {
      List& pair = call.runtime.NewList(List::Kind::kTuple);
      call.runtime.Append(pair, key);
      call.runtime.Append(pair, value);
      item = {&pair};
    }
    if (!call.runtime.Append(list, item)) break;
  }
  return {&list};
}

Value Get(const Call& call) {
  if (call.self.dict() == nullptr) return call.WrongSelf("a dict");
  const Value* found = Lookup(call.runtime, *call.self.dict(), call.Get(0));
  return found != nullptr ? *found : call.Get(1);
}

constexpr Builtin kMethods[] = {
    {"strip", OfString<Strip<true, true>>, {"chars"}},
    {"lstrip", OfString<Strip<true, false>>, {"chars"}},
    {"rstrip", OfString<Strip<false, true>>, {"chars"}},
    {"split", OfString<Split>, {"sep", "maxsplit"}},
    {"startswith", OfString<HasAffix<true>>, {"prefix"}},
    {"endswith", OfString<HasAffix<false>>, {"suffix"}},
    {"replace", OfString<Replace>, {"old", "new", "count"}},
    {"find", OfString<Find>, {"sub"}},
    {"lower", OfString<ChangeCase<Case::kLower>>},
    {"upper", OfString<ChangeCase<Case::kUpper>>},
    {"capitalize", OfString<ChangeCase<Case::kCapitalized>>},
    {"title", OfString<ChangeCase<Case::kTitle>>},
    {"join", OfString<Join>, {"iterable"}},
    {"format", OfString<Format>, {Builtin::kAnyArguments}},
    {"items", ListItems<true, true>},
    {"keys", ListItems<true, false>},
    {"values", ListItems<false, true>},
    {"get", Get, {"key", "default"}},
};

}  // namespace

const Builtin* FindMethod(std::string_view name) { return FindIn(kMethods, name); }

}  // namespace onnxd::jinja
