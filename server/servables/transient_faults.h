// Distinguishes transient server failures from errors in a model or a request.
#pragma once

#include <span>
#include <string_view>

#include "engine/graph/finding.h"

namespace onnxd {

// Whether an error says that memory was in use elsewhere, as opposed to one allocation being larger
// than the whole budget. It goes by the message, since a finding has no status.
bool IsMemoryShortage(std::string_view message);

// Whether some error is a memory shortage.
bool HasMemoryShortage(std::span<const Finding> findings);

// Whether there are errors, and each is a memory shortage, an I/O error or a cancellation. The same
// files may then load later.
bool AreTransient(std::span<const Finding> findings);

}  // namespace onnxd
