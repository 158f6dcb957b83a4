// A C interface to the audio processors, for tests/support/audio.py.
#include <chrono>
#include <string>
#include <vector>

#include "engine/base/memory.h"
#include "engine/base/status.h"
#include "server/processors/audio/feature_windows.h"

namespace onnxd {
namespace {

struct Request {
  const char* config;
  const char* file;
  int64_t file_size;
  int64_t max_seconds;
  int64_t memory_budget;
  // The first frame of each window to give. With none, it gives the samples.
  const int64_t* firsts;
  int64_t windows;
  double seconds;
};

using OnFloats = void (*)(const float*, int64_t);
// Takes the status code's name and the message.
using OnError = void (*)(const char*, const char*);

absl::Status Decode(const Request& request, OnFloats on_floats) {
  ASSIGN_OR_RETURN(const JsonTree config, ParseJsonFile(request.config));
  ASSIGN_OR_RETURN(const MelOptions options, MelOptions::Read(config.root));
  ASSIGN_OR_RETURN(const MelSpectrogram mel, MelSpectrogram::Make(options));
  SetMemoryBudget(MemoryInUse() + request.memory_budget);
  const RunControl control = {
      RunControl::Clock::now() +
      std::chrono::microseconds(static_cast<int64_t>(request.seconds * 1e6))};
  const std::string_view file(request.file, request.file_size);
  ASSIGN_OR_RETURN(auto reader,
                   AudioReader::Open(file, options.sample_rate, request.max_seconds, control));
  if (request.windows == 0) {
    std::vector<float> samples(100'003);
    for (int64_t count = 1; count > 0;) {
      ASSIGN_OR_RETURN(count, reader->Read(samples, control));
      on_floats(samples.data(), count);
    }
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(FeatureWindows windows, FeatureWindows::Make(mel, std::move(reader)));
  for (bool scanned = false; !scanned;) {
    ASSIGN_OR_RETURN(scanned, windows.Scan(control));
  }
  for (const int64_t first : std::span(request.firsts, request.windows)) {
    ASSIGN_OR_RETURN(const Tensor features, windows.Window(first, control));
    on_floats(features.data<float>(), features.size());
  }
  return absl::OkStatus();
}

}  // namespace

// Returns the bytes that the call left counted against the budget.
extern "C" [[gnu::visibility("default")]] int64_t DecodeAudio(const void* request,
                                                              OnFloats on_floats,
                                                              OnError on_error) {
  const int64_t budget = MemoryBudget();
  const int64_t in_use = MemoryInUse();
  const absl::Status status = Decode(*static_cast<const Request*>(request), on_floats);
  SetMemoryBudget(budget);
  if (!status.ok()) {
    on_error(absl::StatusCodeToString(status.code()).c_str(),
             std::string(status.message()).c_str());
  }
  return MemoryInUse() - in_use;
}

}  // namespace onnxd
