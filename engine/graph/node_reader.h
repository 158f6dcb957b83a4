// What an operator's factory sees of a node.
#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "engine/base/status.h"
#include "engine/graph/attributes.h"
#include "engine/graph/operator.h"

namespace onnxd {

class Subgraph;

// For an ONNX operator the importer has already checked arity, operand types and attribute types
// against the schema, repaired forms of other opsets, and added the schema's defaults.
//
// Reading never fails at once: the error is recorded and a zero value returned, so that a factory
// needs no error handling and all its errors are reported together. An attribute in the file that
// the factory never reads refuses the model.
//
// A factory may check which inputs are present. Input types are kUndefined when an earlier node was
// refused, so checks on them belong in Infer.
class NodeReader : public NodeInfo {
 public:
  // Imports the subgraph in an attribute, given what its own inputs will be. Null if it failed.
  using SubgraphImporter = std::function<std::shared_ptr<const Subgraph>(
      std::string_view name, std::span<const ValueInfo> inputs)>;

  NodeReader(const NodeInfo& node, int version, const Attributes& attributes,
             SubgraphImporter import_subgraph = nullptr);

  // The opset in which this version of the operator appeared (ONNX's since_version). Always one of
  // the registered versions.
  int version() const { return version_; }

  // True if the attribute is given or has a default. It does not count as reading.
  bool Has(std::string_view name) const;

  // With no fallback, the attribute must be there.
  int64_t Int(std::string_view name);
  int64_t Int(std::string_view name, int64_t fallback);
  bool Bool(std::string_view name) { return Int(name) != 0; }
  bool Bool(std::string_view name, bool fallback) { return Int(name, fallback ? 1 : 0) != 0; }
  float Float(std::string_view name);
  float Float(std::string_view name, float fallback);
  std::string String(std::string_view name);
  std::string String(std::string_view name, std::string_view fallback);
  // An int that holds an ONNX element type.
  DType ElementType(std::string_view name);

  // These are empty or null when the attribute is not there.
  std::vector<int64_t> Ints(std::string_view name);
  std::vector<float> Floats(std::string_view name);
  std::vector<std::string> Strings(std::string_view name);
  Tensor TensorValue(std::string_view name);
  ValueInfo Type(std::string_view name);

  // A string that must be one of `choices`. The first is the fallback.
  template <typename T>
  T Choice(std::string_view name, std::initializer_list<std::pair<std::string_view, T>> choices) {
    std::vector<std::string_view> names;
    for (const auto& choice : choices) names.push_back(choice.first);
    return choices.begin()[ChoiceIndex(name, names)].second;
  }

  // The node gets the outer values that the subgraph reads as further inputs, after its own and in
  // the order of the calls to Graph.
  std::shared_ptr<const Subgraph> Graph(std::string_view name, std::span<const ValueInfo> inputs);

  // Accepts an attribute that cannot change any result.
  void Ignore(std::string_view name);

  // Records an Invalid or Unsupported status and goes on. Returning it from the factory does the
  // same, for the last error.
  void Refuse(absl::Status fault);

  const std::vector<absl::Status>& faults() const { return faults_; }
  bool WasRead(size_t attribute_index) const { return read_[attribute_index]; }

 private:
  template <typename T>
  T Read(std::string_view name, const T* fallback);
  size_t ChoiceIndex(std::string_view name, std::span<const std::string_view> choices);

  int version_;
  const Attributes& attributes_;
  SubgraphImporter import_subgraph_;
  std::vector<bool> read_;
  std::vector<absl::Status> faults_;
};

}  // namespace onnxd
