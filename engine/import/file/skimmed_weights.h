// Most of a model file is the raw_data of its initializers. Parsing would copy each into a string,
// only for the decoder to copy it again, so those bytes are skipped and later read straight into
// their tensors. That halves both the time and the peak memory of reading a model.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "engine/import/file/input_file.h"

namespace onnxd {

struct FileRange {
  int64_t offset = 0;
  int64_t bytes = 0;
};

struct SkimmedModel {
  // A serialized model that lacks the large raw_data fields of its main graph's initializers.
  std::string bytes;
  // One for each of those initializers; empty where nothing was left out.
  std::vector<FileRange> raw_data;
};

// Nothing if the file is not plainly well formed. It must be under 2 GiB.
std::optional<SkimmedModel> SkimModel(const InputFile& file);

}  // namespace onnxd
