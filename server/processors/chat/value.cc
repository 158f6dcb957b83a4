#include "server/processors/chat/value.h"

namespace onnxd::jinja {

const Dict* Value::dict() const {
  return Is<Dict*>() && name_space() == nullptr ? std::get<Dict*>(content) : nullptr;
}

Dict* Value::name_space() const {
  return Is<Dict*>() && std::get<Dict*>(content)->is_namespace ? std::get<Dict*>(content) : nullptr;
}

std::optional<int64_t> Value::integer() const {
  if (Is<bool>()) return std::get<bool>(content) ? 1 : 0;
  if (Is<int64_t>()) return std::get<int64_t>(content);
  return std::nullopt;
}

std::optional<double> Value::number() const {
  if (Is<double>()) return std::get<double>(content);
  if (const std::optional<int64_t> whole = integer()) return static_cast<double>(*whole);
  return std::nullopt;
}

bool Value::IsTrue() const {
  if (const std::optional<double> value = number()) return *value != 0;
  if (text() != nullptr) return !text()->view.empty();
  if (list() != nullptr) return list()->kind == List::Kind::kGenerator || !list()->items.empty();
  if (dict() != nullptr) return !dict()->items.empty();
  return !Is<Undefined>() && !Is<None>();
}

std::string_view Value::KindName() const {
  constexpr std::string_view kNames[] = {
      "an undefined value", "none",   "a boolean", "an integer", "a float",
      "a string",           "a list", "a dict",    "a loop",     "a macro",
      "a function",
  };
  return name_space() != nullptr ? "a namespace" : kNames[content.index()];
}

}  // namespace onnxd::jinja
