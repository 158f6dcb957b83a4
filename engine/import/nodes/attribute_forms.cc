#include "engine/import/nodes/attribute_forms.h"

#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "engine/base/status.h"
#include "engine/import/tensors/type_protos.h"

namespace onnxd {
namespace {

using Proto = onnx::AttributeProto;

std::string_view FormName(AttributeForm form) {
  switch (form) {
    case Proto::INT:
      return "an int";
    case Proto::FLOAT:
      return "a float";
    case Proto::STRING:
      return "a string";
    case Proto::TENSOR:
      return "a tensor";
    case Proto::GRAPH:
      return "a graph";
    case Proto::INTS:
      return "a list of ints";
    case Proto::FLOATS:
      return "a list of floats";
    case Proto::STRINGS:
      return "a list of strings";
    case Proto::SPARSE_TENSOR:
      return "a sparse tensor";
    case Proto::TYPE_PROTO:
      return "a type";
    default:
      return "a list of tensors, graphs or types";
  }
}

// Writers that know only proto3 leave zeros out, and others write every scalar field. So a field
// that holds zero is ignored, unless no other field is set.
std::vector<AttributeForm> FilledForms(const Proto& attribute) {
  std::vector<AttributeForm> forms;
  const auto note = [&forms](bool filled, AttributeForm form) {
    if (filled) forms.push_back(form);
  };
  note(attribute.i() != 0, Proto::INT);
  note(attribute.f() != 0, Proto::FLOAT);
  note(!attribute.s().empty(), Proto::STRING);
  note(attribute.has_t(), Proto::TENSOR);
  note(attribute.has_g(), Proto::GRAPH);
  note(attribute.has_sparse_tensor(), Proto::SPARSE_TENSOR);
  note(attribute.has_tp(), Proto::TYPE_PROTO);
  note(attribute.ints_size() > 0, Proto::INTS);
  note(attribute.floats_size() > 0, Proto::FLOATS);
  note(attribute.strings_size() > 0, Proto::STRINGS);
  note(attribute.tensors_size() > 0, Proto::TENSORS);
  note(attribute.graphs_size() > 0, Proto::GRAPHS);
  if (forms.empty() && attribute.has_i() + attribute.has_f() + attribute.has_s() == 1) {
    forms.push_back(attribute.has_i() ? Proto::INT
                                      : (attribute.has_f() ? Proto::FLOAT : Proto::STRING));
  }
  return forms;
}

// Fills `to` with the same values in another form, if every one converts exactly.
bool Convert(const Tensor& values, AttributeForm form, Proto& to) {
  const bool single = form == Proto::INT || form == Proto::FLOAT || form == Proto::STRING;
  const bool wants_ints = form == Proto::INT || form == Proto::INTS;
  const bool wants_floats = form == Proto::FLOAT || form == Proto::FLOATS;
  if (values.rank() > 1 || (single && values.size() != 1)) return false;
  if (values.dtype() == DType::kString) {
    if (form != Proto::STRING && form != Proto::STRINGS) return false;
    for (const std::string& text : values.values<std::string>()) {
      single ? to.set_s(text) : to.add_strings(text);
    }
    return true;
  }
  const bool holds_ints = IsInteger(values.dtype()) || values.dtype() == DType::kBool;
  const bool holds_floats = IsFloat(values.dtype()) && StoredBits(values.dtype()) > 8;
  if (!(wants_ints || wants_floats) || !(holds_ints || holds_floats)) return false;
  for (int64_t i = 0; i < values.size(); ++i) {
    const double number = values.DoubleAt(i);
    if (wants_floats) {
      const auto narrow = static_cast<float>(number);
      if (narrow != number) return false;
      single ? to.set_f(narrow) : to.add_floats(narrow);
    } else {
      if (holds_floats && !(std::abs(number) < 0x1p62 && number == std::trunc(number)))
        return false;
      const int64_t integer = holds_floats ? static_cast<int64_t>(number) : values.IntAt(i);
      single ? to.set_i(integer) : to.add_ints(integer);
    }
  }
  return true;
}

// Cast's `to` was a type's name before it became a number.
bool ConvertTypeName(const Proto& from, AttributeForm form, Proto& to) {
  if (from.name() != "to") return false;
  onnx::TensorProto::DataType type = onnx::TensorProto::UNDEFINED;
  if (form == Proto::INT &&
      onnx::TensorProto::DataType_Parse(absl::AsciiStrToUpper(from.s()), &type)) {
    to.set_i(type);
    return true;
  }
  if (form != Proto::STRING || !DTypeFromOnnx(from.i())) return false;
  to.set_s(onnx::TensorProto::DataType_Name(static_cast<int>(from.i())));
  return true;
}

}  // namespace

bool NormalizeAttribute(Proto& attribute, AttributeForm expected, TensorDecoder& decoder,
                        const Place& place, FindingLog& log) {
  const std::vector<AttributeForm> filled = FilledForms(attribute);
  if (filled.size() > 1) {
    log.Error("attribute-ambiguous", place,
              absl::StrCat("it holds both ", FormName(filled[0]), " and ", FormName(filled[1])));
    return false;
  }
  const AttributeForm declared = attribute.type();
  const AttributeForm unfilled = declared != Proto::UNDEFINED ? declared : expected;
  const AttributeForm actual = filled.empty() ? unfilled : filled[0];
  if (actual == Proto::UNDEFINED) {
    log.Error("attribute-ambiguous", place, "it has neither a type nor a value");
    return false;
  }
  attribute.set_type(actual);
  if (expected == Proto::UNDEFINED || actual == expected) {
    if (declared != actual) {
      log.Warn("attribute-type-field", place,
               absl::StrCat("it holds ", FormName(actual), ", but its type field ",
                            declared == Proto::UNDEFINED ? "is missing" : "says ",
                            declared == Proto::UNDEFINED ? "" : FormName(declared)),
               absl::StrCat("It is read as ", FormName(actual)));
    }
    return true;
  }

  const std::string mismatch =
      absl::StrCat("it must be ", FormName(expected), ", but is ", FormName(actual));
  Proto converted;
  bool converts = ConvertTypeName(attribute, expected, converted);
  if (!converts && actual != Proto::GRAPH) {
    const std::optional<Attribute> value = DecodeAttribute(attribute, decoder, place, log);
    if (!value) return false;
    const absl::StatusOr<Tensor> values = AttributeAsTensor(*value);
    converts = values.ok() && Convert(*values, expected, converted);
  }
  if (!converts) {
    log.Error("attribute-wrong-type", place, mismatch);
    return false;
  }
  log.Warn("attribute-other-form", place, mismatch,
           absl::StrCat("It is read as ", FormName(expected), " with the same value"));
  converted.set_name(attribute.name());
  converted.set_type(expected);
  attribute.Swap(&converted);
  return true;
}

std::optional<Attribute> DecodeAttribute(Proto& attribute, TensorDecoder& decoder,
                                         const Place& place, FindingLog& log) {
  switch (attribute.type()) {
    case Proto::INT:
      return attribute.i();
    case Proto::FLOAT:
      return attribute.f();
    case Proto::STRING:
      return attribute.s();
    case Proto::INTS:
      return std::vector<int64_t>(attribute.ints().begin(), attribute.ints().end());
    case Proto::FLOATS:
      return std::vector<float>(attribute.floats().begin(), attribute.floats().end());
    case Proto::STRINGS:
      return std::vector<std::string>(attribute.strings().begin(), attribute.strings().end());
    case Proto::TENSOR:
    case Proto::SPARSE_TENSOR: {
      Tensor tensor =
          attribute.type() == Proto::TENSOR
              ? decoder.Decode(*attribute.mutable_t(), place.Part("", "t"))
              : decoder.Decode(*attribute.mutable_sparse_tensor(), place.Part("", "sparse_tensor"));
      if (!tensor) return std::nullopt;
      return tensor;
    }
    case Proto::TYPE_PROTO: {
      absl::StatusOr<ValueInfo> type = ReadType(attribute.tp());
      if (type.ok()) return *std::move(type);
      log.Fail("attribute-invalid", place, type.status());
      return std::nullopt;
    }
    default:
      log.Error(
          "attribute-wrong-type", place,
          absl::StrCat("it is ", FormName(attribute.type()), ", which this operator never takes"));
      return std::nullopt;
  }
}

absl::StatusOr<Tensor> AttributeAsTensor(const Attribute& attribute) {
  return std::visit(
      []<typename T>(const T& value) -> absl::StatusOr<Tensor> {
        if constexpr (std::is_same_v<T, Tensor>) {
          return value;
        } else if constexpr (std::is_same_v<T, ValueInfo>) {
          return Invalid("a type is not a value");
        } else if constexpr (DTypeOf<T>() != DType::kUndefined) {
          return Tensor::Scalar(value);
        } else {
          return Tensor::Vector<typename T::value_type>(value);
        }
      },
      attribute);
}

}  // namespace onnxd
