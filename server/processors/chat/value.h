// The values of a template, which behave as Python's do.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "engine/base/memory.h"

namespace onnxd::jinja {

struct Builtin;
struct Dict;
struct List;
struct Statement;

// What a missing variable, member or item gives. It is false, empty, and prints as nothing.
struct Undefined {};
struct None {};

// Valid UTF-8. With no owner, it borrows from the template or the messages.
struct Text {
  std::string_view view;
  std::shared_ptr<const void> owner;

  Text Part(std::string_view part) const { return {part, owner}; }
};

// The variable `loop`.
struct Loop {
  const List* list;
  size_t index;
};

// Cheap to copy. The Runtime owns the lists and dicts. A Statement is a macro.
struct Value {
  std::variant<Undefined, None, bool, int64_t, double, Text, const List*, Dict*, Loop,
               const Statement*, const Builtin*>
      content;

  template <typename T>
  bool Is() const {
    return std::holds_alternative<T>(content);
  }
  // These are null for a value of another type.
  const Text* text() const { return std::get_if<Text>(&content); }
  const List* list() const { return Is<const List*>() ? std::get<const List*>(content) : nullptr; }
  // A dict, but not a namespace.
  const Dict* dict() const;
  Dict* name_space() const;
  // As in Python, a bool is an integer, and both are numbers.
  std::optional<int64_t> integer() const;
  std::optional<double> number() const;

  bool IsTrue() const;
  // "a string", "none".
  std::string_view KindName() const;
};

inline Value Borrow(std::string_view text) { return {Text{text}}; }
inline Value Count(size_t count) { return {static_cast<int64_t>(count)}; }

struct List {
  // Filters such as `map` give a generator, which is true even when it is empty.
  enum class Kind : uint8_t { kList, kTuple, kGenerator };

  Kind kind = Kind::kList;
  std::vector<Value> items;
  Reservation memory;
};

// It keeps the order of its keys. Only a namespace ever changes.
struct Dict {
  using Items = std::vector<std::pair<Value, Value>>;

  bool is_namespace = false;
  Items items;
  Reservation memory;
};

}  // namespace onnxd::jinja
