// Python objects as the engine's values, and back. onnxd/_values.py has the uncommon cases.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "engine/import/value_protos.h"
#include "engine/tensor/value.h"

namespace onnxd::python {

namespace nb = nanobind;

// Bytes that are not UTF-8 become surrogate escapes, which Utf8 turns back.
nb::str Text(std::string_view bytes);
// The bytes of a str or of a bytes object. Raises TypeError for anything else.
std::string Utf8(nb::handle text);

// A value, and the Python object whose memory it borrows. Destroy it with the GIL held.
struct HeldValue {
  Value value;
  nb::object owner;
};

// Takes None, a HeldValue, or a plain array: one that is C-contiguous, aligned and in native byte
// order, of NumPy's own numbers or of str and bytes objects. Numbers are not copied.
std::optional<HeldValue> ReadPlain(nb::handle object);

// The inputs of one run.
struct Feed {
  // False if ReadPlain does not take one of the values.
  bool Read(const nb::dict& inputs);

  absl::InlinedVector<NamedValue, 4> values;
  absl::InlinedVector<nb::object, 4> owners;
};

// None, an array, or a list of arrays. An array takes the elements over if nothing else shares
// them, and is otherwise a copy. A type that NumPy lacks comes as integers of its width.
nb::object ToPython(Value value);
nb::list ToPython(std::vector<NamedValue> outputs);

void BindValues(nb::module_& module);

}  // namespace onnxd::python
