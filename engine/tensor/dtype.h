// Element types.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>

namespace onnxd {

// Numbered as in ONNX's TensorProto.DataType. In memory, the 6-, 4- and 2-bit types take one byte
// an element (int4 and int2 read as int8_t, the others as uint8_t), and bool is 0 or 1.
enum class DType : uint8_t {
  kUndefined = 0,
  kFloat32 = 1,
  kUint8 = 2,
  kInt8 = 3,
  kUint16 = 4,
  kInt16 = 5,
  kInt32 = 6,
  kInt64 = 7,
  kString = 8,
  kBool = 9,
  kFloat16 = 10,
  kFloat64 = 11,
  kUint32 = 12,
  kUint64 = 13,
  kComplex64 = 14,
  kComplex128 = 15,
  kBFloat16 = 16,
  kFloat8E4M3FN = 17,
  kFloat8E4M3FNUZ = 18,
  kFloat8E5M2 = 19,
  kFloat8E5M2FNUZ = 20,
  kUint4 = 21,
  kInt4 = 22,
  kFloat4E2M1 = 23,
  kFloat8E8M0 = 24,
  kUint2 = 25,
  kInt2 = 26,
  kFloat6E2M3 = 27,
  kFloat6E3M2 = 28,
};
inline constexpr int kDTypeCount = 29;

// Returns nullopt for 0 and for numbers that ONNX does not define.
std::optional<DType> DTypeFromOnnx(int64_t number);

// "float32", "int64", "string".
std::string_view DTypeName(DType type);

// Bytes in memory; sizeof(std::string) for strings.
int64_t ElementSize(DType type);

// Bits in a file, where the narrow types are packed; 0 for strings.
int StoredBits(DType type);

bool IsFloat(DType type);    // Of any width; not complex.
bool IsInteger(DType type);  // Of any width; not bool.
bool IsSignedInteger(DType type);

template <typename Sink>
void AbslStringify(Sink& sink, DType type) {
  sink.Append(DTypeName(type));
}

template <typename T>
constexpr DType DTypeOf() {
  using enum DType;
  // clang-format off
  return std::is_same_v<T, float> ? kFloat32 : std::is_same_v<T, double> ? kFloat64
       : std::is_same_v<T, int8_t> ? kInt8 : std::is_same_v<T, uint8_t> ? kUint8
       : std::is_same_v<T, int16_t> ? kInt16 : std::is_same_v<T, uint16_t> ? kUint16
       : std::is_same_v<T, int32_t> ? kInt32 : std::is_same_v<T, uint32_t> ? kUint32
       : std::is_same_v<T, int64_t> ? kInt64 : std::is_same_v<T, uint64_t> ? kUint64
       : std::is_same_v<T, bool> ? kBool : std::is_same_v<T, std::string> ? kString : kUndefined;
  // clang-format on
}

class DTypeSet {
 public:
  constexpr DTypeSet() = default;
  constexpr DTypeSet(std::initializer_list<DType> types) {
    for (const DType type : types) Add(type);
  }
  static constexpr DTypeSet All() {
    DTypeSet all;
    all.bits_ = (uint32_t{1} << kDTypeCount) - 2;
    return all;
  }

  constexpr void Add(DType type) { bits_ |= uint32_t{1} << static_cast<int>(type); }
  constexpr bool contains(DType type) const { return (bits_ >> static_cast<int>(type) & 1) != 0; }
  constexpr bool empty() const { return bits_ == 0; }
  constexpr DTypeSet operator|(DTypeSet other) const {
    other.bits_ |= bits_;
    return other;
  }
  constexpr DTypeSet operator&(DTypeSet other) const {
    other.bits_ &= bits_;
    return other;
  }
  constexpr bool operator==(const DTypeSet&) const = default;

  // "float32, int32 or int64".
  std::string ToString() const;

 private:
  uint32_t bits_ = 0;
};

// A list of C++ element types, for an operator's registration and for its dispatch:
//   using Types = TypeList<float, double>;
//   ops.Add({..., .types = Types::kSet, ...});
//   return Types::Visit(dtype, [&]<typename T>() -> Kernel { ... });
template <typename First, typename... Rest>
struct TypeList {
  static constexpr DTypeSet kSet = {DTypeOf<First>(), DTypeOf<Rest>()...};

  // `type` must be in kSet: the importer guarantees that for an operator's registered types.
  template <typename Function>
  static decltype(auto) Visit(DType type, Function&& function) {
    if constexpr (sizeof...(Rest) > 0) {
      if (type != DTypeOf<First>()) return TypeList<Rest...>::Visit(type, function);
    }
    return function.template operator()<First>();
  }
};

}  // namespace onnxd
