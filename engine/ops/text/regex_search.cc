// RE2 has no way to cancel a search. It does call a hook whenever its DFA has filled its cache of
// states, which is what makes a search slow, and another before it gives the DFA up for the NFA. An
// exception from these hooks ends the search: RE2 holds its locks in scoped objects.
#include "engine/ops/text/regex_search.h"

#include "absl/cleanup/cleanup.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "engine/tensor/shape.h"

namespace onnxd {
namespace {

// The NFA takes at most one step for each byte and instruction. These take about 250 ms.
constexpr int64_t kMostNfaSteps = 1 << 26;

struct Search {
  const RE2& regex;
  int64_t bytes;
  const RunContext& run;
};

struct SearchStopped {
  absl::Status reason;
};

// The hooks are process-wide, and leave other users of RE2 alone.
thread_local const Search* current_search = nullptr;

void OnCacheReset(const re2::hooks::DFAStateCacheReset& /*event*/) {
  if (current_search == nullptr) return;
  if (absl::Status status = current_search->run.CheckInterrupt(); !status.ok()) {
    throw SearchStopped{std::move(status)};
  }
}

void OnDfaFailure(const re2::hooks::DFASearchFailure& /*event*/) {
  if (current_search == nullptr) return;
  const int64_t most_bytes = kMostNfaSteps / std::max(current_search->regex.ProgramSize(), 1);
  if (current_search->bytes <= most_bytes) return;
  throw SearchStopped{absl::ResourceExhaustedError(absl::StrFormat(
      "the expression %s is too complex for a text of %d bytes; it can search at most %d",
      Quoted(current_search->regex.pattern()), current_search->bytes, most_bytes))};
}

}  // namespace

absl::StatusOr<std::optional<std::string_view>> SearchRegex(const RE2& regex, std::string_view text,
                                                            size_t from, RE2::Anchor anchor,
                                                            const RunContext& run) {
  [[maybe_unused]] static const bool hooked = [] {
    re2::hooks::SetDFAStateCacheResetHook(OnCacheReset);
    re2::hooks::SetDFASearchFailureHook(OnDfaFailure);
    return true;
  }();
  RETURN_IF_ERROR(run.CheckInterrupt());
  if (from > text.size()) return std::nullopt;
  const Search search = {regex, static_cast<int64_t>(text.size() - from), run};
  current_search = &search;
  const absl::Cleanup end_search = [] { current_search = nullptr; };
  try {
    // A full match is the whole text, and RE2 is faster when it need not say where.
    std::string_view match = text.substr(from);
    const int positions = anchor == RE2::ANCHOR_BOTH ? 0 : 1;
    if (!regex.Match(text, from, text.size(), anchor, &match, positions)) return std::nullopt;
    return match;
  } catch (const SearchStopped& stopped) {
    return stopped.reason;
  }
}

}  // namespace onnxd
