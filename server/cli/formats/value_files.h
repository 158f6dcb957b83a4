// Inputs and outputs in files: ONNX's .pb, NumPy's .npy, or JSON.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/model.h"
#include "server/store/files.h"

namespace onnxd {

// Parses JSON values that a user typed. A flat list takes the shape of `spec` if it fits in just
// one way.
absl::StatusOr<Tensor> ParseJsonValues(std::string_view text, const ValueSpec& spec);

// Reads the value of specs[number], unless the file is a .pb that names another of them.
absl::StatusOr<NamedValue> ReadValueFile(const Path& file, std::span<const ValueSpec> specs,
                                         int64_t number);

struct InputFolder {
  std::vector<NamedValue> inputs;
  bool has_npy = false;
};

// The input_N.pb and input_N.npy of a folder.
absl::StatusOr<InputFolder> ReadInputFolder(const Path& folder, std::span<const ValueSpec> specs);

// Writes output_N.pb or output_N.npy, making the folder if need be. Gives the files.
absl::StatusOr<std::vector<Path>> WriteOutputFolder(const Path& folder,
                                                    std::span<const NamedValue> outputs,
                                                    std::span<const ValueSpec> specs, bool as_npy);

}  // namespace onnxd
