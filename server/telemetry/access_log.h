// The access log: one line for each call. docs/observing.md has the format.
#pragma once

#include "server/metrics/call_record.h"

namespace onnxd {

// Never waits.
void WriteAccessLog(const CallFacts& call);

}  // namespace onnxd
