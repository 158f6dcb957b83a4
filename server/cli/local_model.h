// A model that a subcommand runs in its own process.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/model.h"
#include "server/cli/command.h"

namespace onnxd {

struct LocalModelOptions {
  std::string path;
  int threads = 0;
  // By default that of the model's onnxd.json, or else float32.
  std::optional<Precision> precision;
  bool json = false;
};

// Returns `flags` together with the flags that fill `options`: MODEL, --threads, --precision and
// --json.
std::vector<Flag> WithLocalModelFlags(std::vector<Flag> flags, LocalModelOptions& options);

struct LocalModel {
  // Null if the model did not load. The reason is then printed, and the command ends with
  // `exit_code`.
  std::shared_ptr<const Model> model;
  int exit_code = 0;
  int threads = 0;
  // What it was loaded with.
  LoadOptions options;
};

// Warnings go to standard error.
LocalModel LoadLocalModel(const LocalModelOptions& options);

}  // namespace onnxd
