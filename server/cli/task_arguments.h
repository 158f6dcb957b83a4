// The texts, images and audio that `onnxd infer` sends to a model's task.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/cli/client.h"

namespace onnxd {

// The names of the inputs of the model's task. Empty if it has none, or if the arguments are
// tensors for the inputs in `specs`.
absl::StatusOr<std::vector<std::string>> TaskInputsFor(Client& client, const std::string& name,
                                                       const std::string& version,
                                                       std::span<const std::string> arguments,
                                                       std::span<const ValueSpec> specs);

// Each argument is a text, a .txt file, or an image or audio file, with an optional "INPUT=" in
// front.
absl::StatusOr<std::vector<NamedValue>> ReadTaskArguments(std::span<const std::string> arguments,
                                                          std::span<const std::string> inputs);

}  // namespace onnxd
