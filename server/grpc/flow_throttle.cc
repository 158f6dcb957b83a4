// RFC 9113 describes the frames, and RFC 7541 the encoding of headers.
#include "server/grpc/flow_throttle.h"

#include <algorithm>
#include <span>

#include "absl/strings/str_cat.h"
#include "engine/base/status.h"
#include "server/grpc/messages.h"

namespace onnxd {
namespace {

enum FrameType : uint8_t {
  kData = 0,
  kHeaders = 1,
  kResetStream = 3,
  kGoAway = 7,
  kWindowUpdate = 8,
  kContinuation = 9,
};
enum FrameFlag : uint8_t { kEndStream = 1, kEndHeaders = 4, kPadded = 8 };
enum ResetCode : uint8_t { kNoError = 0, kCancel = 8 };

constexpr size_t kPrefaceBytes = 24;
constexpr size_t kFrameHeaderBytes = 9;
constexpr uint32_t kLow31Bits = 0x7fffffff;

// A request needs three times its size: for the received bytes, the parsed message, and the
// outputs.
constexpr int64_t kWorkingBytesPerByte = 3;

uint32_t ReadBigEndian(std::string_view bytes) {
  uint32_t value = 0;
  for (const char byte : bytes) value = value << 8 | static_cast<uint8_t>(byte);
  return value;
}

std::string BigEndian(uint32_t value, int bytes = 4) {
  std::string text;
  for (int i = bytes - 1; i >= 0; --i) text += static_cast<char>(value >> (8 * i));
  return text;
}

std::string Frame(FrameType type, int flags, uint32_t stream, std::string_view payload) {
  return absl::StrCat(BigEndian(payload.size(), 3), BigEndian(type, 1), BigEndian(flags, 1),
                      BigEndian(stream), payload);
}

// A header "without indexing", which leaves the library's compression table as it is.
std::string LiteralHeader(std::string_view name, std::string_view value) {
  std::string text(1, '\0');
  for (const std::string_view part : {name, value}) {
    size_t length = part.size();
    if (length >= 127) {
      text += '\x7f';
      for (length -= 127; length >= 128; length /= 128)
        text += static_cast<char>(length % 128 + 128);
    }
    text += static_cast<char>(length);
    text += part;
  }
  return text;
}

// Walks over bytes that are split into pieces.
class PieceReader {
 public:
  explicit PieceReader(std::span<const std::string_view> pieces) : pieces_(pieces) {}

  // Calls `use` with the parts of the next `size` bytes, or of as many as are left.
  template <typename Use>
  void Take(size_t size, Use use) {
    while (size > 0 && !pieces_.empty()) {
      const std::string_view part = pieces_.front().substr(offset_, size);
      if (!part.empty()) use(part);
      size -= part.size();
      offset_ += part.size();
      if (offset_ < pieces_.front().size()) continue;
      pieces_ = pieces_.subspan(1);
      offset_ = 0;
    }
  }

  bool at_end() const { return pieces_.empty(); }

 private:
  std::span<const std::string_view> pieces_;
  size_t offset_ = 0;
};

}  // namespace

struct FlowThrottle::FrameHeader {
  explicit FrameHeader(std::string_view bytes)
      : length(ReadBigEndian(bytes.substr(0, 3))),
        type(bytes[3]),
        flags(bytes[4]),
        stream(ReadBigEndian(bytes.substr(5, 4)) & kLow31Bits) {}

  uint32_t length;
  uint8_t type;
  uint8_t flags;
  uint32_t stream;
};

absl::StatusOr<size_t> FlowThrottle::FromClient(std::string_view bytes) {
  size_t used = 0;
  if (!preface_seen_) {
    if (bytes.size() < kPrefaceBytes) return used;
    preface_seen_ = true;
    used = kPrefaceBytes;
  }
  while (bytes.size() - used >= kFrameHeaderBytes) {
    const FrameHeader header(bytes.substr(used));
    if (header.length > kMaxFrameBytes)
      return Invalid("an HTTP/2 frame has %d bytes", header.length);
    if (bytes.size() - used < kFrameHeaderBytes + header.length) break;
    OnClientFrame(header, bytes.substr(used + kFrameHeaderBytes, header.length));
    used += kFrameHeaderBytes + header.length;
  }
  return used;
}

void FlowThrottle::OnClientFrame(const FrameHeader& header, std::string_view payload) {
  const uint32_t id = header.stream;
  if (header.type == kHeaders || header.type == kContinuation) {
    in_header_block_ = (header.flags & kEndHeaders) == 0;
  }
  if (header.type == kHeaders && id > highest_id_ && id <= highest_served_id_) {
    highest_id_ = id;
    Stream& stream = streams_[id];
    stream.window = shared_.initial_window;
    // A probe must get through even when the budget is full.
    stream.memory = Reservation::Make(kStreamBytes).value_or(Reservation());
    AddUngated(kStreamBytes);
  }
  if (header.type == kResetStream) Erase(id);
  const auto found = header.type == kData ? streams_.find(id) : streams_.end();
  if (found == streams_.end()) return;
  Stream& stream = found->second;
  stream.window -= header.length;
  if (stream.window < 0) {
    return Refuse(id, absl::ResourceExhaustedError("the client ignored HTTP/2 flow control"));
  }
  if ((header.flags & kPadded) != 0 && !payload.empty()) {
    const size_t padding = static_cast<uint8_t>(payload[0]);
    payload.remove_prefix(1);
    payload.remove_suffix(std::min(padding, payload.size()));
  }
  if (const absl::Status status = OnData(id, stream, payload); !status.ok()) Refuse(id, status);
}

absl::Status FlowThrottle::OnData(uint32_t id, Stream& stream, std::string_view data) {
  while (!data.empty()) {
    if (stream.missing_bytes == 0) {
      stream.prefix[stream.prefix_size++] = data.front();
      data.remove_prefix(1);
      if (stream.prefix_size < stream.prefix.size()) continue;
      EndTransfer(stream);
      stream.prefix_size = 0;
      stream.compressed = stream.prefix[0] != 0;
      stream.message_bytes = stream.missing_bytes = ReadBigEndian({&stream.prefix[1], 4});
      if (stream.message_bytes > shared_.max_message_bytes) {
        return RequestTooLarge(stream.message_bytes, shared_.max_request_bytes);
      }
      continue;
    }
    const int64_t size = std::min<int64_t>(std::ssize(data), stream.missing_bytes);
    data.remove_prefix(size);
    stream.missing_bytes -= size;
    if (stream.transfer == nullptr) continue;
    ReportProgress(stream);
    if (stream.missing_bytes > 0) continue;
    stream.transfer->NoteReceived();
    ReleaseWindow(id, stream);
  }
  return absl::OkStatus();
}

void FlowThrottle::FromLibrary(const std::vector<std::string_view>& pieces,
                               std::vector<std::string_view>& out) {
  for (PieceReader reader(pieces); !reader.at_end();) {
    std::array<char, kFrameHeaderBytes + 4> start{};
    char* end = start.data();
    PieceReader(reader).Take(
        start.size(), [&](std::string_view part) { end = std::ranges::copy(part, end).out; });
    const std::string_view bytes(start.data(), start.size());
    const FrameHeader header(bytes);
    const bool keep = OnLibraryFrame(header, ReadBigEndian(bytes.substr(kFrameHeaderBytes)));
    reader.Take(kFrameHeaderBytes + header.length, [&](std::string_view part) {
      if (keep) out.push_back(part);
    });
  }
}

bool FlowThrottle::OnLibraryFrame(const FrameHeader& header, uint32_t word) {
  if (header.type == kGoAway) {
    highest_served_id_ = word & kLow31Bits;
    while (!streams_.empty() && streams_.rbegin()->first > highest_served_id_) {
      Erase(streams_.rbegin()->first);
    }
  }
  const auto found = streams_.find(header.stream);
  if (found == streams_.end()) return true;
  Stream& stream = found->second;
  if (header.type == kWindowUpdate) return OnWindowUpdate(header.stream, stream, word & kLow31Bits);
  if (header.type == kHeaders) stream.response_started = true;
  // The reply has been encoded, and its memory is accounted for separately from here on.
  if (header.type == kData && stream.missing_bytes == 0) EndTransfer(stream);
  if (header.type == kResetStream ||
      (header.type == kHeaders && (header.flags & kEndStream) != 0)) {
    Erase(header.stream);
  }
  return true;
}

// A request joins the queue here, when the library asks for more of it. So the requests that a
// stream is not reading yet do not hold up other requests.
bool FlowThrottle::OnWindowUpdate(uint32_t id, Stream& stream, uint32_t increment) {
  if (stream.transfer == nullptr && stream.message_bytes > shared_.initial_window &&
      stream.missing_bytes > stream.window) {
    const int64_t bytes =
        stream.message_bytes * (stream.compressed ? TransferGate::kUsualCompressionRatio : 1);
    auto transfer = shared_.gate.Receive(peer_, kWorkingBytesPerByte * bytes, wake_);
    if (!transfer.ok()) {
      Refuse(id, transfer.status());
      return false;
    }
    stream.transfer = *std::move(transfer);
  }
  const bool waits = stream.transfer != nullptr && !stream.transfer->has_turn();
  (waits ? stream.withheld : stream.window) += increment;
  return !waits;
}

void FlowThrottle::Poll() {
  std::vector<uint32_t> stalled;
  for (auto& [id, stream] : streams_) {
    if (stream.transfer == nullptr || !stream.transfer->has_turn()) continue;
    ReleaseWindow(id, stream);
    if (!stream.transfer->stalled() || stream.missing_bytes == 0) continue;
    if (stream.window > 0) {
      stalled.push_back(id);
    } else {
      // The server has stopped reading, so the client is not at fault. The request queues again
      // when reading resumes.
      EndTransfer(stream);
    }
  }
  for (const uint32_t id : stalled) Refuse(id, TransferGate::StalledError());
}

bool FlowThrottle::RefuseIncomplete(const absl::Status& reason, bool with_turn) {
  std::vector<uint32_t> chosen;
  for (const auto& [id, stream] : streams_) {
    const bool has_turn = stream.transfer != nullptr && stream.transfer->has_turn();
    if (stream.missing_bytes > 0 && (with_turn || !has_turn)) chosen.push_back(id);
  }
  for (const uint32_t id : chosen) Refuse(id, reason);
  return !chosen.empty();
}

void FlowThrottle::Clear() {
  while (!streams_.empty()) Erase(streams_.begin()->first);
}

std::string FlowThrottle::TakeFramesForLibrary() {
  return has_frames_for_library() ? std::exchange(for_library_, {}) : std::string();
}

void FlowThrottle::ReportProgress(Stream& stream) {
  if (!stream.transfer->has_turn()) return;
  const int64_t added = stream.message_bytes - stream.missing_bytes - stream.gated_bytes;
  stream.transfer->NoteProgress(added);
  stream.gated_bytes += added;
  AddUngated(-added);
}

void FlowThrottle::ReleaseWindow(uint32_t id, Stream& stream) {
  if (stream.withheld == 0) return;
  for_client_ += Frame(kWindowUpdate, 0, id, BigEndian(stream.withheld));
  stream.window += std::exchange(stream.withheld, 0);
}

void FlowThrottle::EndTransfer(Stream& stream) {
  AddUngated(std::exchange(stream.gated_bytes, 0));
  stream.transfer.reset();
}

// The messages are the server's own, in plain ASCII, so they need no percent-encoding.
void FlowThrottle::Refuse(uint32_t id, const absl::Status& reason) {
  std::string headers;
  if (!streams_.at(id).response_started) {
    headers = LiteralHeader(":status", "200") + LiteralHeader("content-type", "application/grpc");
  }
  absl::StrAppend(&headers, LiteralHeader("grpc-status", absl::StrCat(reason.raw_code())),
                  LiteralHeader("grpc-message", reason.message()));
  absl::StrAppend(&for_client_, Frame(kHeaders, kEndHeaders | kEndStream, id, headers),
                  Frame(kResetStream, 0, id, BigEndian(kNoError)));
  for_library_ += Frame(kResetStream, 0, id, BigEndian(kCancel));
  Erase(id);
}

void FlowThrottle::Erase(uint32_t id) {
  const auto found = streams_.find(id);
  if (found == streams_.end()) return;
  EndTransfer(found->second);
  AddUngated(-kStreamBytes);
  streams_.erase(found);
}

void FlowThrottle::AddUngated(int64_t bytes) {
  if (bytes == 0) return;
  ungated_bytes_ += bytes;
  shared_.ungated_bytes += bytes;
}

}  // namespace onnxd
