#pragma once

#include <optional>
#include <string_view>

#include "engine/graph/run_context.h"
#include "re2/re2.h"

namespace onnxd {

// Searches `text` from `from` on, as RE2::Match does, and gives the match if there is one. Unlike
// RE2::Match it stops with the run. It is RESOURCE_EXHAUSTED if the text is long and the expression
// too complex for RE2's DFA, since the search that RE2 then falls back on cannot be stopped.
absl::StatusOr<std::optional<std::string_view>> SearchRegex(const RE2& regex, std::string_view text,
                                                            size_t from, RE2::Anchor anchor,
                                                            const RunContext& run);

}  // namespace onnxd
