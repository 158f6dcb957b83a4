// A canary's or a shadow's results, as the admin API and the command line show them.
#pragma once

#include <string>

#include "onnxd/v1/admin.pb.h"
#include "server/metrics/trial_totals.h"

namespace onnxd {

v1::Trial ToProto(const TrialTotals& totals);

// "canary at 10%", or "shadow".
std::string TrialName(const v1::Trial& trial);
// How the two versions differ, in indented lines.
std::string TrialText(const v1::Trial& trial);

}  // namespace onnxd
