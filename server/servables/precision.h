// Which precision a version of a model runs in.
#pragma once

#include <string_view>
#include <vector>

#include "engine/base/precision.h"
#include "engine/graph/finding.h"

namespace onnxd {

struct ServableSource;

inline constexpr std::string_view kNoBf16 =
    "precision bf16 needs an AMD CPU with AVX512-BF16 (Zen 4 or later), so float32 is used";

// That of the version's onnxd.json, or else `server_wide`. If this CPU does not support it, returns
// float32 and says so: in `findings` if the model asked, and in the log if the server did.
Precision ChoosePrecision(const ServableSource& source, Precision server_wide,
                          std::vector<Finding>& findings);

}  // namespace onnxd
