"""The values that the compiled module does not take or give as they are."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from onnxd._engine import Value, zip_map
from onnxd._errors import Error, InvalidArgument

if TYPE_CHECKING:
    from onnxd._engine import Spec

Array = npt.NDArray[Any]

# The types that NumPy lacks, by their names in the package ml_dtypes, with their ONNX numbers.
_EXTRA_TYPES = {
    "bfloat16": 16,
    "float8_e4m3fn": 17,
    "float8_e4m3fnuz": 18,
    "float8_e5m2": 19,
    "float8_e5m2fnuz": 20,
    "uint4": 21,
    "int4": 22,
    "float4_e2m1fn": 23,
    "float8_e8m0fnu": 24,
    "uint2": 25,
    "int2": 26,
    "float6_e2m3fn": 27,
    "float6_e3m2fn": 28,
}
_EXTRA_NAMES = {number: name for name, number in _EXTRA_TYPES.items()}


def _numpy_type(spec: "Spec") -> "np.dtype[Any]":
    name = _EXTRA_NAMES.get(spec["element_type"])
    if name is None:
        return np.dtype(object if spec["element_name"] == "string" else spec["element_name"])
    try:
        import ml_dtypes
    except ImportError:
        raise Error(f'"{spec["name"]}" is {name}, which needs `pip install ml_dtypes`') from None
    return np.dtype(getattr(ml_dtypes, name))


def plain(array: Array) -> Array | Value:
    """The same tensor in a form that the compiled module takes."""
    dtype = array.dtype
    if dtype.kind in "UST":
        return array.astype(object, order="C")
    if dtype.kind == "O":
        texts = [item if isinstance(item, str | bytes) else str(item) for item in array.flat]
        return np.array(texts, object).reshape(array.shape)
    if dtype.kind == "b":
        return np.asarray(array.view(np.uint8) != 0, order="C")
    if dtype.isbuiltin == 2 and dtype.name in _EXTRA_TYPES:
        if "int" in dtype.name:
            bits = array.astype(np.uint8 if dtype.name.startswith("u") else np.int8)
        else:
            bits = array.view(f"u{dtype.itemsize}")
        return Value.reinterpret(np.require(bits, None, ["C", "A"]), _EXTRA_TYPES[dtype.name])
    if dtype.kind not in "iufc" or dtype.char in "gG" or dtype.isbuiltin == 2:
        raise ValueError(f"ONNX has no element type like {dtype}")
    return np.require(array, dtype.newbyteorder("="), ["C", "A"])


def _as_array(value: Any, spec: "Spec") -> Array:
    """An array keeps its type. Python's own numbers and lists take that of the input."""
    if hasattr(value, "__array__") or isinstance(value, memoryview):
        return np.asarray(value)
    dtype = _numpy_type(spec)
    if isinstance(value, Mapping | set):
        raise ValueError(f"it is a {type(value).__name__}")
    if dtype.kind == "O":
        array = np.array(value, object)
        if any(isinstance(item, list | tuple | np.ndarray) for item in array.flat):
            raise ValueError("its rows differ in length")
        return array
    given = np.asarray(value)
    if given.dtype.kind not in "biuf" + dtype.kind:
        raise ValueError("it holds something other than numbers of that type")
    array = np.asarray(value, dtype)
    if dtype.kind in "biu" and not np.array_equal(array, given):
        raise ValueError(f"it holds numbers that {dtype} cannot")
    return array


def _convert(value: Any, spec: "Spec") -> Array | Value | None:
    if value is None or isinstance(value, Value):
        return value
    if spec["is_sequence"] and isinstance(value, list | tuple):
        items = [plain(_as_array(item, spec)) for item in value]
        return Value.sequence(items, spec["element_type"])
    return plain(_as_array(value, spec))


def _split_map(name: str, value: Any) -> dict[str, Any]:
    """The engine takes a map as two vectors. ONNX Runtime also takes a list of one dict."""
    if isinstance(value, list | tuple | np.ndarray) and len(value) == 1:
        value = value[0]
    if not isinstance(value, Mapping):
        raise InvalidArgument(f'input "{name}" must be one dict, but is a {type(value).__name__}')
    return {f"{name}.keys": list(value), f"{name}.values": list(value.values())}


def convert_inputs(
    inputs: Mapping[str, Any], specs: Mapping[str, "Spec"], maps: Collection[str] = ()
) -> dict[str, Array | Value | None]:
    """The inputs in forms that the compiled module takes. It reports wrong names and shapes."""
    if not isinstance(inputs, Mapping):
        raise TypeError(f"the inputs must be a dict by name, but are a {type(inputs).__name__}")
    given = {name: value for name, value in inputs.items() if name not in maps}
    for name in inputs.keys() & maps:
        given.update(_split_map(name, inputs[name]))
    converted, faults = {}, []
    for name, value in given.items():
        try:
            converted[name] = _convert(value, specs[name]) if name in specs else None
        except (ValueError, TypeError, OverflowError) as error:
            faults.append(f'input "{name}" must be {specs[name]["type"]}, but {error}')
    if faults:
        raise InvalidArgument("\n".join(faults))
    return converted


def _in_extra_type(spec: "Spec", bits: Any) -> Any:
    if isinstance(bits, list):
        return [_in_extra_type(spec, item) for item in bits]
    if bits is None:
        return None
    dtype = _numpy_type(spec)
    return bits.astype(dtype) if "int" in dtype.name else bits.view(dtype)


def output_converter(spec: "Spec") -> Callable[[Any], Any] | None:
    """What finishes an output of the compiled module, if anything must."""
    if spec["class_labels"] is not None:
        return functools.partial(zip_map, tuple(spec["class_labels"].tolist()))
    if spec["element_type"] in _EXTRA_NAMES:
        return functools.partial(_in_extra_type, spec)
    return None
