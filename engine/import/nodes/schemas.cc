#include "engine/import/nodes/schemas.h"

#include <onnx/defs/schema.h>

#include <array>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "absl/synchronization/mutex.h"
#include "engine/import/nodes/opsets.h"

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
  struct Cache {
    absl::Mutex mutex;
    absl::flat_hash_map<const Formal*, TypesByKind> types ABSL_GUARDED_BY(mutex);
  };
  static auto* const cache = new Cache;
  const absl::MutexLock lock(cache->mutex);
  const auto [entry, is_new] = cache->types.try_emplace(&formal);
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

}  // namespace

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

const onnx::OpSchema* SchemaWithAttribute(const onnx::OpSchema& schema, const std::string& name) {
  for (int64_t opset = MaxOpset(schema.domain()).value_or(0); opset > 0; --opset) {
    const onnx::OpSchema* other = FindSchema(schema.domain(), schema.Name(), opset);
    if (other == nullptr || other->attributes().contains(name)) return other;
    opset = other->since_version();
  }
  return nullptr;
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

}  // namespace onnxd
