#include "python/binding/values.h"

#include <nanobind/ndarray.h>

#include <algorithm>

#include "engine/base/status.h"
#include "python/binding/calls.h"

namespace onnxd::python {
namespace {

// What an array's __array_struct__ points to, in NumPy 1 and 2 alike. Unlike DLPack and the buffer
// protocol, it describes every array, and is cheap to get.
struct ArrayInterface {
  // C-contiguous, aligned, and in native byte order.
  static constexpr int kPlain = 0x1 | 0x100 | 0x200;

  int two;
  int rank;
  char kind;
  int item_size;
  int flags;
  const int64_t* shape;
  const int64_t* strides;
  void* data;
};
static_assert(sizeof(Py_intptr_t) == sizeof(int64_t));

struct NumpyType {
  DType dtype;
  char kind;
  int size;
  nb::dlpack::dtype_code code;
};

using Code = nb::dlpack::dtype_code;
constexpr NumpyType kNumpyTypes[] = {
    {DType::kFloat32, 'f', 4, Code::Float},     {DType::kInt64, 'i', 8, Code::Int},
    {DType::kFloat64, 'f', 8, Code::Float},     {DType::kInt32, 'i', 4, Code::Int},
    {DType::kFloat16, 'f', 2, Code::Float},     {DType::kInt16, 'i', 2, Code::Int},
    {DType::kBool, 'b', 1, Code::Bool},         {DType::kInt8, 'i', 1, Code::Int},
    {DType::kUint8, 'u', 1, Code::UInt},        {DType::kUint16, 'u', 2, Code::UInt},
    {DType::kUint32, 'u', 4, Code::UInt},       {DType::kUint64, 'u', 8, Code::UInt},
    {DType::kComplex64, 'c', 8, Code::Complex}, {DType::kComplex128, 'c', 16, Code::Complex},
};

// These references are never given up.
nb::handle ndarray_type;
nb::handle numpy_empty;

const ArrayInterface& InterfaceIn(const nb::object& capsule) {
  return *static_cast<const ArrayInterface*>(nb::borrow<nb::capsule>(capsule).data());
}

std::optional<HeldValue> ReadStrings(const ArrayInterface& array) {
  Tensor tensor = ValueOrRaise(Tensor::Allocate(DType::kString, Dims(array.shape, array.rank)));
  PyObject* const* item = static_cast<PyObject* const*>(array.data);
  for (std::string& text : tensor.mutable_values<std::string>()) {
    if (*item == nullptr || !(PyUnicode_Check(*item) || PyBytes_Check(*item))) return std::nullopt;
    text = Utf8(*item++);
  }
  RaiseIfError(tensor.ReserveCharacters());
  return HeldValue{std::move(tensor)};
}

// NumPy takes any byte but 0 as true, and the engine only 1.
bool HoldsOnlyZerosAndOnes(const Tensor& tensor) {
  uint8_t bits = 0;
  for (const uint8_t byte : tensor.values<uint8_t>()) bits |= byte;
  return bits <= 1;
}

nb::object StringArray(const Tensor& tensor) {
  nb::list shape;
  for (const int64_t size : tensor.shape()) shape.append(size);
  nb::object array =
      numpy_empty(shape, nb::handle(reinterpret_cast<PyObject*>(&PyBaseObject_Type)));
  auto** item = static_cast<PyObject**>(InterfaceIn(array.attr("__array_struct__")).data);
  for (const std::string& text : tensor.values<std::string>()) {
    Py_XDECREF(std::exchange(*item++, Text(text).release().ptr()));
  }
  return array;
}

nb::dlpack::dtype StoredAs(DType dtype) {
  const NumpyType* type = std::ranges::find(kNumpyTypes, dtype, &NumpyType::dtype);
  const Code other = IsSignedInteger(dtype) ? Code::Int : Code::UInt;
  return {static_cast<uint8_t>(type != std::end(kNumpyTypes) ? type->code : other),
          static_cast<uint8_t>(8 * ElementSize(dtype)), 1};
}

nb::object ToArray(Tensor tensor) {
  if (tensor.dtype() == DType::kString) return StringArray(tensor);
  // The caller may write to the array, so it must not be a constant of the model or another output.
  if (!tensor.is_sole_owner()) tensor = ValueOrRaise(tensor.Copy());
  const absl::InlinedVector<size_t, 8> shape(tensor.shape().begin(), tensor.shape().end());
  auto* kept = new Tensor(std::move(tensor));
  const nb::capsule owner(kept, [](void* held) noexcept { delete static_cast<Tensor*>(held); });
  return nb::ndarray<nb::numpy>(kept->mutable_data(), shape.size(), shape.data(), owner, nullptr,
                                StoredAs(kept->dtype()))
      .cast(nb::rv_policy::reference);
}

DType DTypeOrRaise(int number) {
  const std::optional<DType> dtype = DTypeFromOnnx(number);
  if (!dtype) RaiseIfError(Invalid("ONNX has no element type %d", number));
  return dtype.value_or(DType::kUndefined);
}

Tensor PlainTensor(nb::handle object) {
  const std::optional<HeldValue> held = ReadPlain(object);
  if (held && held->value.is_tensor()) return held->value.tensor();
  RaiseIfError(Invalid("a plain array was expected"));
  return {};
}

HeldValue Reinterpret(nb::handle array, int number) {
  const Tensor bits = PlainTensor(array);
  const DType dtype = DTypeOrRaise(number);
  if (dtype == DType::kString || bits.owns_elements() ||
      ElementSize(dtype) != ElementSize(bits.dtype())) {
    RaiseIfError(Invalid("%v cannot be read as %v", bits.dtype(), dtype));
  }
  return {Tensor::Borrow(dtype, bits.shape(), bits.data()), nb::borrow(array)};
}

HeldValue MakeSequence(const nb::list& arrays, int number) {
  const DType dtype = DTypeOrRaise(number);
  std::vector<Tensor> items;
  for (const nb::handle array : arrays) items.push_back(PlainTensor(array));
  return {ValueOrRaise(Value::Sequence(items.empty() ? dtype : items[0].dtype(), items))};
}

// One dict for each row of scores. In Python this would take longer than a small classifier's run.
nb::list ZipMap(const nb::tuple& labels, nb::handle array) {
  const Tensor scores = PlainTensor(array);
  if (scores.dtype() != DType::kFloat32) RaiseIfError(Invalid("scores must be float32"));
  const float* score = scores.data<float>();
  nb::list rows;
  for (size_t left = labels.empty() ? 0 : scores.size() / labels.size(); left > 0; --left) {
    const nb::dict row;
    for (const nb::handle label : labels) row[label] = *score++;
    rows.append(row);
  }
  return rows;
}

}  // namespace

nb::str Text(std::string_view bytes) {
  PyObject* text =
      PyUnicode_DecodeUTF8(bytes.data(), static_cast<Py_ssize_t>(bytes.size()), "surrogateescape");
  if (text == nullptr) nb::raise_python_error();
  return nb::steal<nb::str>(text);
}

std::string Utf8(nb::handle text) {
  if (PyBytes_Check(text.ptr())) {
    const auto bytes = nb::borrow<nb::bytes>(text);
    return {bytes.c_str(), bytes.size()};
  }
  if (!PyUnicode_Check(text.ptr())) {
    PyErr_Format(PyExc_TypeError, "a name must be a str, but is %R", text.ptr());
    nb::raise_python_error();
  }
  Py_ssize_t size = 0;
  if (const char* data = PyUnicode_AsUTF8AndSize(text.ptr(), &size)) {
    return {data, static_cast<size_t>(size)};
  }
  PyErr_Clear();
  PyObject* escaped = PyUnicode_AsEncodedString(text.ptr(), "utf-8", "surrogateescape");
  if (escaped == nullptr) nb::raise_python_error();
  return Utf8(nb::steal(escaped));
}

std::optional<HeldValue> ReadPlain(nb::handle object) {
  if (!PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(ndarray_type.ptr()))) {
    if (object.is_none()) return HeldValue();
    if (!nb::isinstance<HeldValue>(object)) return std::nullopt;
    return nb::cast<const HeldValue&>(object);
  }
  // The capsule keeps the array alive.
  nb::object capsule = object.attr("__array_struct__");
  const ArrayInterface& array = InterfaceIn(capsule);
  if ((array.flags & ArrayInterface::kPlain) != ArrayInterface::kPlain) return std::nullopt;
  const Dims shape(array.shape, array.rank);
  RaiseIfError(CheckElementCount(shape));
  if (array.kind == 'O') return ReadStrings(array);
  for (const NumpyType& type : kNumpyTypes) {
    if (type.kind != array.kind || type.size != array.item_size) continue;
    Tensor tensor = Tensor::Borrow(type.dtype, shape, array.data);
    if (type.dtype == DType::kBool && !HoldsOnlyZerosAndOnes(tensor)) break;
    return HeldValue{std::move(tensor), std::move(capsule)};
  }
  return std::nullopt;
}

bool Feed::Read(const nb::dict& inputs) {
  for (const auto [name, object] : inputs) {
    std::string text = Utf8(name);
    std::optional<HeldValue> held = ReadPlain(nb::borrow(object));
    if (!held) return false;
    values.push_back({std::move(text), std::move(held->value)});
    owners.push_back(std::move(held->owner));
  }
  return true;
}

nb::object ToPython(Value value) {
  if (value.is_tensor()) return ToArray(std::move(value.tensor()));
  if (value.is_none()) return nb::none();
  nb::list arrays;
  for (const Tensor& item : value.items()) arrays.append(ToArray(item));
  return arrays;
}

nb::list ToPython(std::vector<NamedValue> outputs) {
  nb::list values;
  for (NamedValue& output : outputs) values.append(ToPython(std::move(output.value)));
  return values;
}

void BindValues(nb::module_& module) {
  const nb::module_ numpy = nb::module_::import_("numpy");
  ndarray_type = nb::object(numpy.attr("ndarray")).release();
  numpy_empty = nb::object(numpy.attr("empty")).release();

  nb::class_<HeldValue>(module, "Value")
      .def_static("reinterpret", Reinterpret)
      .def_static("sequence", MakeSequence);
  module.def("zip_map", ZipMap);
}

}  // namespace onnxd::python
