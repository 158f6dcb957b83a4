#pragma once

#include "engine/import/scope.h"

namespace onnxd {

// Runs shape inference on a node whose operator has been created and whose inputs are valid, and
// then folds it or appends it to the graph. After an error in the log, its outputs are invalid.
void EmitNode(ImportState& state, GraphDraft& draft, Node node, const Place& place);

// Emits an implicit Cast from `from` into `to`, on behalf of `served`.
void EmitCast(ImportState& state, GraphDraft& draft, ValueId from, DType type, ValueId to,
              const Place& served);

}  // namespace onnxd
