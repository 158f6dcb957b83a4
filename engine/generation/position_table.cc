#include "engine/generation/position_table.h"

#include "engine/generation/graph_tools.h"
#include "engine/ops/common/operands.h"

namespace onnxd {
namespace {

constexpr int64_t kMaxKeptBytes = 16 << 20;
// A key whose bias is at most this value gets no weight whatever its score, so it can be skipped.
constexpr float kHidingBias = -1e30f;

int64_t BytesOf(const PositionRow& row) {
  int64_t bytes = row.reservation.bytes();
  for (const Tensor& bias : row.biases) bytes += bias.byte_size();
  return bytes;
}

// All of a recipe's terms as one bias of [1 or heads, keys].
absl::StatusOr<Tensor> CombineTerms(const MaskRecipe& recipe, std::span<const Value> values,
                                    int64_t keys) {
  const auto columns_of = [](const Tensor& term) { return term.rank() > 0 ? term.dim(-1) : 1; };
  int64_t rows = 1;
  for (const MaskTerm& term : recipe.terms) {
    const Tensor& tensor = values[term.value].tensor();
    const int64_t columns = columns_of(tensor);
    if ((columns != 1 && columns != keys) ||
        (tensor.size() != columns && tensor.size() != recipe.heads * columns)) {
      return Invalid("a mask of %s does not fit %d keys", tensor.TypeString(), keys);
    }
    rows = std::max(rows, tensor.size() / columns);
  }
  ASSIGN_OR_RETURN(Tensor bias, Tensor::Zeros(DType::kFloat32, Shape{rows, keys}));
  for (const MaskTerm& term : recipe.terms) {
    ASSIGN_OR_RETURN(const Tensor numbers, Converted(values[term.value].tensor(), DType::kFloat32));
    const int64_t columns = columns_of(numbers);
    for (int64_t row = 0; row < rows; ++row) {
      const float* from = numbers.data<float>() + (numbers.size() > columns ? row * columns : 0);
      float* to = bias.mutable_data<float>() + row * keys;
      for (int64_t key = 0; key < keys; ++key) {
        const float number = from[columns > 1 ? key : 0];
        if (!term.fills_when) {
          to[key] += number;
        } else if ((number != 0) == *term.fills_when) {
          to[key] = term.fill;
        }
      }
    }
  }
  return bias;
}

// Most masks only hide the keys before a window, or nothing at all, and so need no bias.
KeyMask Summarize(const Tensor& bias) {
  const int64_t keys = bias.dim(1);
  const auto row = [&](int64_t i) { return bias.values<float>().subspan(i * keys, keys); };
  int64_t first = keys;
  for (int64_t i = 0; i < bias.dim(0); ++i) {
    const auto visible = std::ranges::find_if_not(row(i), [](float x) { return x <= kHidingBias; });
    // If every key is hidden, they all count alike.
    first = std::min<int64_t>(first, (visible - row(i).begin()) % keys);
  }
  for (int64_t i = 0; i < bias.dim(0); ++i) {
    if (std::ranges::any_of(row(i).subspan(first), [](float x) { return x != 0; })) {
      return {first, bias.data<float>(), bias.dim(0) > 1 ? keys : 0};
    }
  }
  return {first};
}

}  // namespace

PositionTable::PositionTable(PositionGraph graph)
    : graph_(std::move(graph)),
      follows_source_(std::ranges::any_of(graph_.masks, &MaskRecipe::is_cross) ||
                      std::ranges::any_of(graph_.decoder.ports,
                                          [](const Port& port) {
                                            return port.role == PortRole::kSourceMask ||
                                                   port.role == PortRole::kSourceLength;
                                          })),
      reclaimable_(
          Reclaimable::Cost::kHigh, [this] { return HeldBytes(); }, [this](int64_t) { Clear(); }) {}

int64_t PositionTable::HeldBytes() const {
  const absl::MutexLock lock(mutex_);
  return bytes_;
}

void PositionTable::Clear() {
  const absl::MutexLock lock(mutex_);
  rows_.clear();
  bytes_ = 0;
}

PositionTable::Key PositionTable::KeyOf(const TokenPlace& token) const {
  return {token.position, follows_source_ ? token.source_length : 0};
}

absl::StatusOr<PositionTable::Rows> PositionTable::Find(std::span<const TokenPlace> tokens,
                                                        const RunEnvironment& environment) const {
  Rows rows(tokens.size());
  std::vector<size_t> missing;
  {
    const absl::MutexLock lock(mutex_);
    for (size_t i = 0; i < tokens.size(); ++i) {
      const auto found = rows_.find(KeyOf(tokens[i]));
      found != rows_.end() ? void(rows[i] = found->second) : missing.push_back(i);
    }
  }
  if (missing.empty()) return rows;
  std::vector<absl::Status> statuses(missing.size());
  environment.parallel.ForRanges(std::ssize(missing), 1, [&](int64_t begin, int64_t end, int) {
    for (int64_t i = begin; i < end; ++i) {
      auto row = Compute(tokens[missing[i]], environment.control);
      statuses[i] = row.status();
      if (!row.ok()) return;
      rows[missing[i]] = *std::move(row);
    }
  });
  RETURN_IF_ERROR(environment.control.Check());
  for (const absl::Status& status : statuses) RETURN_IF_ERROR(status);

  const absl::MutexLock lock(mutex_);
  for (const size_t i : missing) {
    if (bytes_ + BytesOf(*rows[i]) > kMaxKeptBytes) {
      rows_.clear();
      bytes_ = 0;
    }
    if (rows_.try_emplace(KeyOf(tokens[i]), rows[i]).second) bytes_ += BytesOf(*rows[i]);
  }
  return rows;
}

absl::StatusOr<std::shared_ptr<const PositionRow>> PositionTable::Compute(
    const TokenPlace& token, const RunControl& control) const {
  const DecoderGraph& decoder = graph_.decoder;
  std::vector<Value> inputs(decoder.ports.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    ASSIGN_OR_RETURN(inputs[i],
                     decoder.PositionalInput(i, {token.position, 1, token.source_length}));
  }
  Serial serial([&control] { return control.Interrupted(); });
  ASSIGN_OR_RETURN(const std::vector<Value> outputs,
                   EvaluateGraph(decoder.graph, inputs, {serial, control}));

  auto row = std::make_shared<PositionRow>();
  for (size_t i = 0; i < graph_.features.size(); ++i) {
    const Tensor& feature = outputs[i].tensor();
    const Dims expected = graph_.features[i].shape;
    if (feature.rank() > std::ssize(expected) || feature.size() != ElementCount(expected) ||
        !std::ranges::equal(feature.shape(), expected.last(feature.rank()))) {
      return Invalid("at position %d, a value of shape %s has become %s", token.position,
                     ShapeString(expected), feature.TypeString());
    }
    row->features.insert(row->features.end(), feature.data(), feature.data() + feature.byte_size());
  }
  for (const MaskRecipe& recipe : graph_.masks) {
    const int64_t keys = recipe.is_cross ? token.source_length : token.position + 1;
    ASSIGN_OR_RETURN(Tensor bias, CombineTerms(recipe, outputs, keys));
    if (row->masks.emplace_back(Summarize(bias)).bias) row->biases.push_back(std::move(bias));
  }
  ASSIGN_OR_RETURN(row->reservation,
                   Reservation::Make(2 * sizeof(PositionRow) + row->features.capacity() +
                                     row->masks.capacity() * sizeof(KeyMask)));
  return row;
}

}  // namespace onnxd
