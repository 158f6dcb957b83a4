#pragma once

#include <vector>

#include "engine/graph/finding.h"
#include "server/config/serving_config.h"
#include "server/store/used_files.h"

namespace onnxd {

// Fills in each output's labels from its label_filename, which is relative to `folder`.
void ReadLabels(const Path& folder, ServingConfig& config, std::vector<Finding>& findings,
                UsedFiles& files);

}  // namespace onnxd
