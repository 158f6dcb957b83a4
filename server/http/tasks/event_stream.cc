#include "server/http/tasks/event_stream.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"

namespace onnxd::rest {

void Events::Add(std::string_view data) {
  // JSON allows Unicode's line and paragraph separators in strings, but Python's clients end a line
  // at them.
  absl::StrAppend(
      &text_, "data: ", absl::StrReplaceAll(data, {{"\u2028", "\\u2028"}, {"\u2029", "\\u2029"}}),
      "\n\n");
}

void EventStream::Write(const InferResponse& piece, bool last) {
  Events events;
  if (error_.ok()) error_ = write_(piece, last, events);
  if (!error_.ok()) return;
  body_->Write(events.text(), last);
  if (std::exchange(has_begun_, true)) return;
  // Without the second header, nginx holds events back until its buffer is full.
  respond_({.content_type = "text/event-stream; charset=utf-8",
            .headers = {{"Cache-Control", "no-cache"}, {"X-Accel-Buffering", "no"}},
            .stream = body_});
}

void EventStream::Finish(const absl::StatusOr<InferResponse>& last) {
  last.ok() ? Write(*last, /*last=*/true) : error_.Update(last.status());
  if (error_.ok()) return;
  if (!has_begun_) return respond_(ErrorResponse(error_));
  Events events;
  events.Add(InForm(error_form_, ErrorResponse(error_)).body);
  body_->Write(events.text(), /*last=*/true);
}

}  // namespace onnxd::rest
