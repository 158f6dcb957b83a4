// Walks the components in tokenizer.json, and collects what is wrong with them.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/common/json_reader.h"

namespace onnxd::tokenizing {

class Problems {
 public:
  // `place` names the component. An UNIMPLEMENTED message is empty, or goes on from "with".
  void Add(std::string_view place, const absl::Status& status);
  // Names them all. It is UNIMPLEMENTED if any is.
  absl::Status status() const;

 private:
  std::vector<std::string> lacking_;
  std::vector<absl::Status> errors_;
};

// What a reader returns for a type that it does not know.
inline absl::Status UnknownType() { return absl::UnimplementedError(""); }

// Old files give some components no "type". It is then that of the first member present.
struct TypeByMember {
  std::string_view member;
  std::string_view type;
};

struct ComponentKind {
  // The member of the file, such as "normalizer".
  std::string_view key;
  // The member in which a Sequence lists its parts. Empty if this kind has no Sequence.
  std::string_view list_key;
  std::span<const TypeByMember> old_forms;
};

using ComponentReader =
    absl::FunctionRef<absl::Status(std::string_view type, const JsonValue& component)>;

// Calls `read` for each component of the kind, in order, with Sequences flattened.
void ReadComponents(const JsonValue& file, const ComponentKind& kind, Problems& problems,
                    ComponentReader read);

// A token id or a type id.
absl::StatusOr<int32_t> ReadId(const JsonValue& value);
absl::StatusOr<std::string> GetString(const JsonValue& component, std::string_view key,
                                      std::string_view fallback);
// A member that is a string of one character.
absl::StatusOr<std::string> RequiredCharacter(const JsonValue& component, std::string_view key);
// A member that is an integer and not negative.
absl::StatusOr<size_t> GetCount(const JsonValue& component, std::string_view key, int64_t fallback);

// The settings that Metaspace's pre-tokenizer and decoder share.
struct Metaspace {
  enum class Prepend : uint8_t { kAlways, kFirst, kNever };

  static absl::StatusOr<Metaspace> Read(const JsonValue& component);

  std::string replacement;
  Prepend prepend = Prepend::kAlways;
};

}  // namespace onnxd::tokenizing
