#include "server/processors/chat/operators.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <optional>

#include "engine/base/text.h"
#include "server/processors/chat/printing.h"
#include "server/processors/text/base/unicode.h"

namespace onnxd::jinja {
namespace {

using tokenizing::CharSize;

bool IsTuple(const List& list) { return list.kind == List::Kind::kTuple; }

bool AreAlikeLists(const Value& a, const Value& b) {
  return a.list() != nullptr && b.list() != nullptr && IsTuple(*a.list()) == IsTuple(*b.list());
}

Value Mismatch(Runtime& runtime, std::string_view op, const Value& a, const Value& b) {
  return runtime.Fail("\"%s\" cannot take %s and %s", op, a.KindName(), b.KindName());
}

bool EqualContainers(Runtime& runtime, const Value& a, const Value& b) {
  const Runtime::Level level(runtime);
  if (!runtime.ok()) return false;
  if (AreAlikeLists(a, b)) {
    return std::ranges::equal(a.list()->items, b.list()->items,
                              [&](const Value& x, const Value& y) { return Equal(runtime, x, y); });
  }
  if (a.dict() == nullptr || b.dict() == nullptr) {
    return a.name_space() != nullptr && a.name_space() == b.name_space();
  }
  return a.dict()->items.size() == b.dict()->items.size() &&
         std::ranges::all_of(a.dict()->items, [&](const auto& item) {
           const Value* other = Lookup(runtime, *b.dict(), item.first);
           return other != nullptr && Equal(runtime, item.second, *other);
         });
}

bool Contains(Runtime& runtime, const Value& whole, const Value& part) {
  if (whole.text() != nullptr) {
    if (part.text() == nullptr) return Mismatch(runtime, "in", part, whole).IsTrue();
    return FindText(runtime, whole.text()->view, part.text()->view) != std::string_view::npos;
  }
  if (whole.dict() != nullptr) return Lookup(runtime, *whole.dict(), part) != nullptr;
  return std::ranges::any_of(Iterate(runtime, whole).items,
                             [&](const Value& item) { return Equal(runtime, item, part); });
}

// Python rounds a quotient down, so a remainder has the divisor's sign.
Value IntegerArithmetic(Runtime& runtime, std::string_view op, int64_t a, int64_t b) {
  int64_t result = 0;
  bool overflows = false;
  if (op == "+") {
    overflows = __builtin_add_overflow(a, b, &result);
  } else if (op == "-") {
    overflows = __builtin_sub_overflow(a, b, &result);
  } else if (op == "*") {
    overflows = __builtin_mul_overflow(a, b, &result);
  } else if (b == -1) {
    overflows = op == "//" && __builtin_mul_overflow(a, b, &result);
  } else {
    const int64_t lowered = a % b != 0 && (a < 0) != (b < 0) ? 1 : 0;
    result = op == "//" ? a / b - lowered : a % b + lowered * b;
  }
  return overflows ? runtime.Fail("onnxd lacks integers of more than 64 bits") : Value{result};
}

double FloatArithmetic(std::string_view op, double a, double b) {
  if (op == "+") return a + b;
  if (op == "-") return a - b;
  if (op == "*") return a * b;
  if (op == "/") return a / b;
  double remainder = std::fmod(a, b);
  if (remainder != 0 && (remainder < 0) != (b < 0)) remainder += b;
  return op == "%" ? std::copysign(remainder, b) : std::round((a - remainder) / b);
}

// `times` copies of `a`, and then `b`. They are strings, or lists.
Value Concatenate(Runtime& runtime, const Value& a, int64_t times, const Value* b) {
  if (a.text() != nullptr) {
    TextBuilder text(runtime);
    for (int64_t i = 0; i < times && runtime.Step(); ++i) text.Add(a.text()->view);
    if (b != nullptr) text.Add(b->text()->view);
    return text.Finish();
  }
  List& list = runtime.NewList(a.list()->kind);
  const auto add = [&](const Value& part) {
    for (const Value& item : part.list()->items) runtime.Append(list, item);
  };
  for (int64_t i = 0; i < times && runtime.Step(); ++i) add(a);
  if (b != nullptr) add(*b);
  return {&list};
}

Value LoopItem(const Loop& loop, std::string_view name) {
  const std::vector<Value>& items = loop.list->items;
  const size_t later = items.size() - loop.index - 1;
  if (name == "index") return Count(loop.index + 1);
  if (name == "index0") return Count(loop.index);
  if (name == "revindex") return Count(later + 1);
  if (name == "revindex0") return Count(later);
  if (name == "first") return {loop.index == 0};
  if (name == "last") return {later == 0};
  if (name == "length") return Count(items.size());
  if (name == "depth" || name == "depth0") return Count(name == "depth" ? 1 : 0);
  if (name == "previtem" && loop.index > 0) return items[loop.index - 1];
  if (name == "nextitem" && later > 0) return items[loop.index + 1];
  return {};
}

// The part from the character `begin` up to the character `end`.
std::string_view Characters(std::string_view text, int64_t begin, int64_t end) {
  size_t first = 0;
  for (int64_t i = 0; i < begin; ++i) first += CharSize(text[first]);
  size_t last = first;
  for (int64_t i = begin; i < end; ++i) last += CharSize(text[last]);
  return text.substr(first, last - first);
}

// The number of items or characters, for a list or a string.
std::optional<int64_t> SequenceSize(Runtime& runtime, const Value& value) {
  if (value.list() != nullptr) return std::ssize(value.list()->items);
  if (value.text() == nullptr || !runtime.Scan(value.text()->view.size())) return std::nullopt;
  return tokenizing::CountChars(value.text()->view);
}

}  // namespace

bool Equal(Runtime& runtime, const Value& a, const Value& b) {
  if (!runtime.Scan(sizeof(Value))) return false;
  if (a.text() != nullptr && b.text() != nullptr) {
    const std::string_view x = a.text()->view;
    return x.size() == b.text()->view.size() && runtime.Scan(x.size()) && x == b.text()->view;
  }
  if (a.integer() && b.integer()) return a.integer() == b.integer();
  if (a.number() && b.number()) return a.number() == b.number();
  if (a.Is<Undefined>() || a.Is<None>()) return a.content.index() == b.content.index();
  return EqualContainers(runtime, a, b);
}

bool Less(Runtime& runtime, const Value& a, const Value& b) {
  const Runtime::Level level(runtime);
  if (!runtime.ok()) return false;
  if (a.integer() && b.integer()) return a.integer() < b.integer();
  if (a.number() && b.number()) return a.number() < b.number();
  if (a.text() != nullptr && b.text() != nullptr) {
    return runtime.Scan(a.text()->view.size()) && a.text()->view < b.text()->view;
  }
  if (!AreAlikeLists(a, b)) return Mismatch(runtime, "<", a, b).IsTrue();
  const std::vector<Value>& left = a.list()->items;
  const std::vector<Value>& right = b.list()->items;
  for (size_t i = 0; i < left.size() && i < right.size(); ++i) {
    if (!Equal(runtime, left[i], right[i])) return Less(runtime, left[i], right[i]);
  }
  return left.size() < right.size();
}

bool Compare(Runtime& runtime, std::string_view op, const Value& a, const Value& b) {
  if (op == "==" || op == "!=") return Equal(runtime, a, b) == (op == "==");
  if (op == "in" || op == "not in") return Contains(runtime, b, a) == (op == "in");
  const bool holds = op[0] == '<' ? Less(runtime, a, b) : Less(runtime, b, a);
  return holds || (op.ends_with('=') && Equal(runtime, a, b));
}

Value Arithmetic(Runtime& runtime, std::string_view op, const Value& a, const Value& b) {
  if (op == "~") {
    TextBuilder text(runtime);
    Print(a, text);
    Print(b, text);
    return text.Finish();
  }
  const std::optional<double> x = a.number();
  const std::optional<double> y = b.number();
  if (x && y) {
    if (*y == 0 && (op[0] == '/' || op == "%")) return runtime.Fail("division by zero");
    const std::optional<int64_t> i = a.integer();
    const std::optional<int64_t> j = b.integer();
    if (i && j && op != "/") return IntegerArithmetic(runtime, op, *i, *j);
    return {FloatArithmetic(op, *x, *y)};
  }
  if (op == "+" && ((a.text() != nullptr && b.text() != nullptr) || AreAlikeLists(a, b))) {
    return Concatenate(runtime, a, 1, &b);
  }
  const Value& repeated = x ? b : a;
  const std::optional<int64_t> times = (x ? a : b).integer();
  if (op == "*" && times && (repeated.text() != nullptr || repeated.list() != nullptr)) {
    return Concatenate(runtime, repeated, *times, nullptr);
  }
  if (op == "%" && a.text() != nullptr) return runtime.Fail("onnxd lacks formatting with \"%%\"");
  return Mismatch(runtime, op, a, b);
}

const Value* Lookup(Runtime& runtime, const Dict& dict, const Value& key) {
  for (const auto& [other, value] : dict.items) {
    if (Equal(runtime, key, other)) return &value;
  }
  return nullptr;
}

Value Item(Runtime& runtime, const Value& owner, const Value& key) {
  if (owner.Is<Undefined>()) {
    return runtime.Fail("an undefined value has no %s",
                        key.text() != nullptr ? Quoted(key.text()->view) : "items");
  }
  if (owner.Is<Dict*>()) {
    const Value* found = Lookup(runtime, *std::get<Dict*>(owner.content), key);
    return found != nullptr ? *found : Value();
  }
  if (owner.Is<Loop>() && key.text() != nullptr) {
    return LoopItem(std::get<Loop>(owner.content), key.text()->view);
  }
  const std::optional<int64_t> index = key.integer();
  if (!index) return {};
  const int64_t size = SequenceSize(runtime, owner).value_or(0);
  if (*index < -size || *index >= size) return {};
  const int64_t at = *index < 0 ? *index + size : *index;
  if (owner.list() != nullptr) return owner.list()->items[at];
  return {owner.text()->Part(Characters(owner.text()->view, at, at + 1))};
}

Value Slice(Runtime& runtime, const Value& owner, const Value& start, const Value& stop,
            const Value& step) {
  const std::optional<int64_t> size = SequenceSize(runtime, owner);
  if (!size) return runtime.Fail("%s cannot be sliced", owner.KindName());
  for (const Value* bound : {&start, &stop, &step}) {
    if (!bound->integer() && !bound->Is<None>()) {
      return runtime.Fail("a slice takes integers, but got %s", bound->KindName());
    }
  }
  const int64_t stride = std::clamp(step.integer().value_or(1), -*size - 1, *size + 1);
  if (stride == 0) return runtime.Fail("a slice's step is zero");
  const int64_t least = stride > 0 ? 0 : -1;
  const int64_t most = *size + least;
  const auto resolve = [&](const Value& bound, int64_t absent) {
    const std::optional<int64_t> index = bound.integer();
    return index ? std::clamp(*index < 0 ? *index + *size : *index, least, most) : absent;
  };
  const int64_t begin = resolve(start, stride > 0 ? least : most);
  const int64_t end = resolve(stop, stride > 0 ? most : least);
  if (owner.text() != nullptr && stride == 1) {
    return {owner.text()->Part(Characters(owner.text()->view, begin, end))};
  }

  const List& whole = Iterate(runtime, owner);
  List& part = runtime.NewList(whole.kind);
  for (int64_t i = begin; runtime.ok() && (stride > 0 ? i < end : i > end); i += stride) {
    runtime.Append(part, whole.items[i]);
  }
  if (owner.list() != nullptr) return {&part};
  TextBuilder text(runtime);
  for (const Value& character : part.items) Print(character, text);
  return text.Finish();
}

const List& Iterate(Runtime& runtime, const Value& value) {
  if (value.list() != nullptr) return *value.list();
  List& list = runtime.NewList();
  if (const Text* text = value.text()) {
    for (size_t at = 0; at < text->view.size() && runtime.ok(); at += CharSize(text->view[at])) {
      runtime.Append(list, {text->Part(text->view.substr(at, CharSize(text->view[at])))});
    }
  } else if (value.dict() != nullptr) {
    for (const auto& item : value.dict()->items) runtime.Append(list, item.first);
  } else if (!value.Is<Undefined>()) {
    runtime.Fail("%s has no items to go over", value.KindName());
  }
  return list;
}

size_t FindText(Runtime& runtime, std::string_view text, std::string_view part, size_t from) {
  if (part.empty()) return from;
  if (part.size() > text.size() - from) return std::string_view::npos;
  const void* found = memmem(text.data() + from, text.size() - from, part.data(), part.size());
  const size_t at = found != nullptr ? static_cast<const char*>(found) - text.data() : text.size();
  return runtime.Scan(at - from + part.size()) && found != nullptr ? at : std::string_view::npos;
}

}  // namespace onnxd::jinja
