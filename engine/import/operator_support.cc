#include "engine/import/operator_support.h"

#include "engine/import/nodes/node_signature.h"
#include "engine/import/nodes/opsets.h"
#include "engine/import/nodes/schemas.h"
#include "engine/ops/common/builtin_operators.h"

namespace onnxd {

std::vector<OperatorSupport> SupportedOperators() {
  std::vector<OperatorSupport> all;
  for (const OperatorSpec* spec : BuiltinOperators().All()) {
    const std::string_view domain = DomainName(spec->domain);
    if (all.empty() || all.back().domain != domain || all.back().name != spec->name) {
      all.push_back({domain, spec->name});
    }
    OperatorSupport& support = all.back();
    const int newest = std::ranges::max(spec->versions);
    if (support.versions.empty() || newest > support.versions.back()) {
      support.types = ServedTypes(
          *spec, FindSchema(std::string(spec->domain), std::string(spec->name), newest));
    }
    if (!spec->note.empty()) support.note = spec->note;
    support.versions.insert(support.versions.end(), spec->versions.begin(), spec->versions.end());
    std::ranges::sort(support.versions);
  }
  return all;
}

}  // namespace onnxd
