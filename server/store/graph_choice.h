// Which of a folder's .onnx files is the model. One rule serves folders on disk, uploads and hubs.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/store/layout.h"
#include "server/store/used_files.h"

namespace onnxd {

// Where Hugging Face repositories keep their graphs.
inline constexpr std::string_view kGraphFolder = "onnx";
// Its setting "file" names the graph. The config layer reads the other settings.
inline constexpr std::string_view kGraphSettingFile = "onnxd.json";

// ONNX Runtime GenAI's folders have this in place of config.json and generation_config.json.
inline constexpr std::string_view kGenAiConfigFile = "genai_config.json";

// Optimum's set of graphs for generation. The merged decoder does the work of the other two.
inline constexpr std::string_view kMergedDecoderFile = "decoder_model_merged.onnx";
inline constexpr std::string_view kFirstDecoderFile = "decoder_model.onnx";
inline constexpr std::string_view kDecoderWithPastFile = "decoder_with_past_model.onnx";
inline constexpr std::string_view kEncoderFile = "encoder_model.onnx";

// Chooses among `files`, which are relative paths: the one that `setting` names, at the top or in
// onnx/; or else model.onnx, the only .onnx file at the top, the decoder that `genai_config` (that
// file's text) names, onnx/model.onnx, or the decoder of Optimum's set. An error lists the graphs
// that there are.
absl::StatusOr<std::string> ChooseGraph(std::span<const std::string> files,
                                        std::string_view setting, std::string genai_config);

// The other graphs of a decoder's set. A path is empty if the set has no such graph.
struct GraphCompanions {
  std::string encoder;
  std::string decoder_with_past;

  // The paths that are not empty, each with the name that an upload stores it under.
  std::vector<std::pair<std::string, std::string>> names() const;
};

// Finds them beside `graph`. Those of a variant, such as decoder_model_merged_fp16.onnx, are of the
// same variant if that `exists`.
GraphCompanions CompanionsOf(std::string_view graph,
                             absl::FunctionRef<bool(std::string_view)> exists);

// The .onnx files among `files` other than `chosen` and its set, for a message. Empty if there are
// none.
std::string OtherGraphs(std::span<const std::string> files, std::string_view chosen);

// Whether the file has a name that exporters give: model.onnx, model_fp16.onnx and the like.
bool IsNamedModel(std::string_view path);
// Whether it is one of the graphs that Optimum writes for generation, such as decoder_model.onnx.
bool IsGenerationGraph(std::string_view path);

// The entries named like a graph at the top of `folder` and in its onnx/, as relative paths.
absl::StatusOr<std::vector<std::string>> ListGraphs(const Path& folder);

// The setting "file" in the text of an onnxd.json. It is empty if the text is malformed, which the
// loader reports.
std::string GraphSettingIn(std::string settings);
// The same for the onnxd.json at the top of `folder`, or else in its onnx/.
absl::StatusOr<std::string> ReadGraphSetting(const Path& folder);
// The text of the folder's genai_config.json. Empty if there is none.
absl::StatusOr<std::string> ReadGenAiConfig(const Path& folder);

// ChooseGraph for a folder on disk. Adds to `used` whatever could change the choice.
absl::StatusOr<Path> FindGraphIn(const Path& folder, std::string_view setting, UsedFiles& used);

// A model's folder that has no version folders, and whose graph is chosen only when it is loaded.
// So a wrong choice fails that load, and does not look like the model's removal.
inline VersionSource WholeFolder(const Path& folder) { return {folder, folder}; }

// FindModelFile, but the setting "file" comes first, unless the version was uploaded or is one
// file.
absl::StatusOr<Path> FindGraph(const VersionSource& source, std::string_view setting,
                               std::string_view default_model_filename, UsedFiles& used);

// CompanionsOf for the graph of a version, as names in the graph's folder. A file that was named by
// its own path has none.
GraphCompanions FindCompanions(const VersionSource& source, const Path& graph, UsedFiles& used);

}  // namespace onnxd
