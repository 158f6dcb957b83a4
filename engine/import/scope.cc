#include "engine/import/scope.h"

#include "absl/strings/str_cat.h"
#include "engine/base/text.h"
#include "engine/import/schemas.h"

namespace onnxd {

ValueId GraphDraft::AddInputLike(const ValueInfo& outer) {
  ValueInfo info = outer.WithoutContent();
  for (int64_t& size : info.shape) {
    if (size >= kUnknown) continue;
    const auto [symbol, is_new] = adopted_symbols.try_emplace(size, graph.next_symbol);
    if (is_new) --graph.next_symbol;
    size = symbol->second;
  }
  graph.NameUnknownSizes(info);
  return graph.inputs.emplace_back(graph.AddValue(std::move(info)));
}

std::optional<ValueId> Scope::Find(std::string_view name) {
  if (const auto found = names_.find(name); found != names_.end()) return found->second;
  if (const auto found = presumed_.find(name); found != presumed_.end()) return found->second;
  const std::optional<ValueId> outer_id = outer_ ? outer_->Find(name) : std::nullopt;
  if (!outer_id || *outer_id == kNoValue) return outer_id;
  const auto [adopted, is_new] = draft_.adopted_values.try_emplace(*outer_id);
  if (is_new) {
    const ValueInfo& info = outer_->graph().values[*outer_id];
    adopted->second = info.constant ? graph().AddValue(info) : draft_.AddInputLike(info);
    if (!info.constant) draft_.captured.push_back(*outer_id);
  }
  return adopted->second;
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

}  // namespace onnxd
