// The filters, tests, methods and functions that a template may call.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "server/processors/chat/runtime.h"

namespace onnxd::jinja {

struct Arguments {
  std::vector<Value> positional;
  std::vector<std::pair<std::string_view, Value>> named;
};

struct Call;

struct Builtin {
  static constexpr std::string_view kAnyArguments = "*";

  std::string_view name;
  Value (*function)(const Call&);
  // Their names. If the first is kAnyArguments, the function checks its arguments itself.
  std::array<std::string_view, 4> parameters;

  // Refuses arguments that it has no parameter for.
  Value Invoke(Runtime& runtime, const Value& self, const Arguments& arguments) const;
};

struct Call {
  Runtime& runtime;
  const Builtin& builtin;
  // What is filtered or tested, or whose method it is.
  const Value& self;
  const Arguments& arguments;

  // The argument for a parameter, whether it was given by position or by name.
  Value Get(size_t parameter, const Value& absent = {None()}) const;
  // These fail for an argument of another type. For an integer, none counts as absent.
  Text GetText(size_t parameter) const;
  int64_t GetInteger(size_t parameter, int64_t absent) const;
  // Fails, and says what `self` should have been.
  Value WrongSelf(std::string_view expected) const;
};

// Each gives null if onnxd lacks it.
const Builtin* FindFilter(std::string_view name);
const Builtin* FindTest(std::string_view name);
const Builtin* FindMethod(std::string_view name);
const Builtin* FindFunction(std::string_view name);
const Builtin* FindIn(std::span<const Builtin> table, std::string_view name);

}  // namespace onnxd::jinja
