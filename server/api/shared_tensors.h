// The tensors of one request that are in shared memory, and not in its messages.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/api/api.h"

namespace onnxd {

inline constexpr std::string_view kSharedRegionParameter = "shared_memory_region";
inline constexpr std::string_view kSharedSizeParameter = "shared_memory_byte_size";
inline constexpr std::string_view kSharedOffsetParameter = "shared_memory_offset";

// Where a tensor's parameters say that it is.
struct SharedPlace {
  // Other parameters are ignored.
  absl::Status SetParameter(std::string_view key, const Parameter& value);

  // nullopt if the tensor is in the message.
  std::optional<std::string> region;
  std::optional<int64_t> byte_size;
  int64_t offset = 0;
};

struct SharedTensors {
  struct Input {
    // Into InferRequest::inputs, where the tensor is null until it is read.
    size_t index = 0;
    DType dtype = DType::kUndefined;
    Shape shape;
    SharedPlace place;
  };
  struct Output {
    std::string name;
    SharedPlace place;
  };

  bool empty() const { return inputs.empty() && outputs.empty(); }
  // Null if that output belongs in the reply.
  const SharedPlace* PlaceOfOutput(std::string_view name) const;
  // Whether InferWithSharedTensors would hold up a network thread.
  bool IsSlowToRead() const;

  std::vector<Input> inputs;
  std::vector<Output> outputs;
};

// Api::Infer, which it is if `shared` is empty. Otherwise it first copies the inputs out of their
// regions, and copies the outputs into theirs before it calls `done`. The reply is then not
// streamed.
void InferWithSharedTensors(Api& api, const SharedTensors& shared, InferRequest&& request,
                            InferCallback&& done, std::shared_ptr<PieceSink> pieces = nullptr);

}  // namespace onnxd
