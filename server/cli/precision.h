// --precision for the subcommands that load a model themselves, and the error that it brings.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/model.h"
#include "server/cli/command.h"

namespace onnxd {

class JsonWriter;

Flag PrecisionFlag(std::optional<Precision>& precision, std::string help);

// `wanted` if this CPU supports it. Otherwise says so on standard error, and returns float32.
Precision UsablePrecision(Precision wanted);

// How far one output is from the one in float32.
struct OutputError {
  std::string name;
  bool is_float = true;
  // For floats, the largest difference over the largest finite float32 value. For other types, the
  // share of elements that differ. It is infinite if the shapes differ, or the places of NaN.
  double error = 0;
};

struct PrecisionError {
  // What the model ran on, such as "3 samples".
  std::string inputs;
  // The worst of each output over those inputs.
  std::vector<OutputError> outputs;
};

// Compares `model` with the one at `path` in float32, which it loads. Without `given` inputs it
// takes the samples in the model's folder. If there are none it takes `made_up`, or makes some up.
absl::StatusOr<PrecisionError> MeasurePrecisionError(
    const Model& model, const std::string& path, LoadOptions options,
    const std::vector<NamedValue>* given = nullptr,
    const std::vector<NamedValue>* made_up = nullptr);

// A paragraph, or the member "precision_error". Both give the reason if there is no measurement.
void PrintPrecisionError(const absl::StatusOr<PrecisionError>& measured);
void WritePrecisionError(const absl::StatusOr<PrecisionError>& measured, JsonWriter& json);

}  // namespace onnxd
