#include "engine/runtime/packed_run.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "engine/graph/evaluate.h"
#include "engine/kernels/common/tasks.h"
#include "engine/runtime/arena_space.h"
#include "engine/runtime/token_budget.h"

namespace onnxd {
namespace {

// One request's progress through its plan.
struct Member {
  Member(const Graph& graph, std::shared_ptr<const Plan> own_plan)
      : plan(std::move(own_plan)), runner(graph), steps_left(plan->steps) {}

  std::span<const Step> TakeSteps(int phase) {
    const auto end = std::ranges::upper_bound(steps_left, phase, {}, &Step::phase);
    const std::span<const Step> taken(steps_left.begin(), end);
    steps_left = steps_left.subspan(taken.size());
    return taken;
  }

  std::shared_ptr<const Plan> plan;
  StepRunner runner;
  std::span<const Step> steps_left;
  int64_t arena_offset = 0;
  absl::Status status;
};

// The memory of one kPacked value, for all the requests.
struct Block {
  ValueId id;
  int first_phase;
  int last_phase;
  int64_t bytes = 0;
  int64_t offset = 0;
};

// A TokenMatMul, prepared for the rows of all the requests.
struct SharedMatMul {
  // 0 if the requests must each run the node themselves.
  int64_t rows = 0;
  // The operands that have rows, in the order of the node's inputs, and then the output.
  std::vector<ValueInfo> infos;
  Kernel kernel;
  int64_t scratch_offset = 0;
};

class PackedRun {
 public:
  // With `split_requests`, threads take whole requests between the matmuls. Otherwise they share
  // each node of each request.
  PackedRun(const Program& program, std::vector<Member> members, bool split_requests,
            const RunEnvironment& environment, Profile* profile)
      : matmuls_(program.token_matmuls()),
        members_(std::move(members)),
        split_requests_(split_requests),
        environment_(environment),
        profile_(profile) {}

  absl::StatusOr<std::vector<std::vector<Value>>> Run(std::span<PackedRequest> requests,
                                                      Frame& frame) {
    for (size_t i = 0; i < matmuls_.size(); ++i) {
      ASSIGN_OR_RETURN(shared_.emplace_back(), Prepare(i));
    }
    ASSIGN_OR_RETURN(arena_, frame.FitArena(LayOut()));
    const SpareBlocks::Use use(frame.spares());
    for (size_t i = 0; i < members_.size(); ++i) {
      Member& member = members_[i];
      member.runner.Start(*member.plan, requests[i].inputs,
                          arena_.subspan(member.arena_offset, member.plan->arena_bytes));
    }
    PlacePackedValues();
    absl::Status status;
    for (int phase = 0; phase < phases() && status.ok(); ++phase) {
      const bool is_shared = phase % 2 == 1 && shared_[phase / 2].rows > 0;
      status = is_shared ? RunShared(phase) : RunApart(phase);
      status.Update(environment_.control.Check());
    }
    std::vector<std::vector<Value>> outputs;
    for (Member& member : members_) {
      ASSIGN_OR_RETURN(outputs.emplace_back(), member.runner.Finish(status, environment_.control));
    }
    return outputs;
  }

 private:
  int phases() const { return 2 * static_cast<int>(matmuls_.size()) + 1; }

  absl::StatusOr<SharedMatMul> Prepare(size_t index) const {
    SharedMatMul shared;
    for (const Member& member : members_) {
      if (member.plan->shared_rows[index] == 0) return SharedMatMul();
      shared.rows += member.plan->shared_rows[index];
    }
    const TokenMatMul& matmul = matmuls_[index];
    const Node& node = *matmul.node;
    const std::vector<ValueInfo>& own = members_.front().plan->infos;
    shared.infos.resize(node.inputs.size() + 1);
    NodeOperands operands;
    for (int i = 0; i < std::ssize(node.inputs); ++i) {
      const ValueInfo* info = node.inputs[i] == kNoValue ? nullptr : &own[node.inputs[i]];
      if (matmul.HasRows(i)) info = &(shared.infos[i] = WithRows(*info, shared.rows));
      operands.inputs.push_back(info);
    }
    operands.outputs.push_back(&shared.infos.back());
    RETURN_IF_ERROR(
        AtNode(node, operands.info(), InferOutputs(*node.op, operands.inputs, operands.outputs)));
    shared.kernel =
        node.op->Prepare(PrepareContext(operands.info(), environment_.parallel.workers()));
    return shared;
  }

  // Returns the size of the arena. A block lives for whole phases, since within a phase one request
  // may be far ahead of another.
  int64_t LayOut() {
    ArenaSpace space;
    for (Member& member : members_) {
      member.arena_offset = space.Take(ArenaSpace::BlockBytes(member.plan->arena_bytes));
      for (const PackedValue& value : member.plan->packed) {
        const auto [entry, is_new] = block_of_.try_emplace(value.id, blocks_.size());
        if (is_new) blocks_.push_back({value.id, value.first_phase, value.last_phase});
        Block& block = blocks_[entry->second];
        block.last_phase = std::max(block.last_phase, value.last_phase);
        block.bytes = std::min(block.bytes + value.bytes, ArenaSpace::kBeyondMemory);
      }
    }
    std::vector<Block*> starting;
    for (Block& block : blocks_) starting.push_back(&block);
    std::vector<Block*> ending = starting;
    std::ranges::sort(starting, std::greater(), &Block::first_phase);
    std::ranges::sort(ending, std::greater(), &Block::last_phase);
    for (int phase = 0; phase < phases(); ++phase) {
      for (; !starting.empty() && starting.back()->first_phase == phase; starting.pop_back()) {
        starting.back()->offset = space.Take(ArenaSpace::BlockBytes(starting.back()->bytes));
      }
      if (phase % 2 == 1) {
        SharedMatMul& shared = shared_[phase / 2];
        shared.scratch_offset = space.TakeScratch(shared.kernel.scratch_bytes);
      }
      for (; !ending.empty() && ending.back()->last_phase == phase; ending.pop_back()) {
        space.Give(ending.back()->offset, ArenaSpace::BlockBytes(ending.back()->bytes));
      }
    }
    return space.peak();
  }

  // Gives each request its slice of each block. This moves the blocks' offsets to their ends.
  void PlacePackedValues() {
    for (Member& member : members_) {
      for (const PackedValue& value : member.plan->packed) {
        int64_t& offset = blocks_[block_of_[value.id]].offset;
        member.runner.Place(value.id, arena_.data() + offset);
        offset += value.bytes;
      }
    }
  }

  absl::Status RunApart(int phase) {
    const auto has_steps = [phase](const Member& member) {
      return !member.steps_left.empty() && member.steps_left.front().phase == phase;
    };
    if (std::ranges::none_of(members_, has_steps)) return absl::OkStatus();
    if (!split_requests_) {
      for (Member& member : members_) {
        RETURN_IF_ERROR(member.runner.Run(member.TakeSteps(phase), environment_, profile_));
      }
      return absl::OkStatus();
    }
    simd::ForShares(
        environment_.parallel, std::ssize(members_), 1, [&](int64_t begin, int64_t end, int) {
          Serial alone([this] { return environment_.control.Interrupted(); });
          for (Member& member : std::span(members_).subspan(begin, end - begin)) {
            member.status =
                member.runner.Run(member.TakeSteps(phase), {alone, environment_.control}, nullptr);
          }
        });
    for (const Member& member : members_) RETURN_IF_ERROR(member.status);
    return absl::OkStatus();
  }

  // The rows of all the requests as one tensor. They are copied only if they are not adjacent
  // already, as for an input of the graph.
  absl::StatusOr<Tensor> Join(ValueId id, const ValueInfo& info) const {
    const auto part_of = [id](const Member& member) -> const Tensor& {
      return member.runner.Find(id)->tensor();
    };
    const auto is_gap = [&](const Member& a, const Member& b) {
      return part_of(a).data() + part_of(a).byte_size() != part_of(b).data();
    };
    const std::byte* start = part_of(members_.front()).data();
    const bool in_arena = std::less_equal<const std::byte*>()(arena_.data(), start) &&
                          std::less<const std::byte*>()(start, arena_.data() + arena_.size());
    if (in_arena && std::ranges::adjacent_find(members_, is_gap) == members_.end()) {
      return Tensor::Borrow(info.dtype, info.shape, start);
    }
    ASSIGN_OR_RETURN(Tensor joined, Tensor::Allocate(info.dtype, info.shape));
    std::byte* next = joined.mutable_data();
    for (const Member& member : members_) {
      next = std::copy_n(part_of(member).data(), part_of(member).byte_size(), next);
    }
    return joined;
  }

  absl::Status RunShared(int phase) {
    const auto start = profile_ ? RunControl::Clock::now() : RunControl::Clock::time_point();
    const TokenMatMul& matmul = matmuls_[phase / 2];
    const SharedMatMul& shared = shared_[phase / 2];
    const Node& node = *matmul.node;
    const StepRunner& first = members_.front().runner;

    absl::InlinedVector<Value, 4> joined(node.inputs.size());
    absl::InlinedVector<const Value*, 4> inputs;
    for (int i = 0; i < std::ssize(node.inputs); ++i) {
      if (matmul.HasRows(i)) {
        ASSIGN_OR_RETURN(joined[i], Join(node.inputs[i], shared.infos[i]));
      }
      inputs.push_back(matmul.HasRows(i) ? &joined[i] : first.Find(node.inputs[i]));
    }
    // Every request has its slice of the output's block, so the first one's is the block's start.
    const ValueInfo& info = shared.infos.back();
    Value output =
        Tensor::Borrow(info.dtype, info.shape, first.Find(node.outputs[0])->tensor().data());
    Value* const outputs[] = {&output};
    RunContext run(inputs, outputs, arena_.data() + shared.scratch_offset, environment_);
    RETURN_IF_ERROR(At(node.place, shared.kernel.run(run)));

    if (profile_) {
      const Step& step = members_.front().steps_left.front();
      StepProfile& entry =
          profile_->emplace_back(first.Describe(step, RunControl::Clock::now() - start));
      entry.output = info.ToString();
      entry.flops *= static_cast<double>(shared.rows) /
                     static_cast<double>(members_.front().plan->shared_rows[phase / 2]);
    }
    for (Member& member : members_) member.runner.Release(member.TakeSteps(phase).front());
    return absl::OkStatus();
  }

  std::span<const TokenMatMul> matmuls_;
  std::vector<Member> members_;
  bool split_requests_;
  const RunEnvironment& environment_;
  Profile* profile_;
  // Indexed like `matmuls_`.
  std::vector<SharedMatMul> shared_;
  std::vector<Block> blocks_;
  absl::flat_hash_map<ValueId, size_t> block_of_;
  std::span<std::byte> arena_;
};

// Threads take whole requests unless one would keep the others waiting, and is long enough for them
// to share its nodes.
bool SplitsByRequest(std::span<const PackedRequest> requests, int workers) {
  constexpr int64_t kTooShortToShare = 64;
  int64_t total = 0;
  int64_t longest = 0;
  for (const PackedRequest& request : requests) {
    total += request.tokens;
    longest = std::max(longest, request.tokens);
  }
  return workers > 1 && (longest <= kTooShortToShare || 2 * longest * workers <= 3 * total);
}

}  // namespace

std::span<PackedRequest> NextGroup(std::span<PackedRequest> requests, int workers) {
  // Beyond a few threads, a larger run would gain little and take much memory.
  constexpr int kMaxCountedWorkers = 8;
  int64_t budget = kPackedTokensPerThread * std::min(workers, kMaxCountedWorkers);
  size_t count = 0;
  for (; count < requests.size() && requests[count].tokens <= budget; ++count) {
    budget -= requests[count].tokens;
  }
  return requests.first(std::max<size_t>(count, 1));
}

absl::StatusOr<std::vector<std::vector<Value>>> RunPacked(const Program& program,
                                                          std::span<PackedRequest> requests,
                                                          std::span<const bool> wanted,
                                                          const RunEnvironment& environment,
                                                          Profile* profile) {
  const bool split_requests =
      profile == nullptr && SplitsByRequest(requests, environment.parallel.workers());
  Serial alone([&environment] { return environment.control.Interrupted(); });
  const RunEnvironment one_thread = {alone, environment.control};
  Program::Lease lease(program, split_requests ? one_thread : environment, wanted);

  const size_t slots = requests.size() * program.graph().values.size();
  ASSIGN_OR_RETURN(const Reservation reservation, Reservation::Make(slots * sizeof(Value)));
  std::vector<Member> members;
  members.reserve(requests.size());
  for (const PackedRequest& request : requests) {
    ASSIGN_OR_RETURN(std::shared_ptr<const Plan> plan, lease.PackedPlan(request.inputs));
    members.emplace_back(program.graph(), std::move(plan));
  }
  return PackedRun(program, std::move(members), split_requests, environment, profile)
      .Run(requests, lease.frame());
}

}  // namespace onnxd
