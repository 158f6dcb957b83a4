// Recognizes an export: one model's folder as the Hugging Face hub, Optimum or
// sentence-transformers writes it, whose subfolders are neither versions nor models. Only an I/O
// error is an error.
#pragma once

#include "absl/status/statusor.h"
#include "server/store/files.h"

namespace onnxd {

// Whether the folder has a file that only an export would: tokenizer.json, onnxd.json, a
// config.json that describes a network, and the like.
absl::StatusOr<bool> HasTaskFiles(const Path& folder);

// Whether it has a graph at its top, in onnx/, or where its onnxd.json says.
absl::StatusOr<bool> HoldsGraph(const Path& folder);

// Whether it has both, and nothing in it suggests a repository: no version folders with graphs, and
// not several unrelated .onnx files.
absl::StatusOr<bool> IsExportFolder(const Path& folder);

// The top of the export that a graph belongs to, for a graph that was named by its own path. Empty
// unless the graph has an exporter's name, such as model_quantized.onnx: a resnet.onnx among other
// downloads must not take their tokenizer.
Path ExportFolderOf(const Path& graph);

}  // namespace onnxd
