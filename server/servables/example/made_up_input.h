// Inputs for a model whose user has given none, in a form short enough to print.
#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/import/compared_values.h"
#include "engine/model.h"

namespace onnxd {

// A tensor of more elements is described by a pattern, and not spelled out.
inline constexpr int64_t kMaxSpelledElements = 64;

// A black 32x32 PNG, and a WAV file of 8 silent samples, both in base64.
inline constexpr std::string_view kExampleImage =
    "iVBORw0KGgoAAAANSUhEUgAAACAAAAAgCAIAAAD8GO2jAAAAGUlEQVR42u3BMQEAAADCoPVP7WENoAAAAG4MIAABITLN7A"
    "AAAABJRU5ErkJggg==";
inline constexpr std::string_view kExampleAudio =
    "UklGRjQAAABXQVZFZm10IBAAAAABAAEAgD4AAAB9AAACABAAZGF0YRAAAAAAAAAAAAAAAAAAAAAAAAAA";

struct MadeUpInput {
  std::string name;
  DType dtype = DType::kUndefined;
  Shape shape;
  // At least one. They repeat until they fill the shape. Numbers are in decimal, and booleans are 0
  // or 1.
  std::vector<std::string> values;
  // Whether the one value is a file, in base64.
  bool is_file = false;
};
using MadeUpInputs = std::vector<MadeUpInput>;

// Whether an element of that type can be `value`, and every client can spell it.
bool CanHold(DType dtype, std::string_view value);

absl::StatusOr<Tensor> ToTensor(const MadeUpInput& input);
absl::StatusOr<std::vector<NamedValue>> ToTensors(const MadeUpInputs& inputs);

// One input for each spec, with sizes and values that most models accept. The batch is 1, the side
// of an image 224, the length of past keys and values 0, and any other dynamic dimension 16. Floats
// are 0, and integers 1: a valid token, index or mask.
MadeUpInputs GuessInputs(std::span<const ValueSpec> specs,
                         const std::map<std::string, ComparedValues>& compared = {});

}  // namespace onnxd
