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
  // One range for each initializer of the main graph; empty if its raw_data was not skipped.
  std::vector<FileRange> raw_data;
};

// Returns nullopt unless the file is plainly well formed. The file must be under 2 GiB.
std::optional<SkimmedModel> SkimModel(const InputFile& file);

}  // namespace onnxd
