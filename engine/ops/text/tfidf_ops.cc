// TfIdfVectorizer.
#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "engine/base/work_meter.h"
#include "engine/ops/common/operands.h"

namespace onnxd {
namespace {

// The n-grams to count, as a trie whose edges are tokens. A string's token is its index among the
// pool's distinct strings.
class NgramTrie {
 public:
  static constexpr int64_t kRoot = 0;
  static constexpr int64_t kNone = -1;

  // Returns false if the n-gram is already in the trie.
  bool Add(Dims tokens, int64_t gram) {
    int64_t node = kRoot;
    for (const int64_t token : tokens) {
      const auto [edge, is_new] = edges_.try_emplace({node, token}, std::ssize(grams_));
      if (is_new) grams_.push_back(kNone);
      node = edge->second;
    }
    return std::exchange(grams_[node], gram) == kNone;
  }

  int64_t Follow(int64_t node, int64_t token) const {
    const auto edge = edges_.find({node, token});
    return edge == edges_.end() ? kNone : edge->second;
  }

  // kNone for a node that only leads to longer n-grams.
  int64_t gram(int64_t node) const { return grams_[node]; }

 private:
  absl::flat_hash_map<std::pair<int64_t, int64_t>, int64_t> edges_;
  std::vector<int64_t> grams_ = {kNone};
};

class TfIdfVectorizer final : public Operator {
 public:
  explicit TfIdfVectorizer(NodeReader& node)
      : mode_(node.Choice<Mode>(
            "mode", {{"TF", Mode::kCount}, {"IDF", Mode::kWeight}, {"TFIDF", Mode::kBoth}})),
        min_length_(node.Int("min_gram_length")),
        max_length_(node.Int("max_gram_length")),
        max_skips_(node.Int("max_skip_count")),
        weights_(node.Floats("weights")),
        gram_columns_(node.Ints("ngram_indexes")) {
    if (min_length_ < 1 || max_length_ < min_length_) {
      node.Refuse(Invalid("min_gram_length and max_gram_length must rise from 1, but are %d and %d",
                          min_length_, max_length_));
    }
    if (max_skips_ < 0)
      node.Refuse(Invalid("max_skip_count must not be negative, but is %d", max_skips_));
    std::vector<int64_t> pool = node.Ints("pool_int64s");
    const std::vector<std::string> strings = node.Strings("pool_strings");
    if (pool.empty() == strings.empty()) {
      node.Refuse(Invalid(
          "exactly one of the attributes \"pool_int64s\" and \"pool_strings\" must be given"));
    }
    for (const std::string& text : strings) {
      pool.push_back(tokens_.try_emplace(text, std::ssize(tokens_)).first->second);
    }
    node.Refuse(AddGrams(pool, node.Ints("ngram_counts")));
    if (weights_.empty() || mode_ == Mode::kCount) weights_.assign(gram_columns_.size(), 1);
    if (weights_.size() != gram_columns_.size()) {
      node.Refuse(Invalid("weights must be as many as the %d ngram_indexes, but are %d",
                          gram_columns_.size(), weights_.size()));
    }
  }

  DType OutputType(const NodeInfo& /*node*/, int /*output*/) const override {
    return DType::kFloat32;
  }

  absl::Status Infer(InferContext& ctx) const override {
    const ValueInfo& input = ctx.input(0);
    RETURN_IF_ERROR(CheckRank(input, "the input", 0, 2));
    if ((input.dtype == DType::kString) == tokens_.empty()) {
      return Invalid("the input must hold %s, as the pool does, but is %v",
                     tokens_.empty() ? "integers" : "strings", input.dtype);
    }
    ctx.set_output_shape(0, input.rank() == 2 ? Shape{input.dim(0), columns_} : Shape{columns_});
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const int64_t length = ctx.input(0).rank() == 0 ? 1 : ctx.input(0).dim(-1);
    Kernel kernel = [this, length](RunContext& run) {
      auto* tokens = run.scratch<int64_t>();
      WorkMeter meter(run.parallel());
      for (int64_t row = 0; row < run.output_tensor(0).size() / columns_; ++row) {
        for (int64_t i = 0; i < length; ++i)
          tokens[i] = TokenAt(run.input_tensor(0), row * length + i);
        if (!Count(Dims(tokens, length), meter, run.output<float>(0) + row * columns_)) {
          return run.CheckInterrupt();
        }
      }
      return absl::OkStatus();
    };
    kernel.scratch_bytes = length * int64_t{sizeof(int64_t)};
    return kernel;
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    return BatchAxisOtherThan(ctx, -1);
  }

 private:
  enum class Mode : uint8_t { kCount, kWeight, kBoth };

  // The n-grams of length i + 1 start at `starts[i]` in the pool.
  absl::Status AddGrams(Dims pool, Dims starts) {
    size_t grams = 0;
    for (int64_t length = 1; length <= std::ssize(starts); ++length) {
      const int64_t begin = starts[length - 1];
      const int64_t end = length < std::ssize(starts) ? starts[length] : std::ssize(pool);
      if (begin < 0 || end < begin || end > std::ssize(pool) || (end - begin) % length != 0) {
        return Invalid(
            "ngram_counts must cut the pool's %d items into whole n-grams, but gives the %d-grams "
            "items %d to %d",
            pool.size(), length, begin, end);
      }
      for (int64_t at = begin; at < end; at += length, ++grams) {
        if (grams == gram_columns_.size()) {
          return Invalid("ngram_indexes must hold a column for each n-gram, but holds only %d",
                         grams);
        }
        if (!trie_.Add(pool.subspan(at, length), grams)) {
          return Invalid("the pool must hold each n-gram once, but repeats one at item %d", at);
        }
      }
    }

    for (const int64_t column : gram_columns_) {
      if (column < 0 || column >= kMaxElements) {
        return Invalid("ngram_indexes must be from 0 to %d, but holds %d", kMaxElements - 1,
                       column);
      }
      columns_ = std::max(columns_, column + 1);
    }
    return absl::OkStatus();
  }

  int64_t TokenAt(const Tensor& input, int64_t i) const {
    if (tokens_.empty()) return input.IntAt(i);
    const auto known = tokens_.find(input.data<std::string>()[i]);
    return known == tokens_.end() ? NgramTrie::kNone : known->second;
  }

  // Returns false if the run was interrupted.
  bool Count(Dims tokens, WorkMeter& meter, float* counts) const {
    std::fill_n(counts, columns_, 0.0f);
    const int64_t size = std::ssize(tokens);
    for (int64_t skips = 0; skips <= max_skips_ && skips < size; ++skips) {
      // Skips change nothing for single tokens, which count once.
      const int64_t shortest = std::max<int64_t>(min_length_, skips == 0 ? 1 : 2);
      for (int64_t first = 0; first < size; ++first) {
        int64_t node = NgramTrie::kRoot;
        for (int64_t at = first, length = 1; at < size && length <= max_length_;
             at += skips + 1, ++length) {
          if (meter.ShouldStop(1)) return false;
          node = trie_.Follow(node, tokens[at]);
          if (node == NgramTrie::kNone) break;
          const int64_t gram = trie_.gram(node);
          if (length < shortest || gram == NgramTrie::kNone) continue;
          float& count = counts[gram_columns_[gram]];
          count = weights_[gram] + (mode_ == Mode::kWeight ? 0 : count);
        }
      }
    }
    return true;
  }

  Mode mode_;
  int64_t min_length_;
  int64_t max_length_;
  int64_t max_skips_;
  std::vector<float> weights_;
  std::vector<int64_t> gram_columns_;
  absl::flat_hash_map<std::string, int64_t> tokens_;
  NgramTrie trie_;
  int64_t columns_ = 0;
};

}  // namespace

void RegisterTfidfOps(OperatorRegistry& ops) {
  ops.Add({.name = "TfIdfVectorizer", .versions = {9}, .make = FromNode<TfIdfVectorizer>});
}

}  // namespace onnxd
