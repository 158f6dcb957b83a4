#pragma once

#include <memory>
#include <vector>

#include "engine/base/memory.h"
#include "engine/decoder.h"

namespace onnxd {

// The keys and values of an encoder's output. Forks share them.
struct SourcePages {
  int64_t length = 0;
  Buffer memory;
  std::vector<float*> pages;
};

// A sequence's keys and values, in pages that each hold simd::kPageTokens tokens of all the layers.
// A fork shares the full pages, and either side copies a shared page before it writes there.
class PagedCache final : public SequenceCache {
 public:
  // `source` is null if there is no encoder.
  PagedCache(const Decoder& decoder, std::shared_ptr<const SourcePages> source);

  int64_t length() const override { return length_; }
  // Shared pages count for each cache that holds them, but only once against the budget.
  int64_t bytes() const override;
  absl::Status Reserve(int64_t length) override;
  void Truncate(int64_t length) override;
  absl::StatusOr<std::unique_ptr<SequenceCache>> Fork(int64_t length) const override;

  const Decoder& decoder() const { return decoder_; }
  const SourcePages* source() const { return source_.get(); }
  // Valid until the next Reserve or Truncate.
  float* const* pages() const { return addresses_.data(); }
  // Counts tokens that have been written to reserved room.
  void Extend(int64_t tokens) { length_ += tokens; }

 private:
  // Allocates the pages from `first` to `end`. If there is a page `first`, its content is kept.
  absl::Status ReplacePages(int64_t first, int64_t end);

  const Decoder& decoder_;
  int64_t page_bytes_;
  std::shared_ptr<const SourcePages> source_;
  int64_t length_ = 0;
  std::vector<Buffer> pages_;
  std::vector<float*> addresses_;
  // The leading pages that another cache may hold too.
  mutable int64_t shared_pages_ = 0;
};

}  // namespace onnxd
