// The one pass that reads a model, for checks, uploads and start-up alike.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/base/limits.h"
#include "engine/graph/graph.h"
#include "engine/graph/report.h"
#include "engine/import/description.h"
#include "engine/import/file/file_snapshot.h"

namespace onnxd {

// A file, with its external data beside it, or else the bytes of a model.
struct ImportSource {
  std::string path;
  std::optional<std::string> bytes;
};

struct ImportOptions {
  ModelLimits limits;
  // Initializers that the graph also lists as inputs are constants, unless this is set.
  bool defaults_are_inputs = false;
  // If set, receives the serialized model with every warning's repair made.
  std::string* repaired = nullptr;
  // If set, the files are read through it. It is discarded unless the model has an initializer that
  // a request can override, or `keep_files` is set.
  FileSnapshot* files = nullptr;
  bool keep_files = false;
  // Cancels the import. The findings of a cancelled import are meaningless.
  RunControl control;
  // If set, it is filled unless the model is rejected.
  ModelDescription* description = nullptr;
};

struct ImportedModel {
  Report report;
  // The members below are valid only if the model is not rejected.
  Graph graph;
  // For each of the graph's inputs, its index in the summary's, and its default if it has one.
  struct Feed {
    int spec;
    Tensor fallback;
  };
  std::vector<Feed> feeds;
};

ImportedModel Import(const ImportSource& source, const ImportOptions& options);

// See ExternalFiles in engine/model.h.
std::vector<std::string> ListExternalFiles(const std::string& path);
// See InputNames in engine/deferred_model.h.
std::vector<std::string> ListInputNames(const std::string& path);

}  // namespace onnxd
