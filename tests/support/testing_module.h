// The parts of onnxd._engine.testing.
#pragma once

#include <nanobind/nanobind.h>

#include "engine/runtime/profile.h"

namespace onnxd::python {

// One tuple for each step, with the fields of Step in tests/support/engine.py.
nanobind::list ProfileToPython(const Profile& profile);

void BindDecoder(nanobind::module_& testing);

}  // namespace onnxd::python
