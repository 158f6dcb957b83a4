#include "server/processors/text/base/aligned_text.h"

#include <utf8proc.h>

#include <algorithm>

namespace onnxd::tokenizing {

void AlignedText::Assign(std::string_view text) {
  size_ = 0;
  if (!MakeRoom(text.size())) return;
  std::ranges::copy(text, bytes_.get());
  Origin* origins = origins_.get();
  Origin origin = {};
  for (uint32_t at = 0; at < text.size(); ++at) {
    if (at == origin.end) origin = {at, at + static_cast<uint32_t>(CharSize(text[at]))};
    origins[at] = origin;
  }
  size_ = text.size();
}

void AlignedText::Append(AlignedView part) {
  if (!MakeRoom(part.size())) return;
  std::ranges::copy(part.text, bytes_.get() + size_);
  std::copy_n(part.origins, part.size(), origins_.get() + size_);
  size_ += part.size();
}

void AlignedText::Append(std::string_view text, Origin origin) {
  if (!MakeRoom(text.size())) return;
  for (const char byte : text) {
    bytes_[size_] = byte;
    origins_[size_++] = origin;
  }
}

void AlignedText::AppendMultibyte(char32_t c, Origin origin) {
  uint8_t bytes[4];
  const size_t size = utf8proc_encode_char(c, bytes);
  Append(std::string_view(reinterpret_cast<const char*>(bytes), size), origin);
}

bool AlignedText::Grow(size_t bytes) {
  const size_t capacity = std::max(bytes + 64, capacity_ + capacity_ / 2);
  Reservation memory;
  if (!budget_.AllowsText(bytes) || !budget_.Hold(capacity * (1 + sizeof(Origin)), memory)) {
    return false;
  }
  auto new_bytes = std::make_unique_for_overwrite<char[]>(capacity);
  auto new_origins = std::make_unique_for_overwrite<Origin[]>(capacity);
  std::copy_n(bytes_.get(), size_, new_bytes.get());
  std::copy_n(origins_.get(), size_, new_origins.get());
  bytes_ = std::move(new_bytes);
  origins_ = std::move(new_origins);
  memory_ = std::move(memory);
  capacity_ = capacity;
  return true;
}

}  // namespace onnxd::tokenizing
