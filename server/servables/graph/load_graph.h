#pragma once

#include <memory>

#include "server/servables/load_servable.h"

namespace onnxd {

// LoadServable for one ONNX file whose tensors clients send and receive as they are, and for the
// task or the generator that stands in front of it.
std::shared_ptr<Servable> LoadGraph(ServableSource source, const ServableOptions& options,
                                    Report& report, UsedFiles& files);

}  // namespace onnxd
