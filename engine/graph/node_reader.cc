#include "engine/graph/node_reader.h"

#include <array>

#include "absl/strings/str_join.h"
#include "engine/base/text.h"

namespace onnxd {
namespace {

// In the order of Attribute's alternatives.
constexpr std::array<std::string_view, std::variant_size_v<Attribute>> kFormNames = {
    "an int",         "a float",          "a string",          "a tensor",
    "a list of ints", "a list of floats", "a list of strings", "a type"};

template <typename T>
const T* Empty() {
  static const T* const empty = new T();
  return empty;
}

}  // namespace

NodeReader::NodeReader(const NodeInfo& node, int version, const Attributes& attributes,
                       SubgraphImporter import_subgraph)
    : NodeInfo(node),
      version_(version),
      attributes_(attributes),
      import_subgraph_(std::move(import_subgraph)),
      read_(attributes.size()) {}

template <typename T>
T NodeReader::Read(std::string_view name, const T* fallback) {
  for (size_t i = 0; i < attributes_.size(); ++i) {
    const auto& [key, attribute] = attributes_[i];
    if (key != name) continue;
    read_[i] = true;
    if (const T* value = std::get_if<T>(&attribute)) return *value;
    Refuse(Invalid("attribute %s must be %s, but is %s", Quoted(name),
                   kFormNames[Attribute(T()).index()], kFormNames[attribute.index()]));
    return T();
  }
  if (fallback != nullptr) return *fallback;
  Refuse(Invalid("attribute %s is required, but is missing", Quoted(name)));
  return T();
}

bool NodeReader::Has(std::string_view name) const {
  return std::ranges::any_of(attributes_, [&](const auto& entry) { return entry.first == name; });
}

int64_t NodeReader::Int(std::string_view name) { return Read<int64_t>(name, nullptr); }
int64_t NodeReader::Int(std::string_view name, int64_t fallback) { return Read(name, &fallback); }
float NodeReader::Float(std::string_view name) { return Read<float>(name, nullptr); }
float NodeReader::Float(std::string_view name, float fallback) { return Read(name, &fallback); }
std::string NodeReader::String(std::string_view name) { return Read<std::string>(name, nullptr); }

std::string NodeReader::String(std::string_view name, std::string_view fallback) {
  const std::string text(fallback);
  return Read(name, &text);
}

DType NodeReader::ElementType(std::string_view name) {
  const size_t earlier_faults = faults_.size();
  const int64_t number = Int(name);
  const std::optional<DType> type = DTypeFromOnnx(number);
  if (!type && faults_.size() == earlier_faults) {
    Refuse(Invalid("attribute %s must be an element type from 1 to %d, but is %d", Quoted(name),
                   kDTypeCount - 1, number));
  }
  return type.value_or(DType::kFloat32);
}

std::vector<int64_t> NodeReader::Ints(std::string_view name) {
  return Read(name, Empty<std::vector<int64_t>>());
}
std::vector<float> NodeReader::Floats(std::string_view name) {
  return Read(name, Empty<std::vector<float>>());
}
std::vector<std::string> NodeReader::Strings(std::string_view name) {
  return Read(name, Empty<std::vector<std::string>>());
}
Tensor NodeReader::TensorValue(std::string_view name) { return Read(name, Empty<Tensor>()); }
ValueInfo NodeReader::Type(std::string_view name) { return Read(name, Empty<ValueInfo>()); }

size_t NodeReader::ChoiceIndex(std::string_view name, std::span<const std::string_view> choices) {
  const std::string text = String(name, choices[0]);
  const auto found = std::ranges::find(choices, text);
  if (found != choices.end()) return found - choices.begin();
  Refuse(Invalid("attribute %s must be one of %s, but is %s", Quoted(name),
                 absl::StrJoin(choices, ", "), Quoted(text)));
  return 0;
}

std::shared_ptr<const Subgraph> NodeReader::Graph(std::string_view name,
                                                  std::span<const ValueInfo> inputs) {
  return import_subgraph_ ? import_subgraph_(name, inputs) : nullptr;
}

void NodeReader::Ignore(std::string_view name) {
  for (size_t i = 0; i < attributes_.size(); ++i) {
    if (attributes_[i].first == name) read_[i] = true;
  }
}

void NodeReader::Refuse(absl::Status fault) {
  if (!fault.ok()) faults_.push_back(std::move(fault));
}

}  // namespace onnxd
