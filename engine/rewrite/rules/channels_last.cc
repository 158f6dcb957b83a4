// Each convolution becomes a channels-last one between two transpositions. The Transpose after the
// convolution is then pushed down through every operator that can work in either layout, until it
// meets its inverse or an operator that cannot.
#include <algorithm>
#include <array>

#include "absl/container/flat_hash_set.h"
#include "engine/ops/elementwise/elementwise.h"
#include "engine/ops/image/layout.h"
#include "engine/rewrite/queries.h"
#include "engine/rewrite/rewrite.h"
#include "engine/rewrite/rules/passes.h"

namespace onnxd {
namespace {

// The ranks of the nodes that need channels-last. A Transpose of another rank is left alone.
using Ranks = absl::flat_hash_set<int>;

void SetAttribute(Node& node, std::string_view name, const Attribute& value) {
  for (auto& [key, attribute] : node.attributes) {
    if (key == name) attribute = value;
  }
}

bool NeedsChannelsLast(Graph& graph, const Node& node) {
  const auto* op = node.As<ImageOperator>();
  return op != nullptr && op->NeedsChannelsLast(NodeOperands(node, graph.values).info());
}

// Moves one node, whose images all have one rank.
class Mover {
 public:
  Mover(const Match& match, GraphPatch& patch, Graph& graph, const OperatorRegistry& operators,
        int rank)
      : editor_(match.graph()),
        root_(match.root()),
        patch_(patch),
        graph_(graph),
        operators_(operators),
        rank_(rank),
        to_last_(ToChannelsLast(rank)),
        to_first_(ToChannelsFirst(rank)),
        node_(root_) {}

  ValueId Move() {
    if (const auto* image = root_.As<ImageOperator>()) return MoveImageOperator(*image);
    if (root_.As<Elementwise>()) return Gains(All) ? Finish(All) : kNoValue;
    if (IsOp(root_, "Concat")) return Gains(All) && MoveAxis() ? Finish(All) : kNoValue;
    if (SourceOf(root_.inputs[0]) == kNoValue) return kNoValue;
    if (IsOp(root_, "Transpose")) return MergeTranspose();
    if (IsOp(root_, "Shape")) return MoveShape();
    if (root_.domain.empty() && root_.op_type.starts_with("Reduce")) return MoveReduce();
    const bool has_one_axis =
        IsOp(root_, "Split") || (IsOp(root_, "Softmax") && root_.version >= 13);
    const bool moved = IsOp(root_, "Cast") || (has_one_axis && MoveAxis()) ||
                       (IsOp(root_, "Slice") && MoveSlice()) || (IsOp(root_, "Pad") && MovePad());
    return moved ? Finish(First) : kNoValue;
  }

 private:
  using IsImage = absl::FunctionRef<bool(int input)>;
  static bool All(int) { return true; }
  static bool First(int input) { return input == 0; }

  // The channels-last value that `value` is a transposition of, if there is one.
  ValueId SourceOf(ValueId value) const {
    const Node* producer = editor_.Producer(value);
    return PermutationOf(editor_, producer) == to_first_ ? producer->inputs[0] : kNoValue;
  }

  // Whether the elements lie in the same order in both layouts, so that transposing is free.
  bool HasOneLayout(const ValueInfo& info) const {
    const auto is_one = [](int64_t size) { return size == 1; };
    return std::ranges::count_if(info.shape, std::not_fn(is_one)) <= 1 ||
           (info.rank() == rank_ &&
            (info.dim(1) == 1 || std::all_of(info.shape.begin() + 2, info.shape.end(), is_one)));
  }

  // Whether moving the node removes at least as many Transpose nodes as it adds.
  bool Gains(IsImage is_image) const {
    bool any = false;
    int balance = 0;
    for (int i = 0; i < std::ssize(root_.inputs); ++i) {
      const ValueId input = root_.inputs[i];
      if (input == kNoValue || !is_image(i)) continue;
      const ValueInfo& info = editor_.info(input);
      if (!info.is_tensor() || !info.has_rank || info.rank() > rank_) return false;
      const bool has_source = SourceOf(input) != kNoValue;
      any = any || has_source;
      if (!info.constant && !HasOneLayout(info)) balance += has_source ? 1 : -1;
    }
    return any && balance >= 0;
  }

  ValueId InChannelsLast(ValueId value) {
    if (const ValueId source = SourceOf(value); source != kNoValue) return source;
    const ValueInfo& info = editor_.info(value);
    if (info.size() == 1) return value;
    if (info.rank() < rank_) {
      value = patch_.AddOnnx("Unsqueeze", {value, patch_.Ints(InOrder(rank_ - info.rank()))});
    }
    return patch_.Transposed(value, to_last_);
  }

  ValueIds AddMoved(IsImage is_image, size_t outputs = 1) {
    for (int i = 0; i < std::ssize(node_.inputs); ++i) {
      if (node_.inputs[i] != kNoValue && is_image(i))
        node_.inputs[i] = InChannelsLast(node_.inputs[i]);
    }
    return patch_.AddNode(std::move(node_), static_cast<int>(outputs));
  }

  ValueId Finish(IsImage is_image) {
    const ValueIds outputs = AddMoved(is_image, root_.outputs.size());
    for (size_t i = 1; i < outputs.size(); ++i) {
      patch_.Replace(root_.outputs[i], patch_.Transposed(outputs[i], to_first_));
    }
    return patch_.Transposed(outputs[0], to_first_);
  }

  ValueId MoveImageOperator(const ImageOperator& op) {
    const auto is_image = [&op](int input) { return op.IsImageInput(input); };
    if (!HasRankedInputs(editor_, root_)) return kNoValue;
    if (!NeedsChannelsLast(graph_, root_) && !Gains(is_image)) return kNoValue;
    for (int i = 0; i < std::ssize(root_.inputs); ++i) {
      const ValueId input = root_.inputs[i];
      if (input != kNoValue && is_image(i) && editor_.info(input).rank() != rank_) return kNoValue;
    }
    node_.op = op.InChannelsLast(NodeOperands(root_, graph_.values).info());
    if (node_.op == nullptr) return kNoValue;
    size_t count = root_.outputs.size();
    while (count > 1 && root_.outputs[count - 1] == kNoValue) --count;
    const ValueIds outputs = AddMoved(is_image, count);
    for (size_t i = 1; i < count; ++i) patch_.Replace(root_.outputs[i], outputs[i]);
    return patch_.Transposed(outputs[0], to_first_);
  }

  // Creates the operator again, in the node's version, after its attributes have changed.
  bool Remake() {
    node_.op = nullptr;
    const OperatorSpec* spec = operators_.Find(node_.domain, node_.op_type, node_.version);
    if (spec == nullptr) return true;  // A rewrite made it, and the patch makes the newest.
    const NodeOperands operands(root_, graph_.values);
    NodeReader reader(operands.info(), node_.version, node_.attributes);
    node_.op = spec->make(reader).value_or(nullptr);
    return node_.op != nullptr && reader.faults().empty();
  }

  std::optional<Shape> List(std::string_view name, size_t input) const {
    return ListOf(editor_, root_, name, input);
  }

  bool HasInput(size_t input) const { return InputOf(root_, input) != kNoValue; }

  bool SetList(std::string_view name, size_t input, Dims list) {
    if (FindAttribute<std::vector<int64_t>>(root_.attributes, name)) {
      SetAttribute(node_, name, std::vector(list.begin(), list.end()));
      return Remake();
    }
    if (input >= node_.inputs.size()) node_.inputs.resize(input + 1, kNoValue);
    node_.inputs[input] = patch_.Ints(list);
    return true;
  }

  int64_t Moved(int64_t axis) const { return to_first_[axis < 0 ? axis + rank_ : axis]; }

  bool SetAxes(size_t input, Shape axes) {
    const auto in_range = [this](int64_t axis) { return axis >= -rank_ && axis < rank_; };
    if (axes.empty() || !std::ranges::all_of(axes, in_range)) return false;
    for (int64_t& axis : axes) axis = Moved(axis);
    return SetList("axes", input, axes);
  }

  bool MoveAxis() {
    const auto* axis = FindAttribute<int64_t>(root_.attributes, "axis");
    if (axis == nullptr || *axis < -rank_ || *axis >= rank_) return false;
    SetAttribute(node_, "axis", Moved(*axis));
    return Remake();
  }

  bool MoveSlice() {
    if (const std::optional<Shape> axes = List("axes", 3)) return SetAxes(3, *axes);
    if (HasInput(3) || !HasInput(1) || !IsKnown(editor_.info(root_.inputs[1]).size())) return false;
    const int64_t count = editor_.info(root_.inputs[1]).size();
    return count <= rank_ && SetAxes(3, InOrder(static_cast<int>(count)));
  }

  bool MovePad() {
    if (HasInput(3)) return SetAxes(3, List("axes", 3).value_or(Shape()));
    const std::optional<Shape> pads = List("pads", 1);
    if (!pads || std::ssize(*pads) != 2 * rank_) return false;
    Shape moved;
    for (const int side : {0, rank_}) {
      for (const int64_t axis : to_last_) moved.push_back((*pads)[side + axis]);
    }
    return SetList("pads", 1, moved);
  }

  ValueId MoveReduce() {
    const Shape axes = List("axes", 1).value_or(Shape());
    if (!SetAxes(1, axes)) return kNoValue;
    if (editor_.info(root_.outputs[0]).rank() == rank_) return Finish(First);
    // The remaining axes keep their order, unless both the channel axis and a spatial axis remain.
    Shape reduced(rank_, 0);
    for (const int64_t axis : axes) reduced[Moved(axis)] = 1;
    const bool in_order = reduced.back() == 1 || AllAre(Dims(reduced).subspan(1, rank_ - 2), 1);
    return in_order ? AddMoved(First)[0] : kNoValue;
  }

  ValueId MoveShape() {
    const auto bound = [this](std::string_view name, int64_t fallback) {
      const auto* given = FindAttribute<int64_t>(root_.attributes, name);
      const int64_t at = given ? *given : fallback;
      return std::clamp<int64_t>(at < 0 ? at + rank_ : at, 0, rank_);
    };
    const int64_t start = bound("start", 0);
    const Dims axes = Dims(to_first_).subspan(start, std::max(bound("end", rank_), start) - start);
    const ValueId shape =
        patch_.AddOnnx("Shape", {SourceOf(root_.inputs[0])}, {{"start", int64_t{0}}});
    return patch_.AddOnnx("Gather", {shape, patch_.Ints(axes)}, {{"axis", int64_t{0}}});
  }

  ValueId MergeTranspose() {
    std::optional<Shape> merged = PermutationOf(editor_, &root_);
    if (!merged) return kNoValue;
    for (int64_t& axis : *merged) axis = Moved(axis);
    return patch_.Transposed(SourceOf(root_.inputs[0]), *merged);
  }

  const GraphEditor& editor_;
  const Node& root_;
  GraphPatch& patch_;
  Graph& graph_;
  const OperatorRegistry& operators_;
  int rank_;
  Shape to_last_;
  Shape to_first_;
  // The root node, as it will be after the move.
  Node node_;
};

// The rank of the node's images; 0 if this pass leaves the node alone.
int ImageRank(Graph& graph, const GraphEditor& editor, const Node& node, const Ranks& ranks) {
  if (node.inputs.empty() || !node.subgraphs.empty()) return 0;
  const auto is_transposed = [&](ValueId input) {
    return editor.Producer(input, "Transpose") != nullptr;
  };
  if (!NeedsChannelsLast(graph, node) && std::ranges::none_of(node.inputs, is_transposed)) return 0;
  const int rank = editor.info(node.As<Elementwise>() ? node.outputs[0] : node.inputs[0]).rank();
  return ranks.contains(rank) ? rank : 0;
}

// A channel shuffle splits the channel axis in two, swaps those axes, and joins them again.
Rewrite MoveShuffle() {
  const Capture source("source");
  const Capture image("image");
  const Capture split("split");
  const Capture swapped("swapped");
  const Pattern groups = Op("Reshape", Op("Transpose", source).Shared().As(image)).As(split);
  return {
      .name = "channels-last-shuffle",
      .pattern = Op("Reshape", Op("Transpose", groups).As(swapped)),
      .replace =
          [=](const Match& match, GraphPatch& patch) {
            const GraphEditor& graph = match.graph();
            const Shape x = match.info(image).shape;
            const Shape parts = match.info(split).shape;
            if (PermutationOf(graph, match.node(image)) != ToChannelsFirst(4) ||
                PermutationOf(graph, match.node(swapped)) != Shape{0, 2, 1, 3, 4} ||
                !SurelySame(match.info(image), graph.info(match.root().outputs[0])) ||
                parts.size() != 5 || parts[1] <= 0 || parts[2] <= 0 ||
                !SurelySame(
                    x, Shape{parts[0], MultiplySizes(parts[1], parts[2]), parts[3], parts[4]})) {
              return kNoValue;
            }
            ValueId y = patch.AddOnnx(
                "Reshape", {match[source], patch.Ints(Shape{0, 0, 0, parts[1], parts[2]})});
            y = patch.Transposed(y, Shape{0, 1, 2, 4, 3});
            y = patch.AddOnnx("Reshape", {y, patch.Ints(Shape{0, 0, 0, x[1]})});
            return patch.Transposed(y, ToChannelsFirst(4));
          },
  };
}

}  // namespace

void MoveChannelsLast(Graph& graph, const OperatorRegistry& operators) {
  Ranks ranks;
  for (const Node& node : graph.nodes) {
    const int rank = NeedsChannelsLast(graph, node) ? graph.values[node.inputs[0]].rank() : 0;
    if (rank >= 3) ranks.insert(rank);
  }
  if (ranks.empty()) return;
  const auto move = [&](const Match& match, GraphPatch& patch) {
    const int rank = ImageRank(graph, match.graph(), match.root(), ranks);
    return rank == 0 ? kNoValue : Mover(match, patch, graph, operators, rank).Move();
  };
  ApplyRewrites(graph, operators,
                {MoveShuffle(), {.name = "channels-last", .pattern = Op(""), .replace = move}});
  // Each reader of a value has added its own Transpose, or its own reordering of a shape, so merge
  // those. Other nodes cannot be compared, since their attributes do not show their layouts.
  constexpr std::array<std::string_view, 4> kAdded = {"Transpose", "Unsqueeze", "Shape", "Gather"};
  MergeCommonValues(graph, kAdded);
}

}  // namespace onnxd
