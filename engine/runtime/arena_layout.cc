#include "engine/runtime/arena_layout.h"

#include <limits>
#include <numeric>

#include "engine/runtime/arena_space.h"

namespace onnxd {
namespace {

class Layout {
 public:
  explicit Layout(Plan& plan)
      : plan_(plan),
        root_(plan.infos.size()),
        last_use_(plan.infos.size(), kNever),
        block_end_(plan.infos.size(), kNever),
        returned_(plan.infos.size()),
        packed_(plan.infos.size()),
        holds_block_(plan.infos.size()) {
    std::iota(root_.begin(), root_.end(), 0);
    for (int index = 0; index < std::ssize(plan.steps); ++index) NoteUses(index);
    for (const ValueId id : plan.outputs) {
      if (id == kNoValue) continue;
      last_use_[id] = block_end_[root_[id]] = kForever;
      // A small part of a large value is copied out instead.
      if (Bytes(id) == Bytes(root_[id])) returned_[root_[id]] = true;
    }
  }

  // Marks what the shared matmuls read and write. An operand that is only part of a value is left
  // where it is, since its rows would not be adjacent to those of other requests anyway.
  void MarkPacked(std::span<const TokenMatMul> matmuls) {
    for (size_t index = 0; index < matmuls.size(); ++index) {
      if (plan_.shared_rows[index] == 0) continue;
      const Node& node = *matmuls[index].node;
      packed_[node.outputs[0]] = true;
      for (int i = 0; i < std::ssize(node.inputs); ++i) {
        const ValueId id = node.inputs[i];
        if (matmuls[index].HasRows(i) && Bytes(id) == Bytes(root_[id])) packed_[root_[id]] = true;
      }
    }
  }

  void Assign() {
    for (int index = 0; index < std::ssize(plan_.steps); ++index) {
      Step& step = plan_.steps[index];
      if (!step.deferred && step.kernel.view_starts.empty()) PlaceOutputs(step, index);
      step.scratch_offset = free_.TakeScratch(step.kernel.scratch_bytes);
      for (const ValueId id : step.node->inputs) Retire(id, step, index);
      for (const ValueId id : step.node->outputs) Retire(id, step, index);
    }
    plan_.arena_bytes = free_.peak();
  }

 private:
  static constexpr int kNever = -1;
  static constexpr int kForever = std::numeric_limits<int>::max();

  int64_t Bytes(ValueId id) const {
    const ValueInfo& info = plan_.infos[id];
    return info.is_static() ? info.size() * ElementSize(info.dtype) : 0;
  }
  int64_t BlockBytes(ValueId id) const { return ArenaSpace::BlockBytes(Bytes(id)); }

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
      if (id == kNoValue) continue;
      if (packed_[id]) {
        const bool is_output = block_end_[id] == kForever;
        plan_.storage[id] = Storage::kPacked;
        plan_.packed.push_back(
            {id, Bytes(id), step.phase, is_output ? kForever : plan_.steps[block_end_[id]].phase});
        continue;
      }
      if (returned_[id] || plan_.infos[id].dtype == DType::kString) continue;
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
  ArenaSpace free_;
  // All indexed by ValueId. A view's root is the value that owns its memory; any other value is its
  // own root.
  std::vector<ValueId> root_;
  std::vector<int> last_use_;
  std::vector<int> block_end_;  // Of a root: the last use of it or of any view of it.
  std::vector<bool> returned_;
  std::vector<bool> packed_;
  std::vector<bool> holds_block_;
};

}  // namespace

void LayOutArena(Plan& plan, std::span<const TokenMatMul> shared) {
  Layout layout(plan);
  layout.MarkPacked(shared);
  layout.Assign();
}

}  // namespace onnxd
