#include "engine/import/constant_list.h"

#include "engine/base/text.h"
#include "engine/import/file/model_file.h"
#include "engine/import/nodes/attribute_forms.h"
#include "engine/import/proto_walk.h"

namespace onnxd {

std::vector<Finding> ForEachConstant(const std::string& path, const ModelLimits& limits,
                                     absl::FunctionRef<void(const StoredConstant&)> visit) {
  FindingLog file_log;
  onnx::ModelProto model;
  FileSnapshot files;
  files.Discard();
  if (!ReadModel(path, files, model, file_log)) return file_log.Take();

  // Each constant gets its own decoder and log, so that every tensor in a missing file reports the
  // error.
  using Decode = absl::FunctionRef<Tensor(TensorDecoder&, FindingLog&)>;
  const auto report = [&](const std::string& name, const Place& place, std::string field,
                          Decode decode) {
    FindingLog log;
    TensorDecoder decoder(path, files, limits, log);
    Tensor tensor = decode(decoder, log);
    visit({name, place.text, place.path, std::move(field), std::move(tensor), log.Take()});
  };
  ProtoVisitor visitor;
  visitor.tensor = [&](const std::string& name, onnx::TensorProto& proto, const Place& place) {
    report(name, place, PayloadFields(proto),
           [&](TensorDecoder& decoder, FindingLog&) { return decoder.Decode(proto, place); });
    ReleasePayload(proto);
  };
  visitor.sparse_tensor = [&](const std::string& name, onnx::SparseTensorProto& proto,
                              const Place& place) {
    report(name, place, "sparse",
           [&](TensorDecoder& decoder, FindingLog&) { return decoder.Decode(proto, place); });
  };
  visitor.literal = [&](const std::string& name, onnx::AttributeProto& proto, const Place& place) {
    report(name, place, Printable(proto.name()), [&](TensorDecoder& decoder, FindingLog& log) {
      if (!NormalizeAttribute(proto, onnx::AttributeProto::UNDEFINED, decoder, place, log))
        return Tensor();
      const std::optional<Attribute> value = DecodeAttribute(proto, decoder, place, log);
      const absl::StatusOr<Tensor> tensor = value ? AttributeAsTensor(*value) : Tensor();
      if (!tensor.ok()) log.Fail("attribute-invalid", place, tensor.status());
      return tensor.value_or(Tensor());
    });
  };
  WalkModel(model, visitor);
  return {};
}

}  // namespace onnxd
