#include "server/telemetry/otlp_messages.h"

#include <google/protobuf/unknown_field_set.h>

#include <algorithm>
#include <atomic>
#include <tuple>

#include "engine/base/text.h"

namespace onnxd {
namespace {

// A message that is known only by its field numbers, which are those of opentelemetry-proto 1.
using Fields = google::protobuf::UnknownFieldSet;
using Field = google::protobuf::UnknownField;

std::string Serialized(const Fields& fields) {
  std::string bytes;
  std::ignore = fields.SerializeToString(&bytes);
  return bytes;
}

// A message with one length-delimited field.
std::string Wrapped(int number, std::string_view bytes) {
  Fields fields;
  fields.AddLengthDelimited(number, bytes);
  return Serialized(fields);
}

std::string BigEndian(uint64_t number) {
  std::string bytes;
  for (int shift = 56; shift >= 0; shift -= 8) bytes += static_cast<char>(number >> shift);
  return bytes;
}

// Strings are made printable, since one that is not UTF-8 would have the whole batch refused.
std::string KeyValue(std::string_view key, const std::variant<std::string_view, int64_t>& value) {
  enum : uint8_t { kKey = 1, kValue = 2, kStringValue = 1, kIntValue = 3 };
  Fields any;
  if (const auto* text = std::get_if<std::string_view>(&value)) {
    any.AddLengthDelimited(kStringValue, Printable(*text));
  } else {
    any.AddVarint(kIntValue, std::get<int64_t>(value));
  }
  return Wrapped(kKey, Printable(key)) + Wrapped(kValue, Serialized(any));
}

// The offset between the clocks changes only when the time is set, so that spans nest exactly.
uint64_t UnixNanoseconds(Span::Clock::time_point time) {
  using std::chrono::nanoseconds;
  static std::atomic<int64_t> offset = 0;
  const nanoseconds measured =
      std::chrono::system_clock::now().time_since_epoch() - Span::Clock::now().time_since_epoch();
  if (std::chrono::abs(measured - nanoseconds(offset)) > std::chrono::milliseconds(10)) {
    offset = measured.count();
  }
  return (time.time_since_epoch() + nanoseconds(offset)).count();
}

const Field* FindField(const Fields& fields, int number, Field::Type type) {
  for (int i = 0; i < fields.field_count(); ++i) {
    const Field& field = fields.field(i);
    if (field.number() == number && field.type() == type) return &field;
  }
  return nullptr;
}

}  // namespace

std::string EncodeSpan(const CallFacts& call, const Span& span) {
  enum : uint8_t {
    kTraceId = 1,
    kSpanId = 2,
    kTraceState = 3,
    kParentSpanId = 4,
    kName = 5,
    kKind = 6,
    kStartTime = 7,
    kEndTime = 8,
    kAttributes = 9,
    kStatus = 15,
  };
  enum : uint8_t { kInternalKind = 1, kServerKind = 2 };
  Fields fields;
  const absl::uint128 trace_id = call.trace.trace_id;
  fields.AddLengthDelimited(
      kTraceId, BigEndian(absl::Uint128High64(trace_id)) + BigEndian(absl::Uint128Low64(trace_id)));
  fields.AddLengthDelimited(kSpanId, BigEndian(span.id));
  if (!call.trace_state.empty())
    fields.AddLengthDelimited(kTraceState, Printable(call.trace_state));
  if (span.parent != 0) fields.AddLengthDelimited(kParentSpanId, BigEndian(span.parent));
  fields.AddLengthDelimited(kName, Printable(span.name));
  fields.AddVarint(kKind, span.is_server ? kServerKind : kInternalKind);
  const uint64_t start = UnixNanoseconds(span.start);
  fields.AddFixed64(kStartTime, start);
  fields.AddFixed64(kEndTime, start + std::chrono::nanoseconds(span.end - span.start).count());
  for (const auto& [key, value] : span.attributes) {
    fields.AddLengthDelimited(kAttributes, KeyValue(key, value));
  }
  if (!span.error.empty()) {
    enum : uint8_t { kMessage = 2, kCode = 3, kErrorCode = 2 };
    Fields status;
    status.AddLengthDelimited(kMessage, Printable(span.error));
    status.AddVarint(kCode, kErrorCode);
    fields.AddLengthDelimited(kStatus, Serialized(status));
  }
  constexpr int kSpans = 2;
  return Wrapped(kSpans, Serialized(fields));
}

std::string EncodeExportRequest(const std::map<std::string, std::string>& resource,
                                std::string_view spans) {
  // Each is named after a field of the message around it.
  enum : uint8_t {
    kResourceSpans = 1,
    kResource = 1,
    kAttributes = 1,
    kScopeSpans = 2,
    kScope = 1,
    kName = 1,
  };
  std::string attributes;
  for (const auto& [key, value] : resource)
    attributes += Wrapped(kAttributes, KeyValue(key, value));
  const std::string scope_spans = Wrapped(kScope, Wrapped(kName, "onnxd")).append(spans);
  return Wrapped(kResourceSpans,
                 Wrapped(kResource, attributes) + Wrapped(kScopeSpans, scope_spans));
}

int64_t RejectedSpans(std::string_view response) {
  enum : uint8_t { kPartialSuccess = 1, kRejectedSpans = 1 };
  Fields outer;
  Fields inner;
  if (!outer.ParseFromString(response)) return 0;
  const Field* partial = FindField(outer, kPartialSuccess, Field::TYPE_LENGTH_DELIMITED);
  if (partial == nullptr || !inner.ParseFromString(partial->length_delimited())) return 0;
  const Field* rejected = FindField(inner, kRejectedSpans, Field::TYPE_VARINT);
  return rejected == nullptr ? 0 : std::max<int64_t>(static_cast<int64_t>(rejected->varint()), 0);
}

}  // namespace onnxd
