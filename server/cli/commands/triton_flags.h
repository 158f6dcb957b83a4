// The flags of tritonserver that `onnxd serve` has no setting of the same name for. Each one is
// honoured, accepted with a note in the log, or refused with what to use instead. The help leaves
// them out; docs/migrating.md lists them.
#pragma once

#include <vector>

#include "server/cli/commands/serve_settings.h"

namespace onnxd {

std::vector<Flag> TritonFlags(ServeSettings& settings);

}  // namespace onnxd
