#include "server/processors/sampling/text_stream.h"

#include <algorithm>
#include <utility>

#include "server/processors/text/base/unicode.h"

namespace onnxd {
namespace {

// Where the last character starts if it lacks bytes, and otherwise the end.
size_t IncompleteTail(std::string_view bytes) {
  for (size_t size = 1; size <= std::min<size_t>(3, bytes.size()); ++size) {
    const char byte = bytes[bytes.size() - size];
    if (tokenizing::IsContinuation(byte)) continue;
    if (tokenizing::CharSize(byte) > size) return bytes.size() - size;
    break;
  }
  return bytes.size();
}

}  // namespace

void TextStream::Add(int32_t id) {
  if (finished_ || tokenizer_.IsSpecial(id) || tokenizer_.TokenText(id).empty()) return;
  const std::string bytes = tokenizer_.TokenBytes(id, std::exchange(previous_, id));
  if (tokenizer_.IsByteToken(id)) return AddToByteRun(bytes);
  EndByteRun();
  partial_ += bytes;
  const size_t whole = IncompleteTail(partial_);
  Append(tokenizing::RepairUtf8(std::string_view(partial_).substr(0, whole)));
  partial_.erase(0, whole);
}

void TextStream::Finish() {
  EndByteRun();
  Append(tokenizing::RepairUtf8(std::exchange(partial_, {})));
  finished_ = true;
}

std::string TextStream::Take() {
  const size_t size = SettledBytes();
  std::string piece = text_.substr(0, size);
  text_.erase(0, size);
  run_start_ -= std::min(run_start_, size);
  return piece;
}

// The run's characters are appended at once, so that a stop string among them takes effect.
void TextStream::AddToByteRun(std::string_view byte) {
  if (run_length_++ == 0) run_start_ = text_.size();
  partial_ += byte;
  if (tokenizing::ValidUtf8Prefix(partial_) == partial_.size()) Append(std::exchange(partial_, {}));
}

// ByteFallback gives one U+FFFD for each byte of a run that is not UTF-8 as a whole.
void TextStream::EndByteRun() {
  const size_t length = std::exchange(run_length_, 0);
  if (length == 0 || partial_.empty() || finished_) return;
  partial_.clear();
  text_.resize(run_start_);
  for (size_t i = 0; i < length; ++i) Append(tokenizing::kReplacementCharacter);
}

void TextStream::Append(std::string_view text) {
  if (finished_) return;
  const size_t searched = text_.size();
  text_ += text;
  size_t first = std::string::npos;
  for (const std::string& stop : stop_) {
    first = std::min(first, text_.find(stop, searched - std::min(searched, stop.size() - 1)));
  }
  if (first == std::string::npos) return;
  text_.resize(first);
  stopped_ = finished_ = true;
}

size_t TextStream::SettledBytes() const {
  if (finished_) return text_.size();
  const std::string_view text(text_.data(), run_length_ > 0 ? run_start_ : text_.size());
  size_t settled = text.size();
  for (const std::string& stop : stop_) {
    for (size_t at = text.size() - std::min(text.size(), stop.size() - 1); at < settled; ++at) {
      if (stop.starts_with(text.substr(at))) settled = at;
    }
  }
  return settled;
}

}  // namespace onnxd
