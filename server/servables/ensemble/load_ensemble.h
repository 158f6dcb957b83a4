#pragma once

#include <memory>

#include "server/servables/load_servable.h"

namespace onnxd {

// LoadServable for a config with ensemble_scheduling. Checks the steps against `source.members`.
std::shared_ptr<Servable> LoadEnsemble(ServableSource source, const ServableOptions& options,
                                       Report& report, UsedFiles& files);

}  // namespace onnxd
