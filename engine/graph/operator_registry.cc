#include "engine/graph/operator_registry.h"

#include <algorithm>

namespace onnxd {

void OperatorRegistry::Add(OperatorSpec spec) {
  const std::pair key(spec.domain, spec.name);
  specs_.emplace(key, std::move(spec));
}

const OperatorSpec* OperatorRegistry::Find(std::string_view domain, std::string_view name,
                                           int version) const {
  for (auto [entry, end] = specs_.equal_range({domain, name}); entry != end; ++entry) {
    if (std::ranges::count(entry->second.versions, version) > 0) return &entry->second;
  }
  return nullptr;
}

OperatorOr OperatorRegistry::Make(std::string_view domain, std::string_view name,
                                  const Attributes& attributes, const NodeInfo& node) const {
  int newest = 0;
  for (auto [entry, end] = specs_.equal_range({domain, name}); entry != end; ++entry) {
    newest = std::max(newest, std::ranges::max(entry->second.versions));
  }
  const OperatorSpec* spec = Find(domain, name, newest);
  if (spec == nullptr) return Unsupported("there is no operator %s", name);
  NodeReader reader(node, newest, attributes);
  OperatorOr op = spec->make(reader);
  if (!reader.faults().empty()) return reader.faults().front();
  return op;
}

std::vector<const OperatorSpec*> OperatorRegistry::All() const {
  std::vector<const OperatorSpec*> all;
  all.reserve(specs_.size());
  for (const auto& [key, spec] : specs_) all.push_back(&spec);
  return all;
}

}  // namespace onnxd
