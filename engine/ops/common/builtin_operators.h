#pragma once

#include "engine/graph/operator_registry.h"

namespace onnxd {

// Every family: engine/ops/some_name.cc defines RegisterSomeNameFamily(OperatorRegistry&), and the
// build generates the list of those calls from the file names.
const OperatorRegistry& BuiltinOperators();

}  // namespace onnxd
