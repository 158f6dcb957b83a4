#pragma once

#include "engine/graph/operator.h"

namespace onnxd {

// A rotary embedding as transformers writes it, in float32:
//   x * cosines + Concat(-second half of x, first half of x) * sines
// The three inputs broadcast, except along the last axis, which has one even size in all of them.
OperatorPtr MakeRotateHalves();

}  // namespace onnxd
