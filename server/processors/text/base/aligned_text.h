// Text that remembers, for each byte, which part of the caller's text it came from.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>

#include "server/processors/text/base/unicode.h"
#include "server/processors/text/base/work_budget.h"

namespace onnxd::tokenizing {

// A range of bytes in the caller's text.
struct Origin {
  uint32_t begin;
  uint32_t end;
};

// Valid UTF-8, with an origin for each byte.
struct AlignedView {
  std::string_view text;
  const Origin* origins = nullptr;

  size_t size() const { return text.size(); }
  AlignedView Slice(size_t begin, size_t end) const {
    return {text.substr(begin, end - begin), origins + begin};
  }
  // The origin of the bytes in a range that is not empty.
  Origin OriginOf(size_t begin, size_t end) const {
    return {origins[begin].begin, origins[end - 1].end};
  }
  // The origin of text that is inserted at `at`: that of the byte before it.
  Origin OriginBefore(size_t at) const {
    return at > 0 ? origins[at - 1] : Origin{origins[0].begin, origins[0].begin};
  }
};

// A buffer that grows within a budget. What does not fit is dropped, and fails the budget.
class AlignedText {
 public:
  explicit AlignedText(WorkBudget& budget) : budget_(budget) {}

  // Starts with the caller's text, in which each character is its own origin.
  void Assign(std::string_view text);
  // Empties the buffer, and prepares it for about `bytes`.
  void Reset(size_t bytes) {
    size_ = 0;
    MakeRoom(bytes);
  }

  void Append(AlignedView part);
  void Append(std::string_view text, Origin origin);
  void Append(char32_t c, Origin origin) {
    if (c >= 0x80) {
      AppendMultibyte(c, origin);
    } else if (MakeRoom(1)) {
      bytes_[size_] = static_cast<char>(c);
      origins_[size_++] = origin;
    }
  }

  AlignedView view() const { return {{bytes_.get(), size_}, origins_.get()}; }
  char* mutable_bytes() { return bytes_.get(); }
  WorkBudget& budget() const { return budget_; }

 private:
  bool MakeRoom(size_t bytes) { return bytes <= capacity_ - size_ || Grow(size_ + bytes); }
  bool Grow(size_t bytes);
  void AppendMultibyte(char32_t c, Origin origin);

  WorkBudget& budget_;
  Reservation memory_;
  std::unique_ptr<char[]> bytes_;
  std::unique_ptr<Origin[]> origins_;
  size_t size_ = 0;
  size_t capacity_ = 0;
};

// Hands out origins by position, as `tokenizers` does for the normal forms and Precompiled. Each
// new character comes with the change that it makes to the text's length in characters: 1 if it is
// inserted, 0 if it replaces the next old one, and -N if it replaces that and N more.
class Rewriter {
 public:
  Rewriter(AlignedView source, AlignedText& out) : source_(source), out_(out) {
    out.Reset(source.size());
  }

  void Put(char32_t c, int change) {
    const bool inserted = change > 0 || at_ == source_.size();
    out_.Append(c, inserted ? source_.OriginBefore(at_) : source_.origins[at_]);
    for (; change <= 0 && at_ < source_.size(); ++change) at_ += CharSize(source_.text[at_]);
  }

 private:
  AlignedView source_;
  AlignedText& out_;
  size_t at_ = 0;
};

}  // namespace onnxd::tokenizing
