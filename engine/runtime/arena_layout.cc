#include "engine/runtime/arena_layout.h"

#include <limits>
#include <map>
#include <numeric>

#include "engine/base/memory.h"
#include "engine/base/poison.h"

namespace onnxd {
namespace {

// AddressSanitizer sees an overrun only if no other operand starts where the block ends.
constexpr int64_t kGap = kCanPoison ? kAlignment : 0;

// First fit from the bottom, which keeps reusing the memory that is warm in the cache.
class FreeList {
 public:
  int64_t Take(int64_t bytes) {
    // The cap keeps planning linear however fragmented a graph makes the arena.
    constexpr int kMostHolesTried = 32;
    auto hole = holes_.begin();
    for (int tried = 0; hole != holes_.end() && tried < kMostHolesTried; ++hole, ++tried) {
      const auto [offset, size] = *hole;
      if (size < bytes) continue;
      holes_.erase(hole);
      if (size > bytes) holes_.emplace(offset + bytes, size - bytes);
      return offset;
    }
    // Clamped against overflow: the budget refuses an arena of this size anyway.
    const int64_t offset = std::min(top_, kBeyondMemory);
    top_ = offset + bytes;
    peak_ = std::max(peak_, top_);
    return offset;
  }

  void Give(int64_t offset, int64_t bytes) {
    if (bytes == 0) return;
    auto after = holes_.lower_bound(offset);
    if (after != holes_.end() && after->first == offset + bytes) {
      bytes += after->second;
      after = holes_.erase(after);
    }
    if (after != holes_.begin()) {
      if (const auto before = std::prev(after); before->first + before->second == offset) {
        offset = before->first;
        bytes += before->second;
        holes_.erase(before);
      }
    }
    if (offset + bytes == top_) {
      top_ = offset;
    } else {
      holes_.emplace(offset, bytes);
    }
  }

  int64_t peak() const { return peak_; }

  static constexpr int64_t kBeyondMemory = int64_t{1} << 60;

 private:
  std::map<int64_t, int64_t> holes_;
  int64_t top_ = 0;
  int64_t peak_ = 0;
};

class Layout {
 public:
  explicit Layout(Plan& plan)
      : plan_(plan),
        root_(plan.infos.size()),
        last_use_(plan.infos.size(), kNever),
        block_end_(plan.infos.size(), kNever),
        returned_(plan.infos.size()),
        holds_block_(plan.infos.size()) {
    std::iota(root_.begin(), root_.end(), 0);
    for (int index = 0; index < std::ssize(plan.steps); ++index) NoteUses(index);
    for (const ValueId id : plan.outputs) {
      if (id == kNoValue) continue;
      last_use_[id] = block_end_[root_[id]] = std::numeric_limits<int>::max();
      // A small part of a large value is copied out instead.
      if (Bytes(id) == Bytes(root_[id])) returned_[root_[id]] = true;
    }
  }

  void Assign() {
    for (int index = 0; index < std::ssize(plan_.steps); ++index) {
      Step& step = plan_.steps[index];
      if (!step.deferred && step.kernel.view_starts.empty()) PlaceOutputs(step, index);
      if (step.kernel.scratch_bytes != 0) {
        const int64_t asked = step.kernel.scratch_bytes;
        const bool sane = asked > 0 && asked < FreeList::kBeyondMemory;
        const int64_t bytes = sane ? RoundUp(asked, kAlignment) + kGap : FreeList::kBeyondMemory;
        step.scratch_offset = free_.Take(bytes);
        free_.Give(step.scratch_offset, bytes);
      }
      for (const ValueId id : step.node->inputs) Retire(id, step, index);
      for (const ValueId id : step.node->outputs) Retire(id, step, index);
    }
    plan_.arena_bytes = free_.peak();
  }

 private:
  static constexpr int kNever = -1;

  int64_t Bytes(ValueId id) const {
    const ValueInfo& info = plan_.infos[id];
    return info.is_static() ? info.size() * ElementSize(info.dtype) : 0;
  }
  int64_t BlockBytes(ValueId id) const { return RoundUp(Bytes(id), kAlignment) + kGap; }

  void NoteUses(int index) {
    const Step& step = plan_.steps[index];
    for (const ValueId id : step.node->inputs) {
      if (id != kNoValue) last_use_[id] = block_end_[root_[id]] = index;
    }
    for (const ValueId id : step.node->outputs) {
      if (id == kNoValue) continue;
      if (!step.kernel.view_starts.empty()) {
        plan_.storage[id] = Storage::kView;
        root_[id] = root_[step.node->inputs[0]];
      }
      last_use_[id] = block_end_[root_[id]] = index;
    }
  }

  // The block of an input that output 0 can take over, if there is one.
  ValueId BlockToOverwrite(const Step& step, int index) const {
    const ValueIds& inputs = step.node->inputs;
    const auto offered = [&](size_t i) {
      return i < 32 && (step.kernel.overwritable_inputs >> i & 1) != 0;
    };
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (!offered(i) || inputs[i] == kNoValue) continue;
      const ValueId root = root_[inputs[i]];
      if (!holds_block_[root] || block_end_[root] != index || Bytes(root) != Bytes(inputs[i]) ||
          Bytes(root) != Bytes(step.node->outputs[0])) {
        continue;
      }
      bool read_otherwise = false;
      for (size_t other = 0; other < inputs.size(); ++other) {
        read_otherwise |= inputs[other] != kNoValue && root_[inputs[other]] == root &&
                          (inputs[other] != inputs[i] || !offered(other));
      }
      if (!read_otherwise) return root;
    }
    return kNoValue;
  }

  void PlaceOutputs(const Step& step, int index) {
    for (size_t i = 0; i < step.node->outputs.size(); ++i) {
      const ValueId id = step.node->outputs[i];
      if (id == kNoValue || returned_[id] || plan_.infos[id].dtype == DType::kString) continue;
      const ValueId reused = i == 0 ? BlockToOverwrite(step, index) : kNoValue;
      if (reused != kNoValue) holds_block_[reused] = false;
      plan_.offsets[id] = reused != kNoValue ? plan_.offsets[reused] : free_.Take(BlockBytes(id));
      plan_.storage[id] = Storage::kArena;
      holds_block_[id] = true;
    }
  }

  void Retire(ValueId id, Step& step, int index) {
    if (id == kNoValue) return;
    const ValueId root = root_[id];
    if (holds_block_[root] && block_end_[root] == index) {
      holds_block_[root] = false;
      free_.Give(plan_.offsets[root], BlockBytes(root));
    }
    const bool may_own = plan_.storage[id] == Storage::kHeap || plan_.storage[id] == Storage::kView;
    if (may_own && last_use_[id] == index) step.releases.push_back(id);
  }

  Plan& plan_;
  FreeList free_;
  // All indexed by ValueId. A view's root is the value that owns its memory; any other value is its
  // own root.
  std::vector<ValueId> root_;
  std::vector<int> last_use_;
  std::vector<int> block_end_;  // Of a root: the last use of it or of any view of it.
  std::vector<bool> returned_;
  std::vector<bool> holds_block_;
};

}  // namespace

void LayOutArena(Plan& plan) { Layout(plan).Assign(); }

}  // namespace onnxd
