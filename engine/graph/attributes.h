#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "engine/graph/value_info.h"

namespace onnxd {

// A decoded attribute. A type attribute is a ValueInfo; subgraphs are not kept here.
using Attribute = std::variant<int64_t, float, std::string, Tensor, std::vector<int64_t>,
                               std::vector<float>, std::vector<std::string>, ValueInfo>;
using Attributes = std::vector<std::pair<std::string, Attribute>>;

// Null if there is no attribute of that name and type.
template <typename T>
const T* FindAttribute(const Attributes& attributes, std::string_view name) {
  for (const auto& [key, attribute] : attributes) {
    if (key == name) return std::get_if<T>(&attribute);
  }
  return nullptr;
}

}  // namespace onnxd
