#pragma once

#include <string>

namespace onnxd {

// onnxd check MODEL --fix COPY: writes the model with each warning's repair made, prints what was
// changed, and gives the exit code. A model that is rejected gets no copy.
int WriteRepairedCopy(const std::string& model, const std::string& copy, bool all, bool json);

}  // namespace onnxd
