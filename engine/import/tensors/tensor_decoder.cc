#include "engine/import/tensors/tensor_decoder.h"

#include <onnx/onnx_pb.h>

#include <array>
#include <cmath>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "engine/base/memory.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "engine/tensor/half.h"

namespace onnxd {
namespace {

using onnx::TensorProto;

enum class Field : uint8_t { kRaw, kExternal, kFloat, kDouble, kInt32, kInt64, kUint64, kString };

std::string_view NameOf(Field field) {
  constexpr std::array<std::string_view, 8> kNames = {"raw_data",    "external_data", "float_data",
                                                      "double_data", "int32_data",    "int64_data",
                                                      "uint64_data", "string_data"};
  return kNames[static_cast<size_t>(field)];
}

std::vector<Field> FilledFields(const TensorProto& proto) {
  const std::array<bool, 8> filled = {
      !proto.raw_data().empty(),
      proto.data_location() == TensorProto::EXTERNAL || proto.external_data_size() > 0,
      proto.float_data_size() > 0,
      proto.double_data_size() > 0,
      proto.int32_data_size() > 0,
      proto.int64_data_size() > 0,
      proto.uint64_data_size() > 0,
      proto.string_data_size() > 0};
  std::vector<Field> fields;
  for (size_t i = 0; i < filled.size(); ++i) {
    if (filled[i]) fields.push_back(static_cast<Field>(i));
  }
  return fields;
}

// The typed field in which the specification keeps a type.
Field StandardField(DType type) {
  switch (type) {
    case DType::kFloat32:
    case DType::kComplex64:
      return Field::kFloat;
    case DType::kFloat64:
    case DType::kComplex128:
      return Field::kDouble;
    case DType::kInt64:
      return Field::kInt64;
    case DType::kUint32:
    case DType::kUint64:
      return Field::kUint64;
    case DType::kString:
      return Field::kString;
    default:
      return Field::kInt32;
  }
}

bool IsPacked(DType type) { return type != DType::kString && StoredBits(type) < 8; }
int64_t StoredBytes(DType type, int64_t count) { return CeilDiv(count * StoredBits(type), 8); }

// Spreads the packed bytes at the start of a tensor to one element a byte. Going backwards, no byte
// is overwritten before it is read.
void Unpack(Tensor& tensor) {
  if (!IsPacked(tensor.dtype())) return;
  const int bits = StoredBits(tensor.dtype());
  const int sign = IsSignedInteger(tensor.dtype()) ? 1 << (bits - 1) : 0;
  auto* bytes = tensor.mutable_data<uint8_t>();
  for (int64_t i = tensor.size() - 1; i >= 0; --i) {
    // A 6-bit element may end in the byte after the one in which it starts.
    const int pair = bytes[i * bits / 8] | bytes[((i + 1) * bits - 1) / 8] << 8;
    const int value = pair >> (i * bits % 8) & ((1 << bits) - 1);
    bytes[i] = static_cast<uint8_t>((value ^ sign) - sign);
  }
}

// Stores one entry of a typed field, if the type holds it exactly. A long double holds every entry
// of every field.
bool Store(long double value, bool is_bit_pattern, DType type, std::byte* to) {
  const auto put = [to](auto stored) {
    std::memcpy(to, &stored, sizeof(stored));
    return true;
  };
  const auto same = [value](long double stored) { return stored == value || std::isnan(value); };
  if (IsFloat(type) && !is_bit_pattern) {
    const auto narrow = static_cast<float>(value);
    const auto wide = static_cast<double>(value);
    if (type == DType::kFloat64) return same(wide) && put(wide);
    if (type == DType::kFloat32) return same(narrow) && put(narrow);
    if (type == DType::kFloat16)
      return same(Float16ToFloat(ToFloat16(wide))) && put(ToFloat16(wide));
    return same(BFloat16ToFloat(ToBFloat16(narrow))) && put(ToBFloat16(narrow));
  }
  const int64_t width = ElementSize(type);
  const long double range = std::ldexp(1.0L, static_cast<int>(8 * width));
  // Writers differ on whether they extend the sign of a bit pattern.
  const long double lowest = is_bit_pattern || IsSignedInteger(type) ? -range / 2 : 0;
  const long double end = !is_bit_pattern && IsSignedInteger(type) ? range / 2 : range;
  if (!(value >= lowest && value < end) || value != std::trunc(value)) return false;
  const uint64_t bits =
      value < 0 ? static_cast<uint64_t>(static_cast<int64_t>(value)) : static_cast<uint64_t>(value);
  std::memcpy(to, &bits, width);
  return true;
}

// Reads one proto whose type and shape are valid.
class Payload {
 public:
  Payload(const TensorProto& proto, DType type, Shape shape, const Place& place, FindingLog& log)
      : proto_(proto), type_(type), shape_(std::move(shape)), place_(place), log_(log) {}

  std::string TypeString() const { return absl::StrCat(type_, ShapeString(shape_)); }

  // The proto's raw_data is still in the model's file.
  void SetUnread(const InputFile& file, FileRange range) {
    unread_ = {&file, range.offset};
    unread_bytes_ = range.bytes;
  }

  Tensor Read(Field field, ExternalData& external) const {
    if ((type_ == DType::kString) != (field == Field::kString)) return WrongField(field);
    switch (field) {
      case Field::kRaw:
        return ReadRaw();
      case Field::kExternal:
        return ReadExternal(external);
      case Field::kFloat:
        return ReadNumbers<float>(proto_.float_data(), field);
      case Field::kDouble:
        return ReadNumbers<double>(proto_.double_data(), field);
      case Field::kInt32:
        return ReadNumbers<int32_t>(proto_.int32_data(), field);
      case Field::kInt64:
        return ReadNumbers<int64_t>(proto_.int64_data(), field);
      case Field::kUint64:
        return ReadNumbers<uint64_t>(proto_.uint64_data(), field);
      default:
        return ReadStrings();
    }
  }

  Tensor Allocate() const {
    absl::StatusOr<Tensor> tensor = Tensor::Allocate(type_, shape_);
    if (!tensor.ok()) log_.Fail("limit-memory", place_, tensor.status());
    return std::move(tensor).value_or(Tensor());
  }

 private:
  int64_t count() const { return ElementCount(shape_); }

  Tensor WrongField(Field field) const {
    log_.Error("tensor-wrong-field", place_,
               absl::StrFormat("%s belongs in %s, but is in %s, where it has no one meaning",
                               TypeString(), NameOf(StandardField(type_)), NameOf(field)));
    return {};
  }

  Tensor AllocateIfHeld(int64_t needed, int64_t held, std::string_view unit, Field field) const {
    if (needed == held) return Allocate();
    log_.Error("tensor-size-mismatch", place_,
               absl::StrFormat("%s needs %s, but %s holds %d", TypeString(), Counted(needed, unit),
                               NameOf(field), held));
    return {};
  }

  Tensor ReadRaw() const {
    const std::string& raw = proto_.raw_data();
    Tensor tensor = AllocateIfHeld(StoredBytes(type_, count()),
                                   unread_ ? unread_bytes_ : std::ssize(raw), "byte", Field::kRaw);
    if (!tensor) return {};
    if (unread_) return ReadFile(*unread_, std::move(tensor));
    std::memcpy(tensor.mutable_data(), raw.data(), raw.size());
    Unpack(tensor);
    return tensor;
  }

  Tensor ReadExternal(ExternalData& external) const {
    const auto slice =
        external.Locate(proto_, TypeString(), StoredBytes(type_, count()), place_, log_);
    Tensor tensor = slice ? Allocate() : Tensor();
    return tensor ? ReadFile(*slice, std::move(tensor)) : Tensor();
  }

  Tensor ReadFile(const ExternalData::Slice& slice, Tensor tensor) const {
    const absl::Status read =
        slice.file->Read(slice.offset, StoredBytes(type_, count()), tensor.mutable_data());
    if (!read.ok()) {
      log_.Fail("file-unreadable", place_, At("the file that holds it", read));
      return {};
    }
    Unpack(tensor);
    return tensor;
  }

  Tensor ReadStrings() const {
    Tensor tensor = AllocateIfHeld(count(), proto_.string_data_size(), "string", Field::kString);
    if (!tensor) return {};
    std::ranges::copy(proto_.string_data(), tensor.mutable_data<std::string>());
    const absl::Status reserved = tensor.ReserveCharacters();
    if (reserved.ok()) return tensor;
    log_.Fail("limit-memory", place_, reserved);
    return {};
  }

  template <typename Entry>
  Tensor ReadNumbers(std::span<const Entry> entries, Field field) const {
    const bool standard = field == StandardField(type_);
    const bool is_complex = type_ == DType::kComplex64 || type_ == DType::kComplex128;
    // In an integer field, a float could be its value or its bits.
    const bool has_values = IsFloat(type_)
                                ? std::is_floating_point_v<Entry> && StoredBits(type_) > 8
                                : !is_complex && !IsPacked(type_);
    if (!standard && !has_values) return WrongField(field);

    // An entry holds a byte of packed 4- or 2-bit elements, but only one 6-bit element.
    const bool six_bits = StoredBits(type_) == 6;
    const bool packed = IsPacked(type_) && !six_bits;
    const int64_t needed = packed ? StoredBytes(type_, count()) : count() * (is_complex ? 2 : 1);
    Tensor tensor = AllocateIfHeld(needed, std::ssize(entries), "value", field);
    if (!tensor) return {};
    if (standard && ElementSize(type_) >= static_cast<int64_t>(sizeof(Entry))) {
      std::memcpy(tensor.mutable_data(), entries.data(), entries.size_bytes());
      return tensor;
    }
    const bool bit_patterns = standard && (IsFloat(type_) || IsPacked(type_));
    for (int64_t i = 0; i < needed; ++i) {
      if ((six_bits && static_cast<int64_t>(entries[i]) >> 6 != 0) ||
          !Store(entries[i], bit_patterns, type_, tensor.mutable_data() + i * ElementSize(type_))) {
        log_.Error("tensor-value-out-of-range", place_,
                   absl::StrCat("entry ", i, " of ", NameOf(field), " is ", entries[i], ", which ",
                                type_, " cannot hold"));
        return {};
      }
    }
    if (packed) Unpack(tensor);
    return tensor;
  }

  const TensorProto& proto_;
  DType type_;
  Shape shape_;
  const Place& place_;
  FindingLog& log_;
  std::optional<ExternalData::Slice> unread_;
  int64_t unread_bytes_ = 0;
};

std::optional<Shape> ReadDims(Dims dims, const ModelLimits& limits, const Place& place,
                              FindingLog& log) {
  if (!CheckRank("it", std::ssize(dims), limits, place, log)) return std::nullopt;
  if (IsKnown(dims) && CheckElementCount(dims).ok()) return Shape(dims.begin(), dims.end());
  log.Error("tensor-dims-invalid", place,
            absl::StrCat("its dims [", absl::StrJoin(dims, ","), "] are ",
                         IsKnown(dims) ? "too large for any file" : "negative"));
  return std::nullopt;
}

// True if any byte was neither 0 nor 1.
bool NormalizeBools(Tensor& tensor) {
  bool changed = false;
  for (uint8_t& byte : tensor.mutable_values<uint8_t>()) {
    changed |= byte > 1;
    byte = byte != 0 ? 1 : 0;
  }
  return changed;
}

// Puts a sparse tensor's values at its indices, which are flat or are coordinates.
absl::Status Scatter(const Tensor& values, const Tensor& indices, Tensor& dense) {
  const int64_t count = values.size();
  const bool flat = indices.shape() == Shape{count};
  if (values.rank() != 1 || !IsInteger(indices.dtype()) ||
      (!flat && indices.shape() != Shape{count, dense.rank()})) {
    return Invalid(
        "sparse values must be [n], with integer indices [n] or [n,%d], but they are %s and %s",
        dense.rank(), values.TypeString(), indices.TypeString());
  }
  const Shape bounds = flat ? Shape{dense.size()} : dense.shape();
  const int64_t width = ElementSize(dense.dtype());
  absl::flat_hash_set<int64_t> taken;
  for (int64_t i = 0, next = 0; i < count; ++i) {
    int64_t position = 0;
    for (const int64_t bound : bounds) {
      const int64_t index = indices.IntAt(next++);
      if (index < 0 || index >= bound) {
        return Invalid("sparse value %d has the index %d, outside [0, %d)", i, index, bound);
      }
      position = position * bound + index;
    }
    if (!taken.insert(position).second) return Invalid("element %d is given twice", position);
    CopyElements(dense.dtype(), values.data() + i * width, 1,
                 dense.mutable_data() + position * width);
  }
  return absl::OkStatus();
}

}  // namespace

Tensor TensorDecoder::Decode(TensorProto& proto, const Place& place) {
  const auto unread = unread_.ranges.extract(&proto);
  const std::optional<DType> type = DTypeFromOnnx(proto.data_type());
  if (!type) {
    log_.Error(proto.data_type() >= kDTypeCount ? "unsupported-type" : "tensor-type-invalid", place,
               absl::StrFormat("data_type must be from 1 to %d, but is %d", kDTypeCount - 1,
                               proto.data_type()));
  }
  const std::optional<Shape> shape = ReadDims(proto.dims(), limits_, place, log_);
  if (!type || !shape) return {};
  if (proto.has_segment()) {
    log_.Error("unsupported-feature", place,
               "it is one segment of a tensor that is stored in parts");
    return {};
  }

  Payload payload(proto, *type, *shape, place, log_);
  std::vector<Field> fields = FilledFields(proto);
  if (unread) {
    payload.SetUnread(*unread_.file, unread.mapped());
    if (fields.empty() || fields[0] != Field::kRaw) fields.insert(fields.begin(), Field::kRaw);
  }
  if (fields.empty()) {
    if (ElementCount(*shape) == 0) return payload.Allocate();
    log_.Error("tensor-data-missing", place,
               absl::StrFormat("%s needs %s, but holds no data", payload.TypeString(),
                               Counted(ElementCount(*shape), "value")),
               shape->empty() ? "A tensor without dims is a scalar; an empty one has the dims [0]"
                              : "Export the model again with its weights");
    return {};
  }
  Tensor tensor = payload.Read(fields[0], external_);
  for (size_t i = 1; i < fields.size() && tensor; ++i) {
    const Tensor other = payload.Read(fields[i], external_);
    if (other && !Identical(tensor, other)) {
      log_.Error("tensor-fields-conflict", place,
                 absl::StrFormat("%s and %s are both filled, with different values",
                                 NameOf(fields[0]), NameOf(fields[i])));
      return {};
    }
    if (!other) return {};
  }
  if (!tensor) return {};

  if (*type == DType::kBool && NormalizeBools(tensor)) {
    log_.Warn("tensor-bool-not-canonical", place, "a bool must be 0 or 1, but some are larger",
              "They are read as true");
  } else if (fields.size() > 1) {
    log_.Warn("tensor-stored-twice", place,
              absl::StrCat("only one field may hold the values, but ", NameOf(fields[0]), " and ",
                           NameOf(fields[1]), " do"),
              "They agree, so one is kept");
  } else if (fields[0] > Field::kExternal && fields[0] != StandardField(*type)) {
    log_.Warn("tensor-in-other-field", place,
              absl::StrFormat("%s belongs in %s or raw_data, but is in %s", payload.TypeString(),
                              NameOf(StandardField(*type)), NameOf(fields[0])),
              "Every value converts exactly, so they are read from there");
  } else {
    if (fields[0] == Field::kExternal && proto.data_location() != TensorProto::EXTERNAL) {
      log_.Warn("external-location-unset", place,
                "it has external_data, but its data_location is not EXTERNAL",
                "It holds no other data, so the external file is read");
      proto.set_data_location(TensorProto::EXTERNAL);
    }
    return tensor;
  }
  EncodeTensor(tensor, proto);
  return tensor;
}

Tensor TensorDecoder::Decode(onnx::SparseTensorProto& proto, const Place& place) {
  const Tensor values = Decode(*proto.mutable_values(), place.Part("values", "values"));
  const bool all_zero = values && values.size() == 0;
  const Tensor indices =
      all_zero ? Tensor() : Decode(*proto.mutable_indices(), place.Part("indices", "indices"));
  const std::optional<Shape> shape = ReadDims(proto.dims(), limits_, place, log_);
  if (!values || !(indices || all_zero) || !shape) return {};
  absl::StatusOr<Tensor> dense = Tensor::Zeros(values.dtype(), *shape);
  absl::Status status = dense.ok() && !all_zero ? Scatter(values, indices, *dense) : dense.status();
  if (status.ok()) status = dense->ReserveCharacters();
  if (status.ok()) return *std::move(dense);
  log_.Fail("sparse-tensor-invalid", place, status);
  return {};
}

std::string PayloadFields(const TensorProto& proto) {
  return absl::StrJoin(FilledFields(proto), " and ",
                       [](std::string* text, Field field) { text->append(NameOf(field)); });
}

void ReleasePayload(TensorProto& proto) {
  // Clearing a field would keep its memory.
  TensorProto hollow;
  hollow.set_name(proto.name());
  hollow.Swap(&proto);
}

void EncodeTensor(const Tensor& tensor, TensorProto& proto) {
  TensorProto encoded;
  if (proto.has_name()) encoded.set_name(proto.name());
  if (proto.has_doc_string()) encoded.set_doc_string(proto.doc_string());
  *encoded.mutable_metadata_props() = proto.metadata_props();
  encoded.set_data_type(static_cast<int>(tensor.dtype()));
  encoded.mutable_dims()->Assign(tensor.shape().begin(), tensor.shape().end());
  if (tensor.dtype() == DType::kString) {
    for (const std::string& text : tensor.values<std::string>()) encoded.add_string_data(text);
  } else if (IsPacked(tensor.dtype())) {
    const int bits = StoredBits(tensor.dtype());
    std::string& raw = *encoded.mutable_raw_data();
    raw.resize(StoredBytes(tensor.dtype(), tensor.size()));
    for (int64_t i = 0; i < tensor.size(); ++i) {
      int value = (tensor.data<uint8_t>()[i] & ((1 << bits) - 1)) << (i * bits % 8);
      for (int64_t at = i * bits / 8; value != 0; ++at, value >>= 8) {
        raw[at] = static_cast<char>(raw[at] | value);
      }
    }
  } else {
    encoded.set_raw_data(std::string_view(tensor.data<char>(), tensor.byte_size()));
  }
  encoded.Swap(&proto);
}

}  // namespace onnxd
