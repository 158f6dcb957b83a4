#include "engine/import/compared_values.h"

#include <algorithm>
#include <array>
#include <optional>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "engine/import/file/model_file.h"
#include "engine/import/value_protos.h"
#include "onnx/onnx_pb.h"

namespace onnxd {
namespace {

constexpr size_t kMaxComparedValues = 64;

// The operators whose outputs hold the elements of their first input or, for Concat, of all.
constexpr std::array kMovingOperators = {"ArrayFeatureExtractor",
                                         "Cast",
                                         "Concat",
                                         "Flatten",
                                         "Gather",
                                         "Identity",
                                         "Reshape",
                                         "Slice",
                                         "Split",
                                         "Squeeze",
                                         "Transpose",
                                         "Unsqueeze"};

// The value of an integer or string tensor that has one element.
std::optional<std::string> SoleValue(const onnx::TensorProto& proto) {
  constexpr size_t kMaxProtoBytes = 1024;
  const bool is_single = std::ranges::all_of(proto.dims(), [](int64_t size) { return size == 1; });
  if (!is_single || proto.ByteSizeLong() > kMaxProtoBytes) return std::nullopt;
  const absl::StatusOr<NamedValue> parsed = ParseTensorProto(proto.SerializeAsString());
  if (!parsed.ok() || parsed->value.tensor().size() != 1) return std::nullopt;
  const Tensor& tensor = parsed->value.tensor();
  if (tensor.dtype() == DType::kString) return *tensor.data<std::string>();
  return IsInteger(tensor.dtype()) ? std::optional(absl::StrCat(tensor.IntAt(0))) : std::nullopt;
}

// The first value of an attribute that holds integers, strings or a tensor of one element.
std::optional<std::string> FirstValue(const onnx::AttributeProto& attribute) {
  if (attribute.has_t()) return SoleValue(attribute.t());
  if (attribute.has_i()) return absl::StrCat(attribute.i());
  if (attribute.ints_size() > 0) return absl::StrCat(attribute.ints(0));
  if (attribute.strings_size() > 0) return attribute.strings(0);
  return std::nullopt;
}

class ComparisonFinder {
 public:
  std::map<std::string, ComparedValues> Find(const onnx::GraphProto& graph) && {
    for (const onnx::ValueInfoProto& input : graph.input()) {
      origins_[input.name()] = {&found_[input.name()]};
    }
    Walk(graph);
    return std::move(found_);
  }

 private:
  // Protobuf's parser bounds the depth of subgraphs.
  void Walk(const onnx::GraphProto& graph) {
    for (const onnx::TensorProto& initializer : graph.initializer()) {
      constants_[initializer.name()] = SoleValue(initializer);
    }
    for (const onnx::NodeProto& node : graph.node()) {
      for (const onnx::AttributeProto& attribute : node.attribute()) {
        const std::string& name = attribute.name();
        if (attribute.has_g()) Walk(attribute.g());
        if (node.op_type() == "Constant" && node.output_size() == 1) {
          constants_[node.output(0)] = FirstValue(attribute);
        } else if (node.input_size() > 0 &&
                   (name.starts_with("cats_") || name.starts_with("keys_"))) {
          Note(node.input(0), &ComparedValues::categories, FirstValue(attribute));
        }
      }
      if (node.op_type() == "Equal" && node.input_size() == 2) {
        Note(node.input(0), &ComparedValues::tested, constants_[node.input(1)]);
        Note(node.input(1), &ComparedValues::tested, constants_[node.input(0)]);
      } else if (std::ranges::count(kMovingOperators, node.op_type()) > 0) {
        Follow(node);
      }
    }
  }

  void Follow(const onnx::NodeProto& node) {
    std::vector<ComparedValues*> origins;
    for (const std::string& input : node.input()) {
      for (ComparedValues* origin : origins_[input]) {
        const bool is_new = std::ranges::count(origins, origin) == 0;
        if (is_new && origins.size() < kMaxComparedValues) origins.push_back(origin);
      }
      if (node.op_type() != "Concat") break;
    }
    for (const std::string& output : node.output()) origins_[output] = origins;
  }

  void Note(const std::string& name, std::vector<std::string> ComparedValues::* list,
            const std::optional<std::string>& value) {
    constexpr size_t kMaxValueBytes = 256;
    if (!value || value->size() > kMaxValueBytes) return;
    for (ComparedValues* origin : origins_[name]) {
      if ((origin->*list).size() < kMaxComparedValues) (origin->*list).push_back(*value);
    }
  }

  std::map<std::string, ComparedValues> found_;
  // For each value of the graph: the inputs whose elements it may hold.
  absl::flat_hash_map<std::string, std::vector<ComparedValues*>> origins_;
  absl::flat_hash_map<std::string, std::optional<std::string>> constants_;
};

}  // namespace

std::map<std::string, ComparedValues> ListComparedValues(const std::string& path) {
  onnx::ModelProto model;
  FindingLog log;
  FileSnapshot unrecorded;
  unrecorded.Discard();
  UnreadWeights unread;
  if (!ReadModel(path, unrecorded, model, log, &unread)) return {};
  return ComparisonFinder().Find(model.graph());
}

}  // namespace onnxd
