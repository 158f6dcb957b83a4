// The few protobuf messages of OTLP that traces need.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "server/metrics/call_record.h"

namespace onnxd {

// The span as a field of ScopeSpans, so that a batch is the concatenation of its spans.
std::string EncodeSpan(const CallFacts& call, const Span& span);

// An ExportTraceServiceRequest.
std::string EncodeExportRequest(const std::map<std::string, std::string>& resource,
                                std::string_view spans);

// How many spans an ExportTraceServiceResponse rejects. 0 if it is not one.
int64_t RejectedSpans(std::string_view response);

}  // namespace onnxd
