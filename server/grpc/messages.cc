#include "server/grpc/messages.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>
#include <grpcpp/support/proto_buffer_reader.h>

#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/api/inflater.h"

#include <utility>
#include <vector>

namespace onnxd {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using google::protobuf::internal::WireFormatLite;
using google::protobuf::io::CodedInputStream;

// The memory overhead of a parsed field, beyond its content.
constexpr int64_t kFieldBytes = 64;

// An upper estimate of what the message will take once parsed. Two bytes on the wire can become a
// whole empty message, and one byte an int64, so the size on the wire is no guide.
int64_t ParsedSize(CodedInputStream& input, const Descriptor& type) {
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

// Messages up to this size are not worth an estimate or a reservation.
constexpr int64_t kSmallBytes = 4096;

// ByteBuffer has no accessor for this. Its header guarantees that it is just a grpc_byte_buffer*.
bool IsCompressed(const grpc::ByteBuffer& bytes) {
  static_assert(sizeof(grpc::ByteBuffer) == sizeof(void*));
  const auto* raw = *reinterpret_cast<const grpc_byte_buffer* const*>(&bytes);
  return raw != nullptr && raw->data.raw.compression != GRPC_COMPRESS_NONE;
}

// A probe's few bytes must be parsed even when the budget is full.
absl::StatusOr<Reservation> ReserveUnlessTiny(int64_t bytes) {
  return bytes <= kFieldBytes ? Reservation() : Reservation::Make(bytes);
}

// Takes the slices of a buffer, and frees each once it has been read. It reserves as much as it
// frees, for the message that takes their place, and ends early if that does not fit.
class ConsumingReader final : public google::protobuf::io::ZeroCopyInputStream {
 public:
  explicit ConsumingReader(grpc::ByteBuffer& bytes) {
    std::ignore = bytes.Dump(&slices_);
    bytes.Clear();
  }

  bool Next(const void** data, int* size) override {
    if (unread_ == 0) {
      if (next_ == slices_.size() || !status_.ok()) return false;
      current_ = std::exchange(slices_[next_++], {});
      if (!ReserveWhatWasRead()) return false;
      unread_ = static_cast<int>(current_.size());
    }
    *data = current_.end() - unread_;
    *size = std::exchange(unread_, 0);
    position_ += *size;
    return true;
  }

  void BackUp(int count) override {
    unread_ = count;
    position_ -= count;
  }

  bool Skip(int count) override {
    const void* data = nullptr;
    for (int size = 0; count > 0; count -= size) {
      if (!Next(&data, &size)) return false;
    }
    if (count < 0) BackUp(-count);
    return true;
  }

  int64_t ByteCount() const override { return position_; }

  const absl::Status& status() const { return status_; }

 private:
  bool ReserveWhatWasRead() {
    constexpr int64_t kStepBytes = 1 << 20;
    if (position_ - reserved_bytes_ < kStepBytes) return true;
    absl::StatusOr<Reservation> more = Reservation::Make(position_ - reserved_bytes_);
    status_ = more.status();
    if (!more.ok()) return false;
    memory_.push_back(*std::move(more));
    reserved_bytes_ = position_;
    return true;
  }

  std::vector<grpc::Slice> slices_;
  size_t next_ = 0;
  grpc::Slice current_;
  int unread_ = 0;
  int64_t position_ = 0;
  std::vector<Reservation> memory_;
  int64_t reserved_bytes_ = 0;
  absl::Status status_;
};

absl::StatusOr<grpc::ByteBuffer> Decompress(const grpc::ByteBuffer& bytes, int64_t max_bytes) {
  std::vector<grpc::Slice> input;
  std::ignore = bytes.Dump(&input);
  std::vector<grpc::Slice> output;
  int64_t size = 0;
  absl::Status status;
  const auto append = [&](std::string_view piece) {
    size += std::ssize(piece);
    absl::StatusOr<grpc::Slice> slice =
        size > max_bytes ? RequestTooLarge(size, max_bytes) : AllocateSlice(std::ssize(piece));
    status = slice.status();
    if (!status.ok() || piece.empty()) return status.ok();
    std::ranges::copy(piece, const_cast<uint8_t*>(slice->begin()));
    output.push_back(*std::move(slice));
    return true;
  };
  Inflater inflater;
  for (const grpc::Slice& slice : input) {
    const std::string_view piece(reinterpret_cast<const char*>(slice.begin()), slice.size());
    RETURN_IF_ERROR(At("the request cannot be decompressed", inflater.Feed(piece, append)));
    RETURN_IF_ERROR(status);
  }
  if (!inflater.ended()) return Invalid("the compressed request ends too early");
  return grpc::ByteBuffer(output.data(), output.size());
}

}  // namespace

grpc::Status ToGrpc(const absl::Status& status) {
  // Clients accept 8 kB of metadata, and percent-encoding can turn each byte of the message into
  // three.
  constexpr size_t kMaxBytes = 2500;
  std::string message(status.message());
  if (message.size() > kMaxBytes) {
    size_t end = kMaxBytes;
    while (end > 0 && (message[end] & 0xC0) == 0x80) --end;
    message = message.substr(0, end) + "...";
  }
  return {static_cast<grpc::StatusCode>(status.code()), message};
}

int64_t MaxMessageBytes(int64_t max_request_bytes) {
  constexpr int64_t kFloorBytes = 8 << 20;
  return std::clamp<int64_t>(std::min<int64_t>(max_request_bytes, INT32_MAX) / 4 * 5, kFloorBytes,
                             INT32_MAX);
}

absl::Status RequestTooLarge(int64_t bytes, int64_t max_request_bytes) {
  return absl::ResourceExhaustedError(absl::StrFormat(
      "expected a request of at most %d bytes (--max-request-bytes), but got at least %d",
      max_request_bytes, bytes));
}

bool IsSlowToParse(const grpc::ByteBuffer& bytes) {
  constexpr size_t kSlowBytes = 4 << 20;
  return bytes.Length() > kSlowBytes || IsCompressed(bytes);
}

absl::StatusOr<Reservation> Parse(grpc::ByteBuffer& bytes, google::protobuf::Message& message,
                                  int64_t max_bytes, int64_t* parsed_bytes) {
  if (!bytes.Valid()) return Invalid("expected a %s, but none came", message.GetTypeName());
  grpc::ByteBuffer taken;
  taken.Swap(&bytes);
  if (IsCompressed(taken)) {
    ASSIGN_OR_RETURN(grpc::ByteBuffer decompressed, Decompress(taken, max_bytes));
    taken.Swap(&decompressed);
  }
  const auto size = static_cast<int64_t>(taken.Length());
  if (size > max_bytes) return RequestTooLarge(size, max_bytes);
  if (parsed_bytes != nullptr) *parsed_bytes = size;
  int64_t parsed_size = size;
  if (size > kSmallBytes) {
    grpc::ProtoBufferReader reader(&taken);
    CodedInputStream input(&reader);
    parsed_size = ParsedSize(input, *message.GetDescriptor());
  }
  {
    // Protobuf grows a longer string by doubling, and so holds it twice for a moment.
    constexpr int64_t kLongestPresizedString = 50'000'000;
    const int64_t peak = std::max(parsed_size, size > kLongestPresizedString ? 2 * size : 0);
    // The bytes are counted already, and are freed as the message takes their place.
    ASSIGN_OR_RETURN(const Reservation growth, ReserveUnlessTiny(peak - size));
    ConsumingReader reader(taken);
    const bool is_valid = message.ParseFromZeroCopyStream(&reader);
    RETURN_IF_ERROR(reader.status());
    if (!is_valid) return Invalid("the request is not a valid %s", message.GetTypeName());
  }
  return ReserveUnlessTiny(parsed_size);
}

absl::StatusOr<grpc::Slice> AllocateSlice(int64_t size) {
  if (size <= kSmallBytes) return grpc::Slice(size);
  ASSIGN_OR_RETURN(Buffer buffer, Buffer::Allocate(size));
  auto* owner = new Buffer(std::move(buffer));
  return grpc::Slice(
      owner->data(), size, [](void* kept) { delete static_cast<Buffer*>(kept); }, owner);
}

absl::StatusOr<grpc::Slice> SerializeToSlice(const google::protobuf::Message& message) {
  const auto size = static_cast<int64_t>(message.ByteSizeLong());
  if (size >= INT32_MAX) {
    return absl::ResourceExhaustedError(absl::StrCat("the response would take ", HumanBytes(size),
                                                     ", but a gRPC message holds under 2 GiB"));
  }
  ASSIGN_OR_RETURN(grpc::Slice slice, AllocateSlice(size));
  std::ignore = message.SerializeWithCachedSizesToArray(const_cast<uint8_t*>(slice.begin()));
  return slice;
}

absl::StatusOr<grpc::ByteBuffer> Serialize(const google::protobuf::Message& message) {
  ASSIGN_OR_RETURN(const grpc::Slice slice, SerializeToSlice(message));
  return grpc::ByteBuffer(&slice, 1);
}

}  // namespace onnxd
