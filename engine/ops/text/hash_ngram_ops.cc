// com.microsoft's operators on words and token ids: MurmurHash3 and NGramRepeatBlock.
#include <bit>
#include <cstring>

#include "engine/base/work_meter.h"
#include "engine/ops/common/input_shapes.h"
#include "engine/ops/common/input_types.h"
#include "engine/ops/common/numbers.h"
#include "engine/ops/common/operands.h"

namespace onnxd {
namespace {

using enum DType;

// Austin Appleby's MurmurHash3_x86_32.
uint32_t Murmur3(std::string_view bytes, uint32_t seed) {
  uint32_t hash = seed;
  for (size_t at = 0; at < bytes.size(); at += 4) {
    const size_t count = std::min<size_t>(4, bytes.size() - at);
    uint32_t word = 0;
    std::memcpy(&word, bytes.data() + at, count);
    hash ^= std::rotl(word * 0xcc9e2d51, 15) * 0x1b873593;
    if (count == 4) hash = std::rotl(hash, 13) * 5 + 0xe6546b64;
  }
  hash ^= static_cast<uint32_t>(bytes.size());
  hash = (hash ^ hash >> 16) * 0x85ebca6b;
  hash = (hash ^ hash >> 13) * 0xc2b2ae35;
  return hash ^ hash >> 16;
}

// Hashes the characters of each string, or the little-endian bytes of each number.
class MurmurHash3 final : public Operator {
 public:
  // The types are checked here rather than in the registration, since the importer would upcast
  // narrower numbers to these, and that changes their hashes.
  static constexpr DTypeSet kTypes = {kInt32,   kUint32,  kInt64, kUint64,
                                      kFloat32, kFloat64, kString};

  explicit MurmurHash3(NodeReader& node)
      : seed_(static_cast<uint32_t>(node.Int("seed", 0))), positive_(node.Int("positive", 1) == 1) {
    node.Refuse(CheckInputType(node, 0, "X", kTypes));
  }

  DType OutputType(const NodeInfo& /*node*/, int /*output*/) const override {
    return positive_ ? kUint32 : kInt32;
  }

  absl::Status Infer(InferContext& ctx) const override {
    ctx.set_output_shape(0, ctx.input(0).shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& /*ctx*/) const override {
    return [this](RunContext& run) {
      const Tensor& x = run.input_tensor(0);
      const int64_t width = ElementSize(x.dtype());
      for (int64_t i = 0; i < x.size(); ++i) {
        const std::string_view key = x.dtype() == kString
                                         ? std::string_view(x.data<std::string>()[i])
                                         : std::string_view(x.data<char>() + i * width, width);
        run.output<uint32_t>(0)[i] = Murmur3(key, seed_);
      }
      return absl::OkStatus();
    };
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    return ctx.SoleBatchAxis(0);
  }

 private:
  uint32_t seed_;
  bool positive_;
};

// Sets to minus infinity the score of each token that would repeat an n-gram of input_ids.
class NGramRepeatBlock final : public Operator {
 public:
  explicit NGramRepeatBlock(NodeReader& node) : size_(node.Int("ngram_size")) {
    if (size_ < 1) node.Refuse(Invalid("ngram_size must be positive, but is %d", size_));
  }

  DType OutputType(const NodeInfo& /*node*/, int /*output*/) const override { return kFloat32; }

  absl::Status Infer(InferContext& ctx) const override {
    RETURN_IF_ERROR(CheckInputType(ctx, 0, "input_ids", {kInt64}));
    RETURN_IF_ERROR(CheckRank(ctx.input(0), "input_ids", 2, 2));
    RETURN_IF_ERROR(CheckInputShape(ctx, 1, "scores", Shape{ctx.input(0).dim(0), kUnknown}));
    ctx.set_output_shape(0, ctx.input(1).shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& /*ctx*/) const override {
    return [this](RunContext& run) { return Run(run); };
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    return ctx.batch_axis(0) == 0 && ctx.batch_axis(1) == 0 ? std::optional(0) : std::nullopt;
  }

 private:
  absl::Status Run(RunContext& run) const {
    const Tensor& scores = run.input_tensor(1);
    const int64_t length = run.input_tensor(0).dim(1);
    const int64_t vocabulary = scores.dim(1);
    float* out = run.output<float>(0);
    std::ranges::copy(scores.values<float>(), out);
    WorkMeter meter(run.parallel());
    for (int64_t sample = 0; sample < scores.dim(0); ++sample) {
      const Dims ids = run.input_tensor(0).values<int64_t>().subspan(sample * length, length);
      for (int64_t start = 0; start <= length - size_; ++start) {
        if (meter.ShouldStop(size_)) return run.CheckInterrupt();
        if (!std::ranges::equal(ids.subspan(start, size_ - 1), ids.last(size_ - 1))) continue;
        const int64_t token = ids[start + size_ - 1];
        if (token < 0 || token >= vocabulary) {
          return Invalid("token id %d is outside [0, %d]", token, vocabulary - 1);
        }
        out[sample * vocabulary + token] = kBottom<float>;
      }
    }
    return absl::OkStatus();
  }

  int64_t size_;
};

}  // namespace

void RegisterHashNgramOps(OperatorRegistry& ops) {
  ops.Add({.name = "MurmurHash3",
           .domain = kMicrosoftDomain,
           .versions = {1},
           .make = FromNode<MurmurHash3>,
           .note = "Only strings, and numbers of 32 or 64 bits."});
  ops.Add({.name = "NGramRepeatBlock",
           .domain = kMicrosoftDomain,
           .versions = {1},
           .types = {kFloat32},
           .typed_input = 1,
           .min_inputs = 2,
           .max_inputs = 2,
           .make = FromNode<NGramRepeatBlock>});
}

}  // namespace onnxd
