#include "engine/import/scope.h"

namespace onnxd {

ValueId GraphDraft::AddInputLike(const ValueInfo& outer) {
  ValueInfo info = outer.WithoutContent();
  for (int64_t& size : info.shape) {
    if (size >= kUnknown) continue;
    const auto [symbol, is_new] = adopted_symbols.try_emplace(size, graph.next_symbol);
    if (is_new) --graph.next_symbol;
    size = symbol->second;
  }
  NameUnknownSizes(info, graph.next_symbol);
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

}  // namespace onnxd
