// What Python's operators do with values.
#pragma once

#include <cstddef>
#include <string_view>

#include "server/processors/chat/runtime.h"

namespace onnxd::jinja {

bool Equal(Runtime& runtime, const Value& a, const Value& b);
bool Less(Runtime& runtime, const Value& a, const Value& b);
// `op` is one of == != < <= > >=, "in" and "not in".
bool Compare(Runtime& runtime, std::string_view op, const Value& a, const Value& b);
// `op` is one of + - * / // % ~.
Value Arithmetic(Runtime& runtime, std::string_view op, const Value& a, const Value& b);

// Null if the dict lacks the key.
const Value* Lookup(Runtime& runtime, const Dict& dict, const Value& key);
// Both a.b and a[b]. What is missing is undefined, but an undefined `owner` is an error.
Value Item(Runtime& runtime, const Value& owner, const Value& key);
// A bound that is left out is none.
Value Slice(Runtime& runtime, const Value& owner, const Value& start, const Value& stop,
            const Value& step);
// What a loop goes over: a list's items, a string's characters or a dict's keys.
const List& Iterate(Runtime& runtime, const Value& value);

// Like std::string_view::find, but in linear time.
size_t FindText(Runtime& runtime, std::string_view text, std::string_view part, size_t from = 0);

}  // namespace onnxd::jinja
