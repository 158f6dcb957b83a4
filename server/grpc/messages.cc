#include "server/grpc/messages.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>
#include <grpcpp/support/proto_buffer_reader.h>

#include "engine/base/status.h"

namespace onnxd {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using google::protobuf::internal::WireFormatLite;
using google::protobuf::io::CodedInputStream;

// An upper estimate of what the message will take once parsed. Two bytes on the wire can become a
// whole empty message, and one byte an int64, so the size on the wire is no guide.
int64_t ParsedSize(CodedInputStream& input, const Descriptor& type) {
  constexpr int64_t kFieldBytes = 64;
  constexpr int64_t kMessageBytes = 256;
  int64_t size = kMessageBytes;
  while (const uint32_t tag = input.ReadTag()) {
    size += kFieldBytes;
    const FieldDescriptor* field = type.FindFieldByNumber(WireFormatLite::GetTagFieldNumber(tag));
    const int start = input.CurrentPosition();
    if (field != nullptr && field->message_type() != nullptr &&
        WireFormatLite::GetTagWireType(tag) == WireFormatLite::WIRETYPE_LENGTH_DELIMITED) {
      const CodedInputStream::Limit limit = input.ReadLengthAndPushLimit();
      size += ParsedSize(input, *field->message_type());
      input.PopLimit(limit);
      continue;
    }
    if (!WireFormatLite::SkipField(&input, tag)) break;
    const int64_t length = input.CurrentPosition() - start;
    if (WireFormatLite::GetTagWireType(tag) == WireFormatLite::WIRETYPE_START_GROUP) {
      size += length * kFieldBytes;
    } else if (field == nullptr || !field->is_packable()) {
      size += length;
    } else {
      const bool fixed_width = field->type() == FieldDescriptor::TYPE_FLOAT ||
                               field->type() == FieldDescriptor::TYPE_DOUBLE;
      // Arrays grow by doubling.
      size += 2 * length * (fixed_width ? 1 : sizeof(int64_t));
    }
  }
  return size;
}

}  // namespace

grpc::Status ToGrpc(const absl::Status& status) {
  // Clients take 8 kB of metadata, and a byte of the message can take three there.
  constexpr size_t kMaxBytes = 2500;
  std::string message(status.message());
  if (message.size() > kMaxBytes) {
    size_t end = kMaxBytes;
    while (end > 0 && (message[end] & 0xC0) == 0x80) --end;
    message = message.substr(0, end) + "...";
  }
  return {static_cast<grpc::StatusCode>(status.code()), message};
}

absl::StatusOr<Reservation> Parse(grpc::ByteBuffer& bytes, google::protobuf::Message& message) {
  constexpr int64_t kSmallBytes = 4096;
  if (!bytes.Valid()) return Invalid("expected a %s, but none came", message.GetTypeName());
  auto size = static_cast<int64_t>(bytes.Length());
  if (size > kSmallBytes) {
    grpc::ProtoBufferReader reader(&bytes);
    CodedInputStream input(&reader);
    size = ParsedSize(input, *message.GetDescriptor());
  }
  absl::StatusOr<Reservation> reservation = Reservation::Make(size);
  if (reservation.ok()) {
    grpc::ProtoBufferReader reader(&bytes);
    if (!message.ParseFromZeroCopyStream(&reader)) {
      reservation = Invalid("the request is not a valid %s", message.GetTypeName());
    }
  }
  bytes.Clear();
  return reservation;
}

grpc::ByteBuffer Serialize(const google::protobuf::Message& message) {
  const grpc::Slice slice(message.ByteSizeLong());
  std::ignore = message.SerializeWithCachedSizesToArray(const_cast<uint8_t*>(slice.begin()));
  return {&slice, 1};
}

}  // namespace onnxd
