#include "engine/generation/paged_cache.h"

#include "engine/base/guarded.h"
#include "engine/generation/decoder_base.h"
#include "engine/kernels/attention/paged_attention.h"

namespace onnxd {

using simd::kPageTokens;

PagedCache::PagedCache(const Decoder& decoder, std::shared_ptr<const SourcePages> source)
    : decoder_(decoder),
      page_bytes_(kPageTokens * decoder.info().cache_bytes_per_token),
      source_(std::move(source)) {}

int64_t PagedCache::bytes() const {
  return std::ssize(pages_) * page_bytes_ + (source_ != nullptr ? source_->memory.size() : 0);
}

absl::Status PagedCache::Reserve(int64_t length) {
  if (length <= length_) return absl::OkStatus();
  // Truncate leaves no shared page after the one with the last token.
  const int64_t next_page = length_ / kPageTokens;
  const int64_t kept = next_page < shared_pages_ ? next_page : std::ssize(pages_);
  const int64_t count = CeilDiv(std::min(length, kMaxElements), kPageTokens);
  if (count <= kept) return absl::OkStatus();
  return At("the cache of keys and values", Guarded([&] { return ReplacePages(kept, count); }));
}

absl::Status PagedCache::ReplacePages(int64_t first, int64_t end) {
  // Refuses at once what the budget would refuse only after many pages.
  RETURN_IF_ERROR(Reservation::Make(MultiplySizes(end - first, page_bytes_)).status());
  std::vector<Buffer> added(end - first);
  for (Buffer& page : added) {
    ASSIGN_OR_RETURN(page, Buffer::Allocate(page_bytes_));
  }
  pages_.reserve(end);
  addresses_.reserve(end);
  if (first < std::ssize(pages_)) std::copy_n(pages_[first].data(), page_bytes_, added[0].data());
  pages_.resize(first);
  addresses_.resize(first);
  shared_pages_ = std::min(shared_pages_, first);
  for (Buffer& page : added) {
    addresses_.push_back(pages_.emplace_back(std::move(page)).data<float>());
  }
  return absl::OkStatus();
}

void PagedCache::Truncate(int64_t length) {
  length_ = std::clamp<int64_t>(length, 0, length_);
  pages_.resize(CeilDiv(length_, kPageTokens));
  addresses_.resize(pages_.size());
  shared_pages_ = std::min(shared_pages_, std::ssize(pages_));
}

absl::StatusOr<std::unique_ptr<SequenceCache>> PagedCache::Fork(int64_t length) const {
  RETURN_IF_ERROR(CheckForkLength(length, length_));
  return Guarded([&]() -> absl::StatusOr<std::unique_ptr<SequenceCache>> {
    auto fork = std::make_unique<PagedCache>(decoder_, source_);
    fork->pages_ = pages_;
    fork->addresses_ = addresses_;
    fork->length_ = length_;
    fork->shared_pages_ = std::ssize(pages_);
    fork->Truncate(length);
    // This cache may go on writing to a page that is not full, so the fork copies that one now.
    if (length % kPageTokens != 0) RETURN_IF_ERROR(fork->Reserve(length + 1));
    shared_pages_ = std::max(shared_pages_, length / kPageTokens);
    return fork;
  });
}

}  // namespace onnxd
