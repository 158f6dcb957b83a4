// Domains, and the opsets of them that a model or a function imports.
#pragma once

#include <onnx/onnx_pb.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "engine/import/finding_log.h"

namespace onnxd {

// "" for both spellings of the default domain.
std::string_view CanonicalDomain(std::string_view domain);
// "ai.onnx" for the default domain.
std::string_view DomainName(std::string_view domain);

// The newest opset whose operators are known; nullopt for a domain that onnxd does not know. ONNX's
// schema registry itself answers for any future opset, with definitions that may no longer hold.
std::optional<int64_t> MaxOpset(std::string_view domain);

// Opset versions, keyed by canonical domain.
using Opsets = std::map<std::string, int64_t, std::less<>>;

// Warns of a domain that is imported at two opsets, and gives all its entries the higher one.
Opsets ReadOpsets(google::protobuf::RepeatedPtrField<onnx::OperatorSetIdProto>& imports,
                  const Place& owner, FindingLog& log);

// Adds the opsets of known domains that `opsets` lacks. No other domain's opset has any effect, and
// a file may list any number of those.
void InheritOpsets(const Opsets& outer, Opsets& opsets);

}  // namespace onnxd
