// Sample inputs for checking and warming up a model: ONNX's test data, or synthetic inputs.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/model.h"
#include "server/store/files.h"
#include "server/store/manifest.h"

namespace onnxd {

class Scheduler;

// Whether samples of this type may differ by rounding.
bool ComparesWithTolerance(DType type);

// The entries of `folder` that are named <prefix><number><suffix>, by that number.
std::map<int64_t, Path> NumberedFiles(const Path& folder, std::string_view prefix,
                                      std::string_view suffix);

// The input or output that a file's number stands for. Overridable initializers come last.
absl::StatusOr<const ValueSpec*> SpecAt(std::span<const ValueSpec> specs, int64_t number);

// Reads a value from a .pb file. It belongs to the spec that the file names, or else to
// SpecAt(specs, number).
absl::StatusOr<NamedValue> ReadValueProto(const Path& file, std::span<const ValueSpec> specs,
                                          int64_t number);

// INVALID_ARGUMENT, saying how they differ, unless `got` is `expected` but for rounding.
absl::Status CompareOutput(const Tensor& expected, const Tensor& got);

// Whether `folder` has a test_data_set_N. If it cannot be listed, `findings` gains an error.
bool HasSamples(const Path& folder, std::vector<Finding>& findings);

// CheckSamples and WarmUp run the model with RunTrial. `control` cancels them.

// Runs every test_data_set_N in `folder`, and gives an error for each output that differs. The
// tolerance depends on the `precision` that the model runs in.
std::vector<Finding> CheckSamples(const Model& model, Precision precision, const Path& folder,
                                  const RunControl& control, Scheduler* scheduler);

// Runs the model once on zeros. A failure is ignored, since the inputs are made up.
void WarmUp(const Model& model, const RunControl& control, Scheduler* scheduler);

}  // namespace onnxd
