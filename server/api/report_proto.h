// The one conversion of the engine's Report to admin.proto. gRPC sends the result as it is, and
// report_format.h prints it as text or JSON.
#pragma once

#include <span>
#include <vector>

#include "engine/graph/report.h"
#include "onnxd/v1/admin.pb.h"

namespace onnxd {

using FindingProtos = google::protobuf::RepeatedPtrField<v1::Finding>;
using ValueSpecProtos = google::protobuf::RepeatedPtrField<v1::ValueSpec>;

v1::Report ToProto(const Report& report);
FindingProtos ToProto(std::span<const Finding> findings);

bool IsError(const v1::Finding& finding);
bool IsRejected(const v1::Report& report);

using FindingPointers = std::vector<const v1::Finding*>;

// Groups the findings that have the same key, in the order of each group's first member.
std::vector<FindingPointers> GroupBy(const FindingPointers& findings,
                                     std::string (*key)(const v1::Finding&));
// Groups by severity and code, errors first.
std::vector<FindingPointers> GroupByCode(const FindingProtos& findings);

}  // namespace onnxd
