#include "server/http/routes/json_tensor.h"

#include <cmath>

#include "engine/base/status.h"
#include "engine/base/text.h"
#include "engine/tensor/half.h"
#include "server/api/wire_tensor.h"
#include "server/common/json_document.h"

namespace onnxd {
namespace {

std::string ScalarText(const JsonScalar& scalar) {
  return std::visit(
      []<typename T>(T value) -> std::string {
        if constexpr (std::is_null_pointer_v<T>) {
          return "null";
        } else if constexpr (std::is_class_v<T>) {
          return absl::StrCat("the string ", Quoted(value));
        } else {
          return absl::StrFormat("%v", value);
        }
      },
      scalar);
}

std::optional<double> AsDouble(const JsonScalar& scalar) {
  if (const auto* value = std::get_if<double>(&scalar)) return *value;
  if (const auto* value = std::get_if<int64_t>(&scalar)) return static_cast<double>(*value);
  if (const auto* value = std::get_if<uint64_t>(&scalar)) return static_cast<double>(*value);
  return std::nullopt;
}

// This and Store return false for a value that the type cannot hold.
bool StoreFloat(const JsonScalar& scalar, Tensor& tensor, int64_t index) {
  const std::optional<double> value = AsDouble(scalar);
  if (!value) return false;
  if (tensor.dtype() == DType::kFloat32) {
    const float narrow = tensor.mutable_data<float>()[index] = static_cast<float>(*value);
    return std::isinf(narrow) == std::isinf(*value);
  }
  if (tensor.dtype() == DType::kFloat64) {
    tensor.mutable_data<double>()[index] = *value;
  } else {
    tensor.mutable_data<uint16_t>()[index] = tensor.dtype() == DType::kFloat16
                                                 ? ToFloat16(*value)
                                                 : ToBFloat16(static_cast<float>(*value));
  }
  return std::isinf(tensor.DoubleAt(index)) == std::isinf(*value);
}

bool Store(const JsonScalar& scalar, Tensor& tensor, int64_t index) {
  using Integers =
      TypeList<int64_t, int32_t, int16_t, int8_t, uint64_t, uint32_t, uint16_t, uint8_t>;
  const DType dtype = tensor.dtype();
  if (dtype == DType::kString) {
    const auto* text = std::get_if<std::string_view>(&scalar);
    if (text != nullptr) tensor.mutable_data<std::string>()[index] = *text;
    return text != nullptr;
  }
  if (dtype == DType::kBool) {
    uint8_t& out = tensor.mutable_data<uint8_t>()[index];
    const auto* value = std::get_if<bool>(&scalar);
    if (value != nullptr) out = *value ? 1 : 0;
    return value != nullptr || (StoreInteger(scalar, out) && out <= 1);
  }
  if (!Integers::kSet.contains(dtype)) return StoreFloat(scalar, tensor, index);
  return Integers::Visit(
      dtype, [&]<typename T>() { return StoreInteger(scalar, tensor.mutable_data<T>()[index]); });
}

// Walks the data twice: first to count it, so that a false shape allocates nothing, and then to
// fill.
class DataReader {
 public:
  DataReader(std::string_view text, DType dtype) : text_(text), dtype_(dtype) {}

  absl::StatusOr<Tensor> Read(std::optional<Dims> wanted) {
    RETURN_IF_ERROR(document_.Open(text_));
    const bool is_array = text_.starts_with('[');
    if (is_array) RETURN_IF_ERROR(WalkRoot());
    const int64_t count = is_array ? count_ : 1;
    ASSIGN_OR_RETURN(tensor_, AllocateWireTensor(dtype_, wanted.value_or(nesting_), count));
    if (wanted && !NestingFits(*wanted)) {
      return Invalid("the data is nested as %s, but the shape is %s", ShapeString(nesting_),
                     ShapeString(*wanted));
    }
    count_ = 0;
    if (is_array) {
      document_.root().rewind();
      RETURN_IF_ERROR(WalkRoot());
    } else {
      RETURN_IF_ERROR(Fill(document_.root(), text_));
    }
    return std::move(tensor_);
  }

 private:
  // Nesting may merge neighbouring axes, as flat data merges all, but not cut across them.
  bool NestingFits(Dims shape) const {
    int64_t outer = 1;
    int64_t wanted = 1;
    size_t axis = 0;
    if (count_ == 0) return true;
    for (const int64_t size : nesting_) {
      outer *= size;
      for (; wanted < outer && axis < shape.size(); ++axis) wanted *= shape[axis];
      if (wanted != outer) return false;
    }
    return true;
  }

  absl::Status WalkRoot() {
    simdjson::ondemand::array array;
    RETURN_IF_ERROR(document_.Check(document_.root().get_array().get(array)));
    RETURN_IF_ERROR(Walk(array, 0));
    return document_.CheckEnd();
  }

  absl::Status Walk(simdjson::ondemand::array array, size_t depth) {
    if (depth >= kMaxJsonDepth) return JsonTooDeep();
    if (depth == nesting_.size()) {
      if (count_ > 0) return MixedDepths();
      nesting_.push_back(kUnknown);
    }
    int64_t size = 0;
    for (auto result : array) {
      simdjson::ondemand::value item;
      RETURN_IF_ERROR(document_.Check(result.get(item)));
      const std::string_view token = item.raw_json_token();
      ++size;
      if (token.starts_with('[')) {
        simdjson::ondemand::array inner;
        RETURN_IF_ERROR(document_.Check(item.get_array().get(inner)));
        RETURN_IF_ERROR(Walk(inner, depth + 1));
        continue;
      }
      if (depth + 1 != nesting_.size()) return MixedDepths();
      // The counting pass would skip these tokens without noticing the error.
      if (token.empty() || std::string_view("{]},:").find(token[0]) != std::string_view::npos) {
        return token.starts_with('{') ? Invalid("element %d of the data is an object", count_)
                                      : document_.Check(simdjson::TAPE_ERROR);
      }
      if (tensor_) RETURN_IF_ERROR(Fill(item, token));
      ++count_;
    }
    if (nesting_[depth] == kUnknown) nesting_[depth] = size;
    if (nesting_[depth] == size) return absl::OkStatus();
    return Invalid("the data is ragged: at depth %d, one list has %s and another has %d", depth + 1,
                   Counted(nesting_[depth], "item"), size);
  }

  static absl::Status MixedDepths() {
    return Invalid("the data is ragged: it has both values and lists at one depth");
  }

  template <typename Value>
  absl::Status Fill(Value& value, std::string_view token) {
    if (token.starts_with('{')) return Invalid("the data is an object; expected an array");
    if (count_ >= tensor_.size()) return document_.Check(simdjson::TAPE_ERROR);
    JsonScalar scalar;
    RETURN_IF_ERROR(document_.ReadScalar(value, token, scalar));
    if (Store(scalar, tensor_, count_)) return absl::OkStatus();
    return Invalid("element %d of the data is %s, which %s cannot hold", count_, ScalarText(scalar),
                   DatatypeName(dtype_));
  }

  std::string_view text_;
  DType dtype_;
  JsonDocument document_;
  Shape nesting_;
  int64_t count_ = 0;
  Tensor tensor_;
};

}  // namespace

absl::StatusOr<Tensor> TensorFromJson(std::string_view text, DType dtype,
                                      std::optional<Dims> shape) {
  return DataReader(TrimmedJson(text), dtype).Read(shape);
}

}  // namespace onnxd
