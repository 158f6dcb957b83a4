// Loading and running a model: what onnxd.InferenceSession is made of.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <string>
#include <vector>

#include "engine/import/description.h"
#include "engine/model.h"

namespace onnxd::python {

namespace nb = nanobind;

// A model that was loaded or refused.
struct Session {
  // Raises if the model was refused.
  const Model& model() const;

  LoadResult loaded;
  ModelDescription description;
  int64_t max_rank = 0;
};

// `names` is None or an iterable of str.
std::vector<std::string> ReadNames(nb::handle names);

// One dict for each finding, with the fields of onnxd.Finding.
nb::list FindingsToPython(const Report& report);

void BindSession(nb::module_& module);

}  // namespace onnxd::python
