// Reads request bodies and files. Beside standard JSON it takes a byte-order mark and, as Triton
// and Python do, NaN, Infinity and -Infinity.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/base/memory.h"

namespace onnxd {

// The parser reads this far past the end of its text, so those bytes must be readable.
inline constexpr size_t kJsonPadding = 64;
// The memory that the parser's index and string buffer need per byte of text.
inline constexpr int64_t kJsonParserBytes = 6;
inline constexpr int kMaxJsonDepth = 100;

struct JsonValue {
  struct Member;
  using Array = std::vector<JsonValue>;
  using Object = std::vector<Member>;
  // The "data" of a V2 request's input, which ParseJsonObject leaves unparsed.
  struct Data {
    std::string_view text;
  };

  std::variant<std::nullptr_t, bool, int64_t, uint64_t, double, std::string, Array, Object, Data>
      content;

  // Null if the value is not a T.
  template <typename T>
  const T* As() const {
    return std::get_if<T>(&content);
  }
  // Null if this is not an object, or the member is absent or null.
  const JsonValue* Find(std::string_view key) const;
  // Like Find, but a member that is not a T is an error.
  template <typename T>
  absl::StatusOr<const T*> Optional(std::string_view key) const {
    const JsonValue* member = Find(key);
    if (member == nullptr) return nullptr;
    if (member->As<T>() != nullptr) return member->As<T>();
    return Unexpected(key, JsonValue{T{}});
  }
  // Like the above, but an absent member is an error too.
  template <typename T>
  absl::StatusOr<const T*> Required(std::string_view key) const {
    return Find(key) == nullptr ? Unexpected(key, JsonValue{T{}}) : Optional<T>(key);
  }
  // Like Optional, but an absent member gives `fallback`.
  template <typename T>
  absl::StatusOr<T> Get(std::string_view key, T fallback) const {
    const absl::StatusOr<const T*> member = Optional<T>(key);
    if (!member.ok()) return member.status();
    if (*member == nullptr) return fallback;
    return **member;
  }
  // A whole number is stored as an integer, even if it was written "2.0". These take any number.
  std::optional<double> Number() const;
  absl::StatusOr<double> GetNumber(std::string_view key, double fallback) const;
  // "a string", "an array".
  std::string_view KindName() const;

 private:
  absl::Status Unexpected(std::string_view key, const JsonValue& like) const;
};

struct JsonValue::Member {
  std::string key;
  JsonValue value;
};

// `text` must hold an object, and outlive the result. An error message quotes the text at the
// error.
absl::StatusOr<JsonValue> ParseJsonObject(std::string_view text);
// Like ParseJsonObject, but empty text gives an empty object.
absl::StatusOr<JsonValue> ParseOptionalJsonObject(std::string_view text);

struct JsonTree {
  JsonValue root;
  std::vector<Reservation> memory;
};

// An object or an array, of any size that the memory budget allows. The result has no Data, and
// borrows nothing.
absl::StatusOr<JsonTree> ParseJson(std::string_view text);
// Like ParseJson, for text that no padding follows.
absl::StatusOr<JsonTree> ParseJsonFile(std::string content);

}  // namespace onnxd
