// Jinja's filters, with transformers' own `tojson`.
#include <algorithm>
#include <cmath>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "engine/base/text.h"
#include "server/processors/chat/builtins.h"
#include "server/processors/chat/characters.h"
#include "server/processors/chat/operators.h"
#include "server/processors/chat/printing.h"

namespace onnxd::jinja {
namespace {

Value CallMethod(Runtime& runtime, std::string_view name, const Value& self,
                 const Arguments& arguments = {}) {
  return FindMethod(name)->Invoke(runtime, self, arguments);
}

Value String(const Call& call) { return {ToText(call.runtime, call.self)}; }

// The string method of the filter's name.
Value AsMethod(const Call& call) {
  return CallMethod(call.runtime, call.builtin.name, String(call), call.arguments);
}

Value Trim(const Call& call) {
  return CallMethod(call.runtime, "strip", String(call), call.arguments);
}

Value Replace(const Call& call) {
  const Value old_part = {ToText(call.runtime, call.Get(0))};
  const Value new_part = {ToText(call.runtime, call.Get(1))};
  return CallMethod(call.runtime, "replace", String(call), {{old_part, new_part, call.Get(2)}});
}

// Unlike the method, it starts a word only after a space, a hyphen or an opening bracket.
Value Title(const Call& call) {
  const Text text = ToText(call.runtime, call.self);
  const auto divides = [](char32_t c) {
    return IsSpace(c) || std::u32string_view(U"-({[<").find(c) != std::u32string_view::npos;
  };
  TextBuilder out(call.runtime);
  for (size_t at = 0; at < text.view.size() && call.runtime.ok();) {
    size_t end = tokenizing::SkipForward(text.view, at, [&](char32_t c) { return !divides(c); });
    end = tokenizing::SkipForward(text.view, end, divides);
    Print(CallMethod(call.runtime, "capitalize", Borrow(text.view.substr(at, end - at))), out);
    at = end;
  }
  return out.Finish();
}

// A string stands for itself, and a number for that many spaces.
Text Indentation(Runtime& runtime, const Value& width) {
  if (width.text() != nullptr) return *width.text();
  return ToText(runtime, Arithmetic(runtime, "*", Borrow(" "), width));
}

Value Indent(const Call& call) {
  if (call.self.text() == nullptr) return call.WrongSelf("a string");
  const Text indentation = Indentation(call.runtime, call.Get(0, Count(4)));
  const bool indents_first = call.Get(1).IsTrue();
  const bool indents_blank = call.Get(2).IsTrue();
  TextBuilder out(call.runtime);
  bool is_first = true;
  for (const std::string_view line : absl::StrSplit(call.self.text()->view, '\n')) {
    if (!out.Add(is_first ? "" : "\n")) break;
    if (is_first ? indents_first : indents_blank || !line.empty()) out.Add(indentation.view);
    out.Add(line);
    is_first = false;
  }
  return out.Finish();
}

Value ToJson(const Call& call) {
  JsonStyle style = {.ensure_ascii = call.Get(0).IsTrue(), .sort_keys = call.Get(3).IsTrue()};
  Text indent, item_separator, key_separator;
  if (!call.Get(1).Is<None>()) {
    indent = Indentation(call.runtime, call.Get(1));
    style.indent = indent.view;
    style.item_separator = ",";
  }
  if (const Value separators = call.Get(2); !separators.Is<None>()) {
    item_separator = ToText(call.runtime, Item(call.runtime, separators, Count(0)));
    key_separator = ToText(call.runtime, Item(call.runtime, separators, Count(1)));
    style.item_separator = item_separator.view;
    style.key_separator = key_separator.view;
  }
  TextBuilder out(call.runtime);
  PrintJson(call.self, style, out);
  return out.Finish();
}

Value Default(const Call& call) {
  const bool lacks = call.self.Is<Undefined>() || (call.Get(1).IsTrue() && !call.self.IsTrue());
  return lacks ? call.Get(0, Borrow("")) : call.self;
}

std::optional<double> ReadNumber(const Call& call) {
  if (call.self.Is<Undefined>()) call.WrongSelf("a number or a string");
  const Text* text = call.self.text();
  if (text == nullptr) return call.self.number();
  double number = 0;
  if (call.runtime.Scan(text->view.size()) && absl::SimpleAtod(text->view, &number)) return number;
  return std::nullopt;
}

Value Int(const Call& call) {
  if (const std::optional<int64_t> whole = call.self.integer()) return {*whole};
  const std::optional<double> number = ReadNumber(call);
  if (!number || std::isnan(*number)) return call.Get(0, Count(0));
  int64_t whole = 0;
  if (call.self.text() != nullptr && absl::SimpleAtoi(call.self.text()->view, &whole)) {
    return {whole};
  }
  if (std::abs(*number) < 0x1p63) return {static_cast<int64_t>(*number)};
  return call.runtime.Fail("onnxd lacks integers of more than 64 bits");
}

Value Float(const Call& call) {
  const std::optional<double> number = ReadNumber(call);
  return number ? Value{*number} : call.Get(0, {0.0});
}

Value Length(const Call& call) {
  const Text* text = call.self.text();
  if (text == nullptr) return Count(Iterate(call.runtime, call.self).items.size());
  call.runtime.Scan(text->view.size());
  return Count(tokenizing::CountChars(text->view));
}

template <int64_t index>
Value ItemAt(const Call& call) {
  if (call.self.text() != nullptr) return Item(call.runtime, call.self, {index});
  return Item(call.runtime, {&Iterate(call.runtime, call.self)}, {index});
}

List& CopyItems(Runtime& runtime, const Value& value, List::Kind kind = List::Kind::kList) {
  List& list = runtime.NewList(kind);
  for (const Value& item : Iterate(runtime, value).items) runtime.Append(list, item);
  return list;
}

Value Reverse(const Call& call) {
  const Value none = {None()};
  if (call.self.text() != nullptr) return Slice(call.runtime, call.self, none, none, {int64_t{-1}});
  List& list = CopyItems(call.runtime, call.self, List::Kind::kGenerator);
  std::ranges::reverse(list.items);
  return {&list};
}

Value Items(const Call& call) {
  const Value pairs =
      call.self.Is<Undefined>() ? Value() : CallMethod(call.runtime, "items", call.self);
  return {&CopyItems(call.runtime, pairs, List::Kind::kGenerator)};
}

// `path` is none for the item itself, an index, or names and indices with dots between them.
Value Attribute(Runtime& runtime, Value item, const Value& path) {
  if (path.Is<None>()) return item;
  if (path.text() == nullptr) return Item(runtime, item, path);
  for (const std::string_view name : absl::StrSplit(path.text()->view, '.')) {
    if (!runtime.Step() || !runtime.Scan(name.size())) break;
    int64_t index = 0;
    item = Item(runtime, item, absl::SimpleAtoi(name, &index) ? Value{index} : Borrow(name));
  }
  return item;
}

Value Join(const Call& call) {
  const Text separator = ToText(call.runtime, call.Get(0, Borrow("")));
  const std::vector<Value>& items = Iterate(call.runtime, call.self).items;
  TextBuilder out(call.runtime);
  for (size_t i = 0; i < items.size() && call.runtime.Step(); ++i) {
    if (i > 0) out.Add(separator.view);
    Print(Attribute(call.runtime, items[i], call.Get(1)), out);
  }
  return out.Finish();
}

Value SortKey(Runtime& runtime, const Value& item, const Value& path, bool heeds_case) {
  const Value key = Attribute(runtime, item, path);
  return heeds_case || key.text() == nullptr ? key : CallMethod(runtime, "lower", key);
}

Value SortBy(Runtime& runtime, const Value& items, const Value& path, bool heeds_case,
             bool descends) {
  List& list = CopyItems(runtime, items);
  std::ranges::stable_sort(list.items, [&](const Value& a, const Value& b) {
    return runtime.ok() && Less(runtime, SortKey(runtime, descends ? b : a, path, heeds_case),
                                SortKey(runtime, descends ? a : b, path, heeds_case));
  });
  return {&list};
}

Value Sort(const Call& call) {
  return SortBy(call.runtime, call.self, call.Get(2), call.Get(1).IsTrue(), call.Get(0).IsTrue());
}

template <bool greatest>
Value Extreme(const Call& call) {
  const Value sorted = SortBy(call.runtime, call.self, call.Get(1), call.Get(0).IsTrue(), greatest);
  return Item(call.runtime, sorted, Count(0));
}

Value SortDict(const Call& call) {
  const bool by_value = Equal(call.runtime, call.Get(1), Borrow("value"));
  return SortBy(call.runtime, CallMethod(call.runtime, "items", call.self), Count(by_value ? 1 : 0),
                call.Get(0).IsTrue(), call.Get(2).IsTrue());
}

Value Unique(const Call& call) {
  List& kept = call.runtime.NewList(List::Kind::kGenerator);
  Dict& seen = call.runtime.NewDict();
  for (const Value& item : Iterate(call.runtime, call.self).items) {
    const Value key = SortKey(call.runtime, item, call.Get(1), call.Get(0).IsTrue());
    if (!call.runtime.Set(seen, key, {})) break;
    if (seen.items.size() > kept.items.size()) call.runtime.Append(kept, item);
  }
  return {&kept};
}

// The filter or test that the argument at `position` names, with the arguments after it.
struct NamedBuiltin {
  NamedBuiltin(const Call& call, size_t position, const Builtin* (*find)(std::string_view)) {
    const std::vector<Value>& given = call.arguments.positional;
    if (position >= given.size()) return;
    const Text name = call.GetText(position);
    builtin = find(name.view);
    if (builtin == nullptr) {
      call.runtime.Fail("onnxd lacks %s for \"%s\"", Quoted(name.view), call.builtin.name);
    }
    arguments.positional.assign(given.begin() + static_cast<ptrdiff_t>(position) + 1, given.end());
    arguments.named = call.arguments.named;
  }

  const Builtin* builtin = nullptr;
  Arguments arguments;
};

// To `map` and `select`, whatever is false has no items.
std::span<const Value> ItemsIfAny(const Call& call) {
  if (!call.self.IsTrue()) return {};
  return Iterate(call.runtime, call.self).items;
}

Value Map(const Call& call) {
  const NamedBuiltin filter(call, 0, FindFilter);
  const Value path = call.Get(1);
  const Value fallback = call.Get(2);
  if (filter.builtin == nullptr && path.Is<None>()) {
    return call.runtime.Fail("\"map\" takes a filter or an attribute");
  }
  List& list = call.runtime.NewList(List::Kind::kGenerator);
  for (const Value& item : ItemsIfAny(call)) {
    const Value mapped = filter.builtin != nullptr
                             ? filter.builtin->Invoke(call.runtime, item, filter.arguments)
                             : Attribute(call.runtime, item, path);
    const bool lacks = mapped.Is<Undefined>() && filter.builtin == nullptr && !fallback.Is<None>();
    if (!call.runtime.Append(list, lacks ? fallback : mapped)) break;
  }
  return {&list};
}

template <bool by_attribute, bool keeps>
Value Select(const Call& call) {
  const NamedBuiltin test(call, by_attribute ? 1 : 0, FindTest);
  const Value path = by_attribute ? call.Get(0) : Value{None()};
  List& list = call.runtime.NewList(List::Kind::kGenerator);
  for (const Value& item : ItemsIfAny(call)) {
    if (!call.runtime.Step()) break;
    Value tested = Attribute(call.runtime, item, path);
    if (test.builtin != nullptr)
      tested = test.builtin->Invoke(call.runtime, tested, test.arguments);
    if (tested.IsTrue() == keeps) call.runtime.Append(list, item);
  }
  return {&list};
}

constexpr Builtin kFilters[] = {
    {"string", String},
    // Nothing is escaped, so all text is safe already.
    {"safe", String},
    {"trim", Trim, {"chars"}},
    {"lower", AsMethod},
    {"upper", AsMethod},
    {"capitalize", AsMethod},
    {"title", Title},
    {"replace", Replace, {"old", "new", "count"}},
    {"indent", Indent, {"width", "first", "blank"}},
    {"tojson", ToJson, {"ensure_ascii", "indent", "separators", "sort_keys"}},
    {"default", Default, {"default_value", "boolean"}},
    {"d", Default, {"default_value", "boolean"}},
    {"int", Int, {"default"}},
    {"float", Float, {"default"}},
    {"length", Length},
    {"count", Length},
    {"first", ItemAt<0>},
    {"last", ItemAt<-1>},
    {"list", [](const Call& call) { return Value{&CopyItems(call.runtime, call.self)}; }},
    {"reverse", Reverse},
    {"items", Items},
    {"join", Join, {"d", "attribute"}},
    {"sort", Sort, {"reverse", "case_sensitive", "attribute"}},
    {"min", Extreme<false>, {"case_sensitive", "attribute"}},
    {"max", Extreme<true>, {"case_sensitive", "attribute"}},
    {"dictsort", SortDict, {"case_sensitive", "by", "reverse"}},
    {"unique", Unique, {"case_sensitive", "attribute"}},
    {"map", Map, {Builtin::kAnyArguments, "attribute", "default"}},
    {"select", Select<false, true>, {Builtin::kAnyArguments}},
    {"reject", Select<false, false>, {Builtin::kAnyArguments}},
    {"selectattr", Select<true, true>, {Builtin::kAnyArguments}},
    {"rejectattr", Select<true, false>, {Builtin::kAnyArguments}},
};

}  // namespace

const Builtin* FindFilter(std::string_view name) { return FindIn(kFilters, name); }

}  // namespace onnxd::jinja
