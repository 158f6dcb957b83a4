#include "engine/import/nodes/opsets.h"

#include <array>
#include <utility>

#include "absl/strings/str_cat.h"
#include "engine/base/text.h"
#include "engine/graph/operator_registry.h"

namespace onnxd {
namespace {

constexpr std::array<std::pair<std::string_view, int64_t>, 4> kNewestOpsets = {
    {{kOnnxDomain, 29}, {kMlDomain, 5}, {kMicrosoftDomain, 1}, {"ai.onnx.preview", 1}}};

}  // namespace

std::string_view CanonicalDomain(std::string_view domain) {
  return domain == "ai.onnx" ? "" : domain;
}

std::string_view DomainName(std::string_view domain) { return domain.empty() ? "ai.onnx" : domain; }

std::optional<int64_t> MaxOpset(std::string_view domain) {
  for (const auto& [known, newest] : kNewestOpsets) {
    if (known == domain) return newest;
  }
  return std::nullopt;
}

Opsets ReadOpsets(google::protobuf::RepeatedPtrField<onnx::OperatorSetIdProto>& imports,
                  const Place& owner, FindingLog& log) {
  Opsets opsets;
  for (int index = 0; index < imports.size(); ++index) {
    const std::string_view domain = CanonicalDomain(imports[index].domain());
    const int64_t version = imports[index].version();
    const auto [entry, is_new] = opsets.try_emplace(std::string(domain), version);
    if (is_new || entry->second == version) continue;
    log.Warn("opset-imported-twice", owner.Part("opset_import", "opset_import", index),
             absl::StrCat(Quoted(DomainName(domain)), " is imported at both opset ", entry->second,
                          " and opset ", version),
             "The higher one holds, as the specification says");
    entry->second = std::max(entry->second, version);
  }
  for (onnx::OperatorSetIdProto& import : imports) {
    import.set_version(opsets.find(CanonicalDomain(import.domain()))->second);
  }
  return opsets;
}

void InheritOpsets(const Opsets& outer, Opsets& opsets) {
  for (const auto& known : kNewestOpsets) {
    if (const auto found = outer.find(known.first); found != outer.end()) opsets.insert(*found);
  }
}

}  // namespace onnxd
