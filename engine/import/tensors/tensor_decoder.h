// The one place where a TensorProto becomes a Tensor.
#pragma once

#include <cstdint>
#include <string>

#include "engine/base/limits.h"
#include "engine/import/file/external_data.h"
#include "engine/import/file/model_file.h"
#include "engine/import/finding_log.h"
#include "engine/tensor/tensor.h"

namespace onnx {
class SparseTensorProto;
class TensorProto;
}  // namespace onnx

namespace onnxd {

class TensorDecoder {
 public:
  TensorDecoder(std::filesystem::path model_path, FileSnapshot& files, const ModelLimits& limits,
                FindingLog& log, UnreadWeights unread = {})
      : external_(std::move(model_path), files),
        unread_(std::move(unread)),
        limits_(limits),
        log_(log) {}

  // Returns the null tensor and logs an error if the proto cannot be decoded safely. After a
  // warning, the proto is rewritten in the standard form.
  Tensor Decode(onnx::TensorProto& proto, const Place& place);
  Tensor Decode(onnx::SparseTensorProto& proto, const Place& place);

 private:
  ExternalData external_;
  UnreadWeights unread_;
  const ModelLimits& limits_;
  FindingLog& log_;
};

// The fields that hold the proto's elements: "raw_data", "external_data", or "" for none.
std::string PayloadFields(const onnx::TensorProto& proto);

// Frees the elements of a proto that has been decoded.
void ReleasePayload(onnx::TensorProto& proto);

// Sets the type, dims and payload, in the standard form. The name stays.
void EncodeTensor(const Tensor& tensor, onnx::TensorProto& proto);

}  // namespace onnxd
