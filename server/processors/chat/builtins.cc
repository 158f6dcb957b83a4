// How builtins are called, and those that are tests and functions.
#include "server/processors/chat/builtins.h"

#include <algorithm>
#include <ctime>
#include <string>

#include "engine/base/text.h"
#include "server/processors/chat/operators.h"
#include "server/processors/chat/printing.h"
#include "server/processors/text/base/unicode.h"

namespace onnxd::jinja {
namespace {

template <typename T>
Value HasType(const Call& call) {
  return {call.self.Is<T>()};
}

template <bool expected>
Value IsBool(const Call& call) {
  return {call.self.Is<bool>() && call.self.IsTrue() == expected};
}

// Jinja's tests ask only for a length and items, which a dict and an undefined value have too.
bool IsCollection(const Value& value) {
  return value.text() != nullptr || value.list() != nullptr || value.dict() != nullptr ||
         value.Is<Undefined>();
}

Value IsSequence(const Call& call) {
  const List* list = call.self.list();
  return {IsCollection(call.self) && (list == nullptr || list->kind != List::Kind::kGenerator)};
}

Value HasRemainder(const Call& call, const Value& divisor, int64_t remainder) {
  return {Equal(call.runtime, Arithmetic(call.runtime, "%", call.self, divisor), {remainder})};
}

template <char... op>
Value Compares(const Call& call) {
  constexpr char kOp[] = {op..., '\0'};
  return {Compare(call.runtime, kOp, call.self, call.Get(0))};
}

Value IsSame(const Call& call) {
  const Value other = call.Get(0);
  return {call.self.content.index() == other.content.index() &&
          Equal(call.runtime, call.self, other)};
}

constexpr Builtin kTests[] = {
    {"defined", [](const Call& call) { return Value{!call.self.Is<Undefined>()}; }},
    {"undefined", HasType<Undefined>},
    {"none", HasType<None>},
    {"boolean", HasType<bool>},
    {"true", IsBool<true>},
    {"false", IsBool<false>},
    {"integer", HasType<int64_t>},
    {"float", HasType<double>},
    {"number", [](const Call& call) { return Value{call.self.number().has_value()}; }},
    {"string", HasType<Text>},
    {"mapping", [](const Call& call) { return Value{call.self.dict() != nullptr}; }},
    {"iterable", [](const Call& call) { return Value{IsCollection(call.self)}; }},
    {"sequence", IsSequence},
    {"even", [](const Call& call) { return HasRemainder(call, Count(2), 0); }},
    {"odd", [](const Call& call) { return HasRemainder(call, Count(2), 1); }},
    {"divisibleby", [](const Call& call) { return HasRemainder(call, call.Get(0), 0); }, {"num"}},
    {"sameas", IsSame, {"other"}},
    {"in", Compares<'i', 'n'>, {"seq"}},
    {"equalto", Compares<'=', '='>, {"b"}},
    {"eq", Compares<'=', '='>, {"b"}},
    {"==", Compares<'=', '='>, {"b"}},
    {"ne", Compares<'!', '='>, {"b"}},
    {"!=", Compares<'!', '='>, {"b"}},
    {"lt", Compares<'<'>, {"b"}},
    {"<", Compares<'<'>, {"b"}},
    {"le", Compares<'<', '='>, {"b"}},
    {"<=", Compares<'<', '='>, {"b"}},
    {"gt", Compares<'>'>, {"b"}},
    {">", Compares<'>'>, {"b"}},
    {"ge", Compares<'>', '='>, {"b"}},
    {">=", Compares<'>', '='>, {"b"}},
};

Value Range(const Call& call) {
  const bool has_start = call.arguments.positional.size() > 1;
  const int64_t stop = call.GetInteger(has_start ? 1 : 0, 0);
  const int64_t step = call.GetInteger(2, 1);
  if (step == 0) return call.runtime.Fail("the step of \"range\" is zero");
  List& list = call.runtime.NewList();
  for (int64_t i = has_start ? call.GetInteger(0, 0) : 0; step > 0 ? i < stop : i > stop;) {
    if (!call.runtime.Append(list, {i}) || __builtin_add_overflow(i, step, &i)) break;
  }
  return {&list};
}

template <bool is_namespace>
Value MakeDict(const Call& call) {
  Dict& dict = call.runtime.NewDict();
  dict.is_namespace = is_namespace;
  for (const Value& initial : call.arguments.positional) {
    if (initial.dict() == nullptr) {
      return call.runtime.Fail("\"%s\" cannot take %s", call.builtin.name, initial.KindName());
    }
    for (const auto& [key, value] : initial.dict()->items) {
      if (!call.runtime.Set(dict, key, value)) return {};
    }
  }
  for (const auto& [name, value] : call.arguments.named) {
    if (!call.runtime.Set(dict, Borrow(name), value)) return {};
  }
  return {&dict};
}

Value RaiseException(const Call& call) {
  constexpr size_t kMaxShownBytes = 1000;
  const Text message = ToText(call.runtime, call.Get(0));
  return call.runtime.Fail("it refuses these messages: %s",
                           Printable(message.view.substr(0, kMaxShownBytes)));
}

Value FormatNow(const Call& call) {
  std::array<char, 256> buffer = {};
  const std::string format(call.GetText(0).view.substr(0, buffer.size()));
  const std::time_t now = std::time(nullptr);
  std::tm local = {};
  localtime_r(&now, &local);
  const size_t size = std::strftime(buffer.data(), buffer.size(), format.c_str(), &local);
  if (format.size() == buffer.size() || (size == 0 && !format.empty())) {
    return call.runtime.Fail("a date may have up to %d bytes", buffer.size() - 1);
  }
  TextBuilder text(call.runtime);
  text.Add(tokenizing::RepairUtf8({buffer.data(), size}));
  return text.Finish();
}

constexpr Builtin kFunctions[] = {
    {"range", Range, {"start", "stop", "step"}},
    {"dict", MakeDict<false>, {Builtin::kAnyArguments}},
    {"namespace", MakeDict<true>, {Builtin::kAnyArguments}},
    {"raise_exception", RaiseException, {"message"}},
    {"strftime_now", FormatNow, {"format"}},
};

}  // namespace

Value Builtin::Invoke(Runtime& runtime, const Value& self, const Arguments& arguments) const {
  if (parameters[0] != kAnyArguments) {
    const size_t most = parameters.size() - std::ranges::count(parameters, "");
    if (arguments.positional.size() > most) {
      return runtime.Fail("\"%s\" takes up to %d arguments", name, most);
    }
    for (const auto& argument : arguments.named) {
      if (std::ranges::count(parameters, argument.first) > 0) continue;
      return runtime.Fail("onnxd lacks the argument %s of \"%s\"", Quoted(argument.first), name);
    }
  }
  const Runtime::Level level(runtime);
  return runtime.ok() ? function({runtime, *this, self, arguments}) : Value();
}

Value Call::Get(size_t parameter, const Value& absent) const {
  if (parameter < arguments.positional.size()) return arguments.positional[parameter];
  for (const auto& [name, value] : arguments.named) {
    if (name == builtin.parameters[parameter]) return value;
  }
  return absent;
}

Text Call::GetText(size_t parameter) const {
  const Value value = Get(parameter);
  if (value.text() != nullptr) return *value.text();
  runtime.Fail("\"%s\" takes a string, but got %s", builtin.name, value.KindName());
  return {};
}

int64_t Call::GetInteger(size_t parameter, int64_t absent) const {
  const Value value = Get(parameter);
  if (!value.integer() && !value.Is<None>()) {
    runtime.Fail("\"%s\" takes an integer, but got %s", builtin.name, value.KindName());
  }
  return value.integer().value_or(absent);
}

Value Call::WrongSelf(std::string_view expected) const {
  return runtime.Fail("\"%s\" is for %s, but got %s", builtin.name, expected, self.KindName());
}

const Builtin* FindIn(std::span<const Builtin> table, std::string_view name) {
  const auto found = std::ranges::find(table, name, &Builtin::name);
  return found == table.end() ? nullptr : &*found;
}

const Builtin* FindTest(std::string_view name) { return FindIn(kTests, name); }
const Builtin* FindFunction(std::string_view name) { return FindIn(kFunctions, name); }

}  // namespace onnxd::jinja
