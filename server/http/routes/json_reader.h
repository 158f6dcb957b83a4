// Reads request bodies. Beside standard JSON it takes a byte-order mark and, as Triton and Python
// do, NaN, Infinity and -Infinity.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/tensor/tensor.h"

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
  // The value of a "data" key, left unparsed for TensorFromJson.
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

// Parses flat or nested data. Without a `shape`, the nesting determines the tensor's shape.
absl::StatusOr<Tensor> TensorFromJson(std::string_view text, DType dtype,
                                      std::optional<Dims> shape);

}  // namespace onnxd
