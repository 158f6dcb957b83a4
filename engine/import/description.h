// A model's metadata, inputs and outputs in ONNX's own terms. ModelSummary has them as they are
// served, with maps as tensors.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <variant>
#include <vector>

namespace onnx {
class ModelProto;
}  // namespace onnx

namespace onnxd {

struct ImportedModel;

struct ValueDescription {
  // Unknown, a size, or a name.
  using Dimension = std::variant<std::monostate, int64_t, std::string>;

  std::string name;
  // "tensor(float)", "seq(map(int64,tensor(float)))".
  std::string type;
  // What is declared, filled in by inference. Empty for a sequence, a map or an unknown rank.
  std::vector<Dimension> shape;
};

// The texts are the file's bytes, which need not be UTF-8.
struct ModelDescription {
  std::string producer_name;
  std::string domain;
  std::string doc_string;
  std::string graph_name;
  std::string graph_doc_string;
  // The largest int64 if the file has none, as in ONNX Runtime.
  int64_t version = INT64_MAX;
  std::map<std::string, std::string> metadata;
  std::vector<ValueDescription> inputs;
  std::vector<ValueDescription> overridable_initializers;
  std::vector<ValueDescription> outputs;
};

// `model` is what the importer made of `proto`, and is not rejected.
ModelDescription DescribeModel(const onnx::ModelProto& proto, const ImportedModel& model);

}  // namespace onnxd
