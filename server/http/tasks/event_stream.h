// A streamed reply as server-sent events.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/http/routes/call.h"
#include "server/http/transport/body_stream.h"

namespace onnxd::rest {

class Events {
 public:
  // `data` is one line.
  void Add(std::string_view data);
  const std::string& text() const { return text_; }

 private:
  std::string text_;
};

// Adds the events for one piece of a reply. It is called for each piece in turn.
using EventWriter =
    std::function<absl::Status(const InferResponse& piece, bool last, Events& events)>;

// The response begins with the first piece. So an error before it is a plain HTTP error, and a
// later one is the last event.
class EventStream final : public PieceSink {
 public:
  EventStream(Respond respond, ErrorForm error_form, EventWriter write)
      : respond_(std::move(respond)), error_form_(error_form), write_(std::move(write)) {}

  void Send(const InferResponse& piece) override { Write(piece, /*last=*/false); }
  bool Congested() const override { return body_->Congested(); }
  void Finish(const absl::StatusOr<InferResponse>& last);

 private:
  void Write(const InferResponse& piece, bool last);

  const Respond respond_;
  const ErrorForm error_form_;
  const EventWriter write_;
  const std::shared_ptr<BodyStream> body_ = std::make_shared<BodyStream>();
  bool has_begun_ = false;
  // The first error. No piece is sent after it.
  absl::Status error_;
};

}  // namespace onnxd::rest
