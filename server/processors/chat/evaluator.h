// Runs a parsed template.
#pragma once

#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "server/processors/chat/runtime.h"
#include "server/processors/chat/syntax.h"

namespace onnxd::jinja {

using Variables = absl::flat_hash_map<std::string_view, Value>;

// Errors are left in the Runtime of `out`.
void Evaluate(const Program& program, Variables variables, TextBuilder& out);

}  // namespace onnxd::jinja
