// The module onnxd_test_images: the image and audio processors, for images.py and audio.py.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <chrono>

#include "absl/strings/str_cat.h"
#include "engine/base/memory.h"
#include "engine/base/status.h"
#include "server/processors/audio/feature_windows.h"
#include "server/processors/image/image_processor.h"

namespace onnxd {
namespace {

namespace nb = nanobind;

// Returns the error's text, which is empty on success; the bytes that `work` left counted against
// the budget; and the list that it filled.
nb::tuple Outcome(absl::FunctionRef<absl::Status(nb::list&)> work) {
  const int64_t budget = MemoryBudget();
  const int64_t in_use = MemoryInUse();
  nb::list results;
  const absl::Status status = work(results);
  SetMemoryBudget(budget);
  const std::string error =
      status.ok() ? ""
                  : absl::StrCat(absl::StatusCodeToString(status.code()), ": ", status.message());
  return nb::make_tuple(error, MemoryInUse() - in_use, results);
}

RunControl Within(double seconds) {
  return {RunControl::Clock::now() +
          std::chrono::microseconds(static_cast<int64_t>(seconds * 1e6))};
}

nb::bytearray Floats(const float* data, int64_t count) {
  return nb::bytearray(data, count * sizeof(float));
}

std::vector<int64_t> Sizes(Dims shape) { return {shape.begin(), shape.end()}; }

// The list gets one tuple: the pixels, their shape, the original's size and the declared shape.
nb::tuple PrepareImage(const std::string& json, const std::string& model_type,
                       const nb::bytes& bytes, int64_t max_pixels, int64_t memory, double seconds,
                       bool header_only) {
  return Outcome([&](nb::list& images) -> absl::Status {
    ASSIGN_OR_RETURN(const JsonTree config, ParseJsonFile(json));
    ASSIGN_OR_RETURN(const auto processor, model_type == "timm"
                                               ? MakeTimmProcessor(config.root)
                                               : MakeImageProcessor(config.root, model_type));
    SetMemoryBudget(MemoryInUse() + memory);
    const std::string_view file(bytes.c_str(), bytes.size());
    if (header_only) return processor->Check(file, max_pixels);
    ASSIGN_OR_RETURN(const PreparedImage image,
                     processor->Prepare(file, max_pixels, Within(seconds)));
    images.append(nb::make_tuple(
        Floats(image.pixels.data<float>(), image.pixels.size()), Sizes(image.pixels.shape()),
        nb::make_tuple(image.width, image.height), Sizes(processor->output_shape())));
    return absl::OkStatus();
  });
}

// The list gets the window that starts at each frame of `firsts` or, with none, the samples.
nb::tuple DecodeAudio(const std::string& json, const nb::bytes& bytes,
                      const std::vector<int64_t>& firsts, int64_t max_seconds, int64_t memory,
                      double seconds) {
  return Outcome([&](nb::list& arrays) -> absl::Status {
    ASSIGN_OR_RETURN(const JsonTree config, ParseJsonFile(json));
    ASSIGN_OR_RETURN(const MelOptions options, MelOptions::Read(config.root));
    ASSIGN_OR_RETURN(const MelSpectrogram mel, MelSpectrogram::Make(options));
    SetMemoryBudget(MemoryInUse() + memory);
    const RunControl control = Within(seconds);
    const std::string_view file(bytes.c_str(), bytes.size());
    ASSIGN_OR_RETURN(auto reader,
                     AudioReader::Open(file, options.sample_rate, max_seconds, control));
    if (firsts.empty()) {
      std::vector<float> samples(100'003);
      for (int64_t count = 1; count > 0;) {
        ASSIGN_OR_RETURN(count, reader->Read(samples, control));
        arrays.append(Floats(samples.data(), count));
      }
      return absl::OkStatus();
    }
    ASSIGN_OR_RETURN(FeatureWindows windows, FeatureWindows::Make(mel, std::move(reader)));
    for (bool scanned = false; !scanned;) {
      ASSIGN_OR_RETURN(scanned, windows.Scan(control));
    }
    for (const int64_t first : firsts) {
      ASSIGN_OR_RETURN(const Tensor features, windows.Window(first, control));
      arrays.append(Floats(features.data<float>(), features.size()));
    }
    return absl::OkStatus();
  });
}

}  // namespace
}  // namespace onnxd

NB_MODULE(onnxd_test_images, module) {
  module.def("prepare_image", onnxd::PrepareImage);
  module.def("decode_audio", onnxd::DecodeAudio);
}
