#pragma once

#include "engine/graph/operator_registry.h"

namespace onnxd {

// All operators. engine/ops/SUBJECT/some_name_ops.cc defines RegisterSomeNameOps, and the
// build generates the list of those calls from the file names.
const OperatorRegistry& BuiltinOperators();

}  // namespace onnxd
