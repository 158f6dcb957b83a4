#include "engine/tensor/dtype.h"

#include <algorithm>
#include <array>
#include <vector>

namespace onnxd {
namespace {

enum class Family : uint8_t { kOther, kFloat, kSigned, kUnsigned };

struct Traits {
  std::string_view name;
  int bits;
  Family family;
};

const Traits& TraitsOf(DType type) {
  using enum Family;
  static constexpr std::array<Traits, kDTypeCount> kTraits = {{
      {"undefined", 8, kOther},      {"float32", 32, kFloat},   {"uint8", 8, kUnsigned},
      {"int8", 8, kSigned},          {"uint16", 16, kUnsigned}, {"int16", 16, kSigned},
      {"int32", 32, kSigned},        {"int64", 64, kSigned},    {"string", 0, kOther},
      {"bool", 8, kOther},           {"float16", 16, kFloat},   {"float64", 64, kFloat},
      {"uint32", 32, kUnsigned},     {"uint64", 64, kUnsigned}, {"complex64", 64, kOther},
      {"complex128", 128, kOther},   {"bfloat16", 16, kFloat},  {"float8e4m3fn", 8, kFloat},
      {"float8e4m3fnuz", 8, kFloat}, {"float8e5m2", 8, kFloat}, {"float8e5m2fnuz", 8, kFloat},
      {"uint4", 4, kUnsigned},       {"int4", 4, kSigned},      {"float4e2m1", 4, kFloat},
      {"float8e8m0", 8, kFloat},     {"uint2", 2, kUnsigned},   {"int2", 2, kSigned},
      {"float6e2m3", 6, kFloat},     {"float6e3m2", 6, kFloat},
  }};
  return kTraits[static_cast<size_t>(type)];
}

}  // namespace

std::optional<DType> DTypeFromOnnx(int64_t number) {
  if (number <= 0 || number >= kDTypeCount) return std::nullopt;
  return static_cast<DType>(number);
}

std::string_view DTypeName(DType type) { return TraitsOf(type).name; }
int StoredBits(DType type) { return TraitsOf(type).bits; }
bool IsFloat(DType type) { return TraitsOf(type).family == Family::kFloat; }
bool IsSignedInteger(DType type) { return TraitsOf(type).family == Family::kSigned; }

bool IsInteger(DType type) {
  return IsSignedInteger(type) || TraitsOf(type).family == Family::kUnsigned;
}

int64_t ElementSize(DType type) {
  if (type == DType::kString) return sizeof(std::string);
  return std::max(1, StoredBits(type) / 8);
}

std::string DTypeSet::ToString() const {
  std::vector<std::string_view> names;
  for (int number = 1; number < kDTypeCount; ++number) {
    const auto type = static_cast<DType>(number);
    if (contains(type)) names.push_back(DTypeName(type));
  }
  std::string text;
  for (size_t i = 0; i < names.size(); ++i) {
    if (i > 0) text += i + 1 == names.size() ? " or " : ", ";
    text += names[i];
  }
  return text;
}

}  // namespace onnxd
