// Holds back large gRPC requests until the TransferGate gives them their turn.
//
// The gRPC library buffers a whole message before the server sees any of it, and grants the client
// as much HTTP/2 flow-control window as that takes. This class watches the frames between the
// socket and the library. It learns each message's size from its five-byte prefix, and withholds
// the library's WINDOW_UPDATE frames for that stream until the request's turn. Other streams of the
// connection go on. It decodes no headers, and leaves protocol errors to the library.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/base/memory.h"
#include "server/api/transfer_gate.h"

namespace onnxd {

// What all connections of one server share.
struct FlowControl {
  TransferGate& gate;
  // The bytes that a client may send on a new stream before any WINDOW_UPDATE. Smaller messages
  // bypass the gate.
  int64_t initial_window = 0;
  // A message over `max_message_bytes` is refused unread. The refusal quotes `max_request_bytes`.
  int64_t max_message_bytes = 0;
  int64_t max_request_bytes = 0;
  // The bytes that the library holds for all connections, excluding requests that the gate has
  // admitted.
  std::atomic<int64_t> ungated_bytes = 0;
};

// One for each connection. Not thread-safe.
class FlowThrottle {
 public:
  // HTTP/2's default, which the server never raises.
  static constexpr size_t kMaxFrameBytes = 16384;
  // About what the library allocates for a call.
  static constexpr int64_t kStreamBytes = 16 << 10;

  // `wake` is called from any thread when Poll has work to do.
  FlowThrottle(FlowControl& shared, std::string peer, TransferGate::Notify wake)
      : shared_(shared), peer_(std::move(peer)), wake_(std::move(wake)) {}
  FlowThrottle(const FlowThrottle&) = delete;
  FlowThrottle& operator=(const FlowThrottle&) = delete;
  ~FlowThrottle() { Clear(); }

  // Returns how many of the client's `bytes` form whole frames. Pass those on to the library, and
  // offer the rest again with what follows. An error ends the connection.
  absl::StatusOr<size_t> FromClient(std::string_view bytes);
  // `pieces` are whole frames from the library. Appends the frames that are not withheld to `out`.
  void FromLibrary(const std::vector<std::string_view>& pieces, std::vector<std::string_view>& out);

  // Releases the requests whose turn has come, and refuses those that have stalled.
  void Poll();
  // Refuses the requests that are still arriving. Requests that the gate has admitted are included
  // only if `with_turn` is set. Returns false if no request was refused.
  bool RefuseIncomplete(const absl::Status& reason, bool with_turn);
  // Call this when the connection has ended.
  void Clear();

  // The frames that the throttle itself generated. Send them after all frames that the calls above
  // have passed on.
  std::string TakeFramesForClient() { return std::exchange(for_client_, {}); }
  std::string TakeFramesForLibrary();
  bool has_frames_for_library() const { return !for_library_.empty() && !in_header_block_; }

  int64_t open_streams() const { return std::ssize(streams_); }
  // This connection's part of FlowControl::ungated_bytes, apart from its read buffers.
  int64_t ungated_bytes() const { return ungated_bytes_; }

 private:
  struct Stream {
    Reservation memory;
    // The flow-control window that the client has left, and the further window that the library has
    // granted but the throttle withholds.
    int64_t window = 0;
    int64_t withheld = 0;
    bool response_started = false;

    // The current message, or the last one while the next prefix is incomplete.
    std::array<char, 5> prefix{};
    size_t prefix_size = 0;
    bool compressed = false;
    int64_t message_bytes = 0;
    int64_t missing_bytes = 0;
    std::unique_ptr<TransferGate::Transfer> transfer;
    // The part of the message that has been reported to `transfer`.
    int64_t gated_bytes = 0;
  };
  struct FrameHeader;

  void OnClientFrame(const FrameHeader& header, std::string_view payload);
  absl::Status OnData(uint32_t id, Stream& stream, std::string_view data);
  // False if the frame is withheld. `word` is the first four bytes of its payload.
  bool OnLibraryFrame(const FrameHeader& header, uint32_t word);
  bool OnWindowUpdate(uint32_t id, Stream& stream, uint32_t increment);

  void ReportProgress(Stream& stream);
  void ReleaseWindow(uint32_t id, Stream& stream);
  void EndTransfer(Stream& stream);
  // Answers the call with `reason`, and cancels it in the library.
  void Refuse(uint32_t id, const absl::Status& reason);
  void Erase(uint32_t id);
  void AddUngated(int64_t bytes);

  FlowControl& shared_;
  const std::string peer_;
  const TransferGate::Notify wake_;
  std::map<uint32_t, Stream> streams_;
  bool preface_seen_ = false;
  // No other frame may come between a HEADERS frame and its last CONTINUATION.
  bool in_header_block_ = false;
  uint32_t highest_id_ = 0;
  // The library ignores streams above the number in its GOAWAY.
  uint32_t highest_served_id_ = UINT32_MAX;
  int64_t ungated_bytes_ = 0;
  std::string for_client_;
  std::string for_library_;
};

}  // namespace onnxd
