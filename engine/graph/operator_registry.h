// The table of operators. An operator's file needs no other header of this layer.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "engine/graph/node_reader.h"
#include "engine/graph/operator.h"

namespace onnxd {

inline constexpr std::string_view kOnnxDomain;
inline constexpr std::string_view kMlDomain = "ai.onnx.ml";
inline constexpr std::string_view kMicrosoftDomain = "com.microsoft";

struct OperatorSpec {
  std::string_view name;
  std::string_view domain = kOnnxDomain;
  // The opsets in which ONNX changed the operator, as far as the factory handles them.
  std::vector<int> versions;

  // The element types that input `typed_input` may have, as far as the schema allows them. The
  // importer serves more by casting around the node: float16 and bfloat16 through float32 (for all
  // inputs of those types), and narrow integers through int32 or int64 (for the inputs that share
  // the typed one's constraint). Any other type runs through the schema's function body, if there
  // is one, or is refused. Infer checks inputs whose types can differ from the typed one's.
  DTypeSet types = DTypeSet::All();
  int typed_input = 0;

  // For an operator that has no ONNX schema, and whose operands are all tensors: the first
  // `min_inputs` inputs and output 0 must be present.
  int min_inputs = 1;
  int max_inputs = 1;
  int max_outputs = 1;

  std::function<OperatorOr(NodeReader&)> make;

  // What users should know, such as a refused attribute value. It goes in the operator table.
  std::string_view note;
};

class OperatorRegistry {
 public:
  // An operator may be added several times, for different versions.
  void Add(OperatorSpec spec);

  // The spec that lists `version`; null if there is none.
  const OperatorSpec* Find(std::string_view domain, std::string_view name, int version) const;

  // For rewrites: the newest version of an operator, made from `attributes` alone. Schema defaults
  // are not added, so pass every attribute that its factory needs.
  OperatorOr Make(std::string_view domain, std::string_view name, const Attributes& attributes,
                  const NodeInfo& node) const;

  // Sorted by domain and name.
  std::vector<const OperatorSpec*> All() const;

 private:
  std::multimap<std::pair<std::string_view, std::string_view>, OperatorSpec> specs_;
};

}  // namespace onnxd
