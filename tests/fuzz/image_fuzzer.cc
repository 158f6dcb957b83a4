// Takes the bytes of an image file through the decoders and the image processors.
#include <algorithm>
#include <cmath>
#include <memory>
#include <vector>

#include "engine/base/memory.h"
#include "server/processors/image/image_processor.h"
#include "tests/fuzz/fuzzer.h"

namespace onnxd::fuzz {
namespace {

constexpr int64_t kMaxPixels = 1 << 18;

// Between them they shrink, enlarge, crop and pad, to sizes that are fixed and that are not.
std::vector<std::unique_ptr<ImageProcessor>> MakeProcessors() {
  std::vector<std::unique_ptr<ImageProcessor>> processors;
  const auto add = [&](const char* json, std::string_view model_type) {
    const absl::StatusOr<JsonTree> config = ParseJsonFile(json);
    Require(config.ok(), "the fuzzer's configurations are JSON");
    auto processor = model_type == "timm" ? MakeTimmProcessor(config->root)
                                          : MakeImageProcessor(config->root, model_type);
    Require(processor.ok(), "the fuzzer's configurations are valid");
    processors.push_back(*std::move(processor));
  };
  add(R"({"size": 17})", "resnet");
  add(R"({"size": [9, 21], "resample": 0})", "vit");
  add(R"({"size": 12, "max_size": 20, "resample": 1})", "detr");
  add(R"({"do_resize": false, "crop_size": 19})", "mobilevit");
  add(R"({"input_size": [3, 16, 23], "crop_mode": "border"})", "timm");
  return processors;
}

void Try(const ImageProcessor& processor, std::string_view file) {
  const absl::Status checked = processor.Check(file, kMaxPixels);
  RequireNotInternal(checked);
  const absl::StatusOr<PreparedImage> image = processor.Prepare(file, kMaxPixels, {});
  RequireNotInternal(image.status());
  Require(checked.ok() || checked == image.status(), "Prepare refuses what Check refuses");
  if (!image.ok()) return;

  Require(image->width * image->height <= kMaxPixels, "the pixel limit holds");
  const Shape declared = processor.output_shape();
  for (int axis = 0; axis < std::ssize(declared); ++axis)
    Require(!SurelyDiffer(declared[axis], image->pixels.dim(axis)), "the shape is as declared");
  Require(std::ranges::all_of(image->pixels.values<float>(),
                              [](float value) { return std::isfinite(value); }),
          "pixels are finite");
}

}  // namespace
}  // namespace onnxd::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const auto processors = onnxd::fuzz::MakeProcessors();
  onnxd::SetMemoryBudget(onnxd::fuzz::kMemoryBudget);
  const int64_t in_use = onnxd::MemoryInUse();
  onnxd::fuzz::Try(*processors[size % processors.size()], onnxd::fuzz::AsText(data, size));
  onnxd::fuzz::Require(onnxd::MemoryInUse() == in_use, "memory returns to the budget");
  return 0;
}
