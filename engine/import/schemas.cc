#include "engine/import/schemas.h"

#include <onnx/defs/schema.h>

#include <array>
#include <mutex>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "engine/base/status.h"
#include "engine/graph/operator_registry.h"

namespace onnxd {
namespace {

using Formal = onnx::OpSchema::FormalParameter;

// Tensor, optional tensor, sequence, optional sequence.
using TypesByKind = std::array<DTypeSet, 4>;

size_t KindIndex(const ValueInfo& info) {
  return (info.kind == ValueKind::kSequence ? 2 : 0) + (info.optional ? 1 : 0);
}

const Formal& FormalAt(const std::vector<Formal>& formals, int index) {
  return formals[std::min<size_t>(index, formals.size() - 1)];
}

Parameter ToParameter(const Formal& formal) {
  return {formal.GetName(), formal.GetTypeStr(), formal.GetOption() == onnx::OpSchema::Single,
          formal.GetIsHomogeneous()};
}

TypesByKind TypesOf(const Formal& formal) {
  static auto* const mutex = new std::mutex;
  static auto* const known = new absl::flat_hash_map<const Formal*, TypesByKind>;
  const std::lock_guard lock(*mutex);
  const auto [entry, is_new] = known->try_emplace(&formal);
  if (!is_new) return entry->second;
  for (const onnx::DataType type : formal.GetTypes()) {
    // "optional(seq(tensor(float)))". libonnx does not export its own parser of these.
    std::string_view text = *type;
    ValueInfo info;
    info.optional = absl::ConsumePrefix(&text, "optional(");
    if (absl::ConsumePrefix(&text, "seq(")) info.kind = ValueKind::kSequence;
    onnx::TensorProto::DataType number = onnx::TensorProto::UNDEFINED;
    if (absl::ConsumePrefix(&text, "tensor(") &&
        onnx::TensorProto::DataType_Parse(absl::AsciiStrToUpper(text.substr(0, text.find(')'))),
                                          &number)) {
      entry->second[KindIndex(info)].Add(static_cast<DType>(number));
    }
  }
  return entry->second;
}

template <typename TensorType>
absl::StatusOr<ValueInfo> ReadTensorType(const TensorType& type) {
  const std::optional<DType> dtype = DTypeFromOnnx(type.elem_type());
  if (type.elem_type() >= kDTypeCount) {
    return Unsupported("element type %d is newer than those that onnxd knows", type.elem_type());
  }
  if (!dtype) return Invalid("it has no element type");
  ValueInfo info = ValueInfo::Unranked(*dtype);
  info.has_rank = type.has_shape();
  for (const onnx::TensorShapeProto::Dimension& dim : type.shape().dim()) {
    info.shape.push_back(dim.has_dim_value() ? std::max(dim.dim_value(), kUnknown) : kUnknown);
  }
  return info;
}

}  // namespace

std::string_view CanonicalDomain(std::string_view domain) {
  return domain == "ai.onnx" ? "" : domain;
}

std::string_view DomainName(std::string_view domain) { return domain.empty() ? "ai.onnx" : domain; }

std::optional<int64_t> MaxOpset(std::string_view domain) {
  if (domain == kOnnxDomain) return 27;
  if (domain == kMlDomain) return 5;
  if (domain == kMicrosoftDomain || domain == "ai.onnx.preview") return 1;
  return std::nullopt;
}

const onnx::OpSchema* FindSchema(const std::string& domain, const std::string& name,
                                 int64_t opset) {
  const auto version =
      static_cast<int>(std::clamp<int64_t>(opset, 0, MaxOpset(domain).value_or(1)));
  return onnx::OpSchemaRegistry::Schema(name, version, domain);
}

const onnx::OpSchema* FirstSchema(const std::string& domain, const std::string& name) {
  for (int64_t opset = 1; opset <= MaxOpset(domain).value_or(0); ++opset) {
    if (const onnx::OpSchema* schema = FindSchema(domain, name, opset)) return schema;
  }
  return nullptr;
}

const onnx::OpSchema* NewestSchema(const onnx::OpSchema& schema) {
  const onnx::OpSchema* newest =
      FindSchema(schema.domain(), schema.Name(), MaxOpset(schema.domain()).value_or(1));
  return newest->deprecated() ? &schema : newest;
}

Parameter InputParameter(const onnx::OpSchema& schema, int index) {
  return ToParameter(FormalAt(schema.inputs(), index));
}

Parameter OutputParameter(const onnx::OpSchema& schema, int index) {
  return ToParameter(FormalAt(schema.outputs(), index));
}

DTypeSet AllowedTypes(const onnx::OpSchema& schema, int input, const ValueInfo& like) {
  return TypesOf(FormalAt(schema.inputs(), input))[KindIndex(like)];
}

std::string DescribeAllowedTypes(const onnx::OpSchema& schema, int input, const ValueInfo& like) {
  constexpr std::array<std::string_view, 4> kKinds = {"a tensor", "an optional tensor",
                                                      "a sequence", "an optional sequence"};
  const TypesByKind types = TypesOf(FormalAt(schema.inputs(), input));
  if (!types[KindIndex(like)].empty()) return types[KindIndex(like)].ToString();
  for (size_t kind = 0; kind < types.size(); ++kind) {
    if (!types[kind].empty()) return std::string(kKinds[kind]);
  }
  return "a map";
}

absl::StatusOr<ValueInfo> ReadType(const onnx::TypeProto& type) {
  switch (type.value_case()) {
    case onnx::TypeProto::kTensorType:
      return ReadTensorType(type.tensor_type());
    case onnx::TypeProto::kSparseTensorType:
      return ReadTensorType(type.sparse_tensor_type());
    case onnx::TypeProto::kSequenceType: {
      ASSIGN_OR_RETURN(ValueInfo info, ReadType(type.sequence_type().elem_type()));
      if (!info.is_tensor()) return Unsupported("a sequence may hold only tensors");
      info.kind = ValueKind::kSequence;
      return info;
    }
    case onnx::TypeProto::kOptionalType: {
      ASSIGN_OR_RETURN(ValueInfo info, ReadType(type.optional_type().elem_type()));
      if (info.optional) return Invalid("an optional cannot hold an optional");
      info.optional = true;
      return info;
    }
    case onnx::TypeProto::kMapType:
      return Unsupported("a map may be only a model's own input, or the result of ZipMap");
    case onnx::TypeProto::VALUE_NOT_SET:
      return Invalid("it has no type");
    default:
      return Unsupported("its type is opaque");
  }
}

void WriteType(const ValueInfo& info, onnx::TypeProto& type) {
  type.Clear();
  onnx::TypeProto* inner = &type;
  if (info.optional) inner = inner->mutable_optional_type()->mutable_elem_type();
  if (info.kind == ValueKind::kSequence)
    inner = inner->mutable_sequence_type()->mutable_elem_type();
  inner->mutable_tensor_type()->set_elem_type(static_cast<int>(info.dtype));
  if (!info.has_rank) return;
  onnx::TensorShapeProto& shape = *inner->mutable_tensor_type()->mutable_shape();
  for (const int64_t size : info.shape) {
    onnx::TensorShapeProto::Dimension& dim = *shape.add_dim();
    if (IsKnown(size)) dim.set_dim_value(size);
  }
}

}  // namespace onnxd
