// Constant and Identity only give names to values, which the importer handles itself. They are
// listed here, with no factory, so that the registry lists every operator.
#include "engine/graph/operator_registry.h"

namespace onnxd {

void RegisterConstantOps(OperatorRegistry& ops) {
  ops.Add({.name = "Constant", .versions = {1, 9, 11, 12, 13, 19, 21, 23, 24, 25}});
  ops.Add({.name = "Identity", .versions = {1, 13, 14, 16, 19, 21, 23, 24, 25}});
}

}  // namespace onnxd
