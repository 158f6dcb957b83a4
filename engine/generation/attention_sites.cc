#include "engine/generation/attention_sites.h"

#include <cmath>

#include "engine/ops/normalization/softmax.h"
#include "engine/rewrite/queries.h"

namespace onnxd {
namespace {

using Origin = TokenStep::Origin;
using Site = std::optional<AttentionSite>;

// A Where or Max with a constant of at most this value is a mask: the softmax gives it no weight.
constexpr double kHighestFill = -1e4;
// Keeps the search linear in the graph.
constexpr int kMaxSteps = 32;

template <typename T>
T AttributeOr(const Node& node, std::string_view name, T fallback) {
  const T* found = FindAttribute<T>(node.attributes, name);
  return found != nullptr ? *found : fallback;
}

bool Reshapes(const Node& node) {
  return IsOp(node, "Reshape") || IsOp(node, "Unsqueeze") || IsOp(node, "Squeeze") ||
         IsOp(node, "Flatten");
}

Dims Leading(Dims shape) { return shape.first(shape.size() - 2); }

// Whether broadcasting `from` to `to` puts the copies of each head next to each other.
bool RepeatsInPlace(Dims from, Dims to) {
  bool has_repeated = false;
  for (size_t axis = 0; axis < to.size() && from.size() <= to.size(); ++axis) {
    const int64_t size = axis + from.size() < to.size() ? 1 : from[axis + from.size() - to.size()];
    if (size != 1 && (has_repeated || size != to[axis])) return false;
    has_repeated = has_repeated || size != to[axis];
  }
  return from.size() <= to.size();
}

// All the keys or values that an operand holds.
struct Cached {
  int entry = -1;
  // What a Concat appends. kNoValue for the encoder's.
  ValueId added = kNoValue;
  double scale = 1;
  bool transposed = false;
};

class Finder {
 public:
  Finder(TokenStep& step, std::span<const CacheEntry> entries)
      : step_(step), entries_(entries), graph_(step.decoder.graph) {
    const DecoderGraph& decoder = step.decoder;
    for (size_t i = 0; i < decoder.ports.size(); ++i) {
      if (decoder.ports[i].role != PortRole::kPast) continue;
      const CacheEntry& entry = entries[decoder.ports[i].entry];
      if (entry.shape.size() == 4 && entry.shape[0] == 1 && entry.axis == 2 &&
          IsFloat(entry.dtype)) {
        entry_of_past_[decoder.graph.inputs[i]] = decoder.ports[i].entry;
      }
    }
    for (size_t i = 0; i < decoder.presents.size(); ++i) {
      present_of_entry_[decoder.presents[i]] = Uncast(decoder.graph.outputs[1 + i]);
    }
  }

  absl::flat_hash_map<ValueId, AttentionSite> FindAll() const {
    absl::flat_hash_map<ValueId, AttentionSite> sites;
    for (int64_t i = 0; i < graph_.node_count(); ++i) {
      const Node& node = *graph_.node(i);
      if (node.outputs.empty() || node.outputs[0] == kNoValue ||
          !step_.HasFixedShape(node.outputs[0])) {
        continue;
      }
      Site site = IsOp(node, "MatMul")                              ? SpelledOut(node)
                  : IsOp(node, "com.microsoft.GroupQueryAttention") ? GroupQuery(node)
                  : IsOp(node, "com.microsoft.MultiHeadAttention")  ? MultiHead(node)
                  : IsOp(node, "Attention")                         ? Standard(node)
                                                                    : std::nullopt;
      if (site && Complete(*site, node.outputs[0])) sites[node.outputs[0]] = *std::move(site);
    }
    return sites;
  }

 private:
  bool IsContent(ValueId id) const {
    return id != kNoValue && step_.origins[id] == Origin::kContent;
  }

  // A node that changes at most the precision of its input 0, which is not lowered here.
  bool Passes(const Node& node) const {
    constexpr DTypeSet kFloats = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};
    return (IsOp(node, "Cast") || IsOp(node, "CastLike") || IsOp(node, "Identity")) &&
           kFloats.contains(graph_.info(node.inputs[0]).dtype) &&
           kFloats.contains(graph_.info(node.outputs[0]).dtype);
  }

  // Goes up through casts and, with `kept_axes`, through reshapes that keep so many last axes.
  ValueId Uncast(ValueId id, size_t kept_axes = 0) const {
    for (int step = 0; step < kMaxSteps; ++step) {
      const Node* node = graph_.Producer(id);
      if (node == nullptr ||
          !(Passes(*node) || (kept_axes > 0 && Reshapes(*node) && KeepsLast(*node, kept_axes)))) {
        break;
      }
      id = node->inputs[0];
    }
    return id;
  }

  bool KeepsLast(const Node& node, size_t axes) const {
    return step_.IsProbed(node.inputs[0]) && step_.IsProbed(node.outputs[0]) &&
           std::ranges::all_of(std::array{0, 1}, [&](int probe) {
             const Dims from = step_.shape(node.inputs[0], probe);
             const Dims to = step_.shape(node.outputs[0], probe);
             return from.size() >= axes && to.size() >= axes &&
                    std::ranges::equal(from.last(axes), to.last(axes));
           });
  }

  // The entry whose past input is `past`, and whose present output, if it grows, is `present`.
  std::optional<int> EntryOf(ValueId past, ValueId present) const {
    const auto found = entry_of_past_.find(Uncast(past));
    if (found == entry_of_past_.end()) return std::nullopt;
    const auto expected = present_of_entry_.find(found->second);
    const bool grows = expected != present_of_entry_.end();
    if (present != (grows ? expected->second : kNoValue)) return std::nullopt;
    return found->second;
  }

  std::optional<Cached> TraceCache(ValueId id) const {
    Cached cached;
    for (int step = 0; step < kMaxSteps && id != kNoValue; ++step) {
      id = Uncast(id, 2);
      const Node* node = graph_.Producer(id);
      if (node == nullptr || (IsOp(*node, "Concat") && node->inputs.size() == 2)) {
        const int64_t axis = node != nullptr ? AttributeOr<int64_t>(*node, "axis", 0) : 2;
        const std::optional<int> entry =
            node != nullptr ? EntryOf(node->inputs[0], id) : EntryOf(id, kNoValue);
        if (!entry || (axis != 2 && axis != -2)) return std::nullopt;
        cached.entry = *entry;
        cached.added = node != nullptr ? node->inputs[1] : kNoValue;
        return cached;
      }
      const int rank = static_cast<int>(step_.shape(id).size());
      if (const std::optional<Scaling> scaling = ScalingOf(graph_, node)) {
        cached.scale *= scaling->factor;
        id = scaling->operand;
        continue;
      }
      const bool transposes = rank >= 2 && PermutationOf(graph_, node) == SwappingLastTwo(rank);
      const bool repeats =
          (IsOp(*node, "Expand") || IsOp(*node, "Tile")) && KeepsLast(*node, 2) &&
          RepeatsInPlace(Leading(step_.shape(node->inputs[0])), Leading(step_.shape(id)));
      if (!transposes && !repeats) break;
      cached.transposed ^= transposes;
      id = node->inputs[0];
    }
    return std::nullopt;
  }

  // Whether a MatMul gives each row of its input 0 the head of input 1 that it would have in order.
  bool MultipliesHeadsInOrder(const Node& matmul) const {
    for (const ValueId id : {matmul.inputs[0], matmul.inputs[1], matmul.outputs[0]}) {
      if (!step_.IsProbed(id) || step_.shape(id).size() < 2) return false;
    }
    const Dims heads = Leading(step_.shape(matmul.outputs[0]));
    return ElementCount(Leading(step_.shape(matmul.inputs[0]))) == ElementCount(heads) &&
           RepeatsInPlace(Leading(step_.shape(matmul.inputs[1])), heads);
  }

  // The scores before the softmax that gave `weights`, or kNoValue.
  ValueId BeforeSoftmax(ValueId weights) const {
    weights = Uncast(weights, 1);
    // PyTorch's scaled_dot_product_attention gives zeros for a query that sees no key.
    if (const Node* guard = graph_.Producer(weights, "Where")) {
      const Node* test = graph_.Producer(guard->inputs[0], "IsNaN");
      weights = Uncast(guard->inputs[2]);
      if (!test || Uncast(test->inputs[0]) != weights || graph_.Scalar(guard->inputs[1]) != 0) {
        return kNoValue;
      }
    }
    const Node* node = graph_.Producer(weights, "Softmax");
    const Softmax* softmax = node != nullptr ? node->As<Softmax>() : nullptr;
    const bool fits =
        softmax && softmax->IsOverLastAxis(static_cast<int>(step_.shape(weights).size()));
    return fits ? node->inputs[0] : kNoValue;
  }

  // If the node masks scores, adds that to the site and returns them as they were. Else kNoValue.
  ValueId Unmask(const Node& node, AttentionSite& site) const {
    const bool selects = IsOp(node, "Where");
    if (node.inputs.size() != (selects ? 3 : 2)) return kNoValue;
    const size_t scores =
        IsContent(node.inputs.back()) ? node.inputs.size() - 1 : node.inputs.size() - 2;
    const ValueId other = node.inputs[selects ? 3 - scores : 1 - scores];
    const double number = graph_.Scalar(other).value_or(0);
    if (step_.size(node.inputs[scores]) != step_.size(node.outputs[0])) return kNoValue;
    if (IsOp(node, "Add")) {
      site.masks.insert(site.masks.begin(), {other});
    } else if (selects && number <= kHighestFill) {
      site.masks.insert(site.masks.begin(),
                        {node.inputs[0], scores == 2, static_cast<float>(number)});
    } else if (!IsOp(node, "Max") || !(number <= kHighestFill)) {
      // The Max, with which some models keep a masked score from overflowing, changes no weight.
      return kNoValue;
    }
    return node.inputs[scores];
  }

  // Goes up from the softmax through masks, a cap and scales, to the MatMul that gave the scores.
  const Node* TraceScores(ValueId id, AttentionSite& site) const {
    simd::PagedAttentionArgs& args = site.options.args;
    for (int step = 0; step < kMaxSteps && id != kNoValue; ++step) {
      const Node* node = graph_.Producer(Uncast(id, 1));
      if (node == nullptr || IsOp(*node, "MatMul")) return node;
      if (const std::optional<Scaling> scaling = ScalingOf(graph_, node)) {
        args.scale *= scaling->factor;
        id = scaling->operand;
      } else if (IsOp(*node, "Tanh") && args.softcap == 0 && args.scale > 0) {
        args.softcap = std::exchange(args.scale, 1);
        id = node->inputs[0];
      } else {
        id = args.scale == 1 && args.softcap == 0 ? Unmask(*node, site) : kNoValue;
      }
    }
    return nullptr;
  }

  // `keys` and `values` hold all the tokens.
  bool ReadCaches(ValueId keys, bool transposed, ValueId values, AttentionSite& site) const {
    const std::optional<Cached> key = TraceCache(keys);
    const std::optional<Cached> value = TraceCache(values);
    if (!key || !value || key->transposed != transposed || value->transposed || value->scale != 1 ||
        (key->added == kNoValue) != (value->added == kNoValue)) {
      return false;
    }
    site.options.args.scale *= static_cast<float>(key->scale);
    site.key = key->added;
    site.value = value->added;
    site.key_entry = key->entry;
    site.value_entry = value->entry;
    return true;
  }

  Site SpelledOut(const Node& weighing) const {
    AttentionSite site;
    const Node* scoring = TraceScores(BeforeSoftmax(weighing.inputs[0]), site);
    if (scoring == nullptr || !MultipliesHeadsInOrder(*scoring) ||
        !MultipliesHeadsInOrder(weighing) ||
        !ReadCaches(scoring->inputs[1], true, weighing.inputs[1], site)) {
      return std::nullopt;
    }
    site.query = scoring->inputs[0];
    if (const auto scaling = ScalingOf(graph_, graph_.Producer(Uncast(site.query)))) {
      site.options.args.scale *= scaling->factor;
      site.query = scaling->operand;
    }
    return site;
  }

  // For an operator whose inputs 0 to 2 are the query, the key and the value. It appends the last
  // two to its inputs from `past` on, or else they hold all the tokens.
  Site FromOperator(const Node& node, size_t past, size_t mask) const {
    AttentionSite site = {
        .query = node.inputs[0], .key = InputOf(node, 1), .value = InputOf(node, 2)};
    if (InputOf(node, past) != kNoValue) {
      if (node.outputs.size() < 3) return std::nullopt;
      site.key_entry = EntryOf(node.inputs[past], node.outputs[1]).value_or(-1);
      site.value_entry = EntryOf(InputOf(node, past + 1), node.outputs[2]).value_or(-1);
      if (site.key_entry < 0 || site.value_entry < 0 || !entries_[site.key_entry].grows ||
          !entries_[site.value_entry].grows) {
        return std::nullopt;
      }
    } else if (!ReadCaches(site.key, false, site.value, site) ||
               step_.shape(node.inputs[1]).size() != 4 || step_.shape(node.inputs[2]).size() != 4) {
      return std::nullopt;
    }
    simd::PagedAttentionArgs& args = site.options.args;
    const float scale = AttributeOr(node, "scale", 0.0f);
    const auto size = static_cast<float>(entries_[site.key_entry].shape.back());
    args.softcap = std::max(AttributeOr(node, "softcap", 0.0f), 0.0f);
    args.scale *=
        (scale != 0 ? scale : 1 / std::sqrt(size)) / (args.softcap > 0 ? args.softcap : 1);
    if (const ValueId id = InputOf(node, mask); graph_.info(id).dtype == DType::kBool) {
      site.masks.push_back({id, false, -std::numeric_limits<float>::infinity()});
    } else if (id != kNoValue) {
      site.masks.push_back({id});
    }
    return site;
  }

  Site Standard(const Node& node) const {
    constexpr size_t kMask = 3, kPast = 4, kLengths = 6;
    // Without a past, the operator takes the token for the first, and a mask that is too short
    // hides the other keys.
    const bool is_placed = InputOf(node, kPast) != kNoValue;
    const int64_t left = AttributeOr<int64_t>(node, "left_window_size", -1);
    const ValueId mask = InputOf(node, kMask);
    if (InputOf(node, kLengths) != kNoValue || AttributeOr(node, "scale", 1.0f) == 0 ||
        (mask != kNoValue && (step_.shape(mask).empty() || step_.shape(mask).back() == 1)) ||
        (!is_placed && (AttributeOr<int64_t>(node, "is_causal", 0) != 0 || left >= 0 ||
                        AttributeOr<int64_t>(node, "right_window_size", -1) >= 0))) {
      return std::nullopt;
    }
    Site site = FromOperator(node, kPast, kMask);
    if (site && left >= 0) site->options.window = std::min(left, kMaxElements) + 1;
    return site;
  }

  Site MultiHead(const Node& node) const {
    constexpr size_t kBias = 3, kPadding = 4, kMask = 5, kPast = 6, kPastLength = 8;
    if (InputOf(node, 2) == kNoValue || InputOf(node, kBias) != kNoValue ||
        InputOf(node, kPadding) != kNoValue || InputOf(node, kPastLength) != kNoValue ||
        (InputOf(node, kPast) == kNoValue &&
         AttributeOr<int64_t>(node, "unidirectional", 0) != 0)) {
      return std::nullopt;
    }
    return FromOperator(node, kPast, kMask);
  }

  // Whether an input holds the position plus `offset`.
  bool FollowsPosition(ValueId id, int64_t offset) const {
    return std::ranges::all_of(std::array{0, 1}, [&](int probe) {
      const Tensor& content = step_.probes[probe][id].constant;
      return content.size() == 1 && content.IntAt(0) == step_.lengths[probe].past + offset;
    });
  }

  Site GroupQuery(const Node& node) const {
    constexpr size_t kPast = 3, kLastPosition = 5, kLength = 6, kCosines = 7, kPositions = 9,
                     kMask = 10, kSinks = 11, kKeyScale = 12, kNorms = 14, kValidQueries = 16;
    const int64_t window = AttributeOr<int64_t>(node, "local_window_size", -1);
    if (InputOf(node, kPast) == kNoValue || AttributeOr<int64_t>(node, "causal", 1) == 0 ||
        AttributeOr<int64_t>(node, "sliding_window_cache", 0) != 0 || window == 0 ||
        InputOf(node, kKeyScale) != kNoValue || InputOf(node, kValidQueries) != kNoValue ||
        !FollowsPosition(node.inputs[kLastPosition], 0) ||
        !FollowsPosition(node.inputs[kLength], 1)) {
      return std::nullopt;
    }
    Site site = FromOperator(node, kPast, kMask);
    if (!site) return std::nullopt;
    CachedAttention::Options& options = site->options;
    options.packed = site->key == kNoValue;
    if (options.packed) site->key = site->value = site->query;
    options.window = std::clamp<int64_t>(window, 0, kMaxElements);
    if (AttributeOr<int64_t>(node, "do_rotary", 0) != 0) {
      site->cosines = node.inputs[kCosines];
      site->sines = node.inputs[kCosines + 1];
      site->rotary_position = InputOf(node, kPositions);
      if (!step_.IsProbed(site->cosines) || IsContent(site->cosines) || IsContent(site->sines) ||
          IsContent(site->rotary_position)) {
        return std::nullopt;
      }
      options.args.pairs = step_.shape(site->cosines).back();
      options.args.interleaved = AttributeOr<int64_t>(node, "rotary_interleaved", 0) != 0;
    }
    site->sinks = InputOf(node, kSinks);
    site->smooth_softmax = AttributeOr<int64_t>(node, "smooth_softmax", 0) == 1;
    site->query_norm = InputOf(node, kNorms);
    site->key_norm = InputOf(node, kNorms + 1);
    const float epsilon = AttributeOr(node, "qk_norm_epsilon", 1e-6f);
    options.args.query_norm.epsilon = AttributeOr(node, "q_norm_epsilon", epsilon);
    options.args.key_norm.epsilon = AttributeOr(node, "k_norm_epsilon", epsilon);
    return site;
  }

  // Fills in the sizes, and checks the operands against them.
  bool Complete(AttentionSite& site, ValueId output) const {
    const Shape& keys = entries_[site.key_entry].shape;
    const Shape& values = entries_[site.value_entry].shape;
    simd::PagedAttentionArgs& args = site.options.args;
    args.cache = {.heads = keys[1], .key_size = keys[3], .value_size = values[3]};
    const int64_t heads = args.query_heads = step_.size(output) / values[3];
    const auto holds = [&](ValueId id, int64_t size) {
      const int64_t packed = (heads + keys[1]) * keys[3] + keys[1] * values[3];
      return step_.HasFixedShape(id) && step_.size(id) == (site.options.packed ? packed : size);
    };
    const auto fits = [&](const MaskTerm& mask) {
      const Shape& shape = step_.shape(mask.value);
      const int64_t rows = shape.empty() ? 1 : ElementCount(Dims(shape).first(shape.size() - 1));
      return !IsContent(mask.value) && step_.IsProbed(mask.value) && (rows == 1 || rows == heads);
    };
    return values[1] == keys[1] && heads > 0 && heads % keys[1] == 0 && std::isnormal(args.scale) &&
           holds(site.query, heads * keys[3]) && std::ranges::all_of(site.masks, fits) &&
           (site.is_cross() ||
            (holds(site.key, keys[1] * keys[3]) && holds(site.value, keys[1] * values[3])));
  }

  const TokenStep& step_;
  std::span<const CacheEntry> entries_;
  const GraphEditor graph_;
  absl::flat_hash_map<ValueId, int> entry_of_past_;
  absl::flat_hash_map<int, ValueId> present_of_entry_;
};

}  // namespace

absl::flat_hash_map<ValueId, AttentionSite> FindAttention(TokenStep& step,
                                                          std::span<const CacheEntry> entries) {
  return Finder(step, entries).FindAll();
}

}  // namespace onnxd
