// A C interface to the image processors, for tests/support/images.py.
#include <chrono>
#include <string>

#include "engine/base/memory.h"
#include "engine/base/status.h"
#include "server/processors/image/image_processor.h"

namespace onnxd {
namespace {

struct Request {
  const char* config;
  // Null for timm's configuration.
  const char* model_type;
  const char* file;
  int64_t file_size;
  int64_t max_pixels;
  int64_t memory_budget;
  double seconds;
  int64_t header_only;
};

// Takes the original's width and height, the declared output shape, and the pixels with theirs.
using OnImage = void (*)(int64_t, int64_t, const int64_t*, const int64_t*, const float*);
// Takes the status code's name and the message.
using OnError = void (*)(const char*, const char*);

absl::Status Prepare(const Request& request, OnImage on_image) {
  ASSIGN_OR_RETURN(const JsonTree config, ParseJsonFile(request.config));
  ASSIGN_OR_RETURN(const auto processor, request.model_type == nullptr
                                             ? MakeTimmProcessor(config.root)
                                             : MakeImageProcessor(config.root, request.model_type));
  SetMemoryBudget(MemoryInUse() + request.memory_budget);
  const std::string_view file(request.file, request.file_size);
  if (request.header_only != 0) return processor->Check(file, request.max_pixels);
  const RunControl control = {
      RunControl::Clock::now() +
      std::chrono::microseconds(static_cast<int64_t>(request.seconds * 1e6))};
  ASSIGN_OR_RETURN(const PreparedImage image,
                   processor->Prepare(file, request.max_pixels, control));
  on_image(image.width, image.height, processor->output_shape().data(), image.pixels.shape().data(),
           image.pixels.data<float>());
  return absl::OkStatus();
}

}  // namespace

// Returns the bytes that the call left counted against the budget.
extern "C" [[gnu::visibility("default")]] int64_t PrepareImage(const void* request,
                                                               OnImage on_image, OnError on_error) {
  const int64_t budget = MemoryBudget();
  const int64_t in_use = MemoryInUse();
  const absl::Status status = Prepare(*static_cast<const Request*>(request), on_image);
  SetMemoryBudget(budget);
  if (!status.ok()) {
    on_error(absl::StatusCodeToString(status.code()).c_str(),
             std::string(status.message()).c_str());
  }
  return MemoryInUse() - in_use;
}

}  // namespace onnxd
