#include "server/cli/model_files.h"

#include <algorithm>

#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/lifecycle/version_loader.h"
#include "server/lifecycle/version_policy.h"
#include "server/servables/graph/samples.h"
#include "server/store/manifest.h"

namespace onnxd {
namespace {

// Missing files are left for the check to report. A link out of the folder is not followed, since a
// downloaded model could use one to upload any of the user's files.
void AddIfPresent(const Path& folder, const Path& name, ModelFiles& files) {
  std::error_code error;
  const Path real = std::filesystem::canonical(folder / name, error);
  const Path real_folder = std::filesystem::canonical(folder.empty() ? "." : folder, error);
  const Path beside_model =
      std::filesystem::canonical(files.at(std::string(kModelFile)), error).parent_path();
  const auto within = [&](const Path& root) {
    return std::ranges::mismatch(root, real).in1 == root.end();
  };
  if (IsFile(real) && (within(real_folder) || within(beside_model))) {
    files.emplace(name.lexically_normal(), folder / name);
  }
}

}  // namespace

absl::StatusOr<ModelFiles> CollectModelFiles(const Path& path) {
  const absl::StatusOr<ModelFolder> model = ReadModelAt("", path);
  if (!model.ok() || model->versions.empty()) {
    return IsFolder(path) ? Invalid("%s holds neither one .onnx file nor version folders",
                                    Quoted(path.native()))
                          : NoSuchFile(path);
  }
  const int64_t version = PolicyVersion(*model, 0);
  const VersionSource& source = model->versions.at(version);
  const ServingConfig config = PeekConfig({.model = *model, .version = version});
  ASSIGN_OR_RETURN(const Path file, FindModelFile(source, config.default_model_filename));
  ModelFiles files = {{std::string(kModelFile), file}};
  for (const std::string& name : ExternalFiles(file)) AddIfPresent(file.parent_path(), name, files);
  if (!IsFolder(path)) return files;

  if (const Path folder = ConfigFolder(*model, version); !folder.empty()) {
    files.emplace(kConfigFile, folder / kConfigFile);
    for (const TensorConfig& output : config.outputs) {
      if (!output.label_filename.empty()) AddIfPresent(folder, output.label_filename, files);
    }
  }
  for (const auto& [set, sample] : NumberedFiles(source.folder, kSamplePrefix, "")) {
    for (const std::string_view prefix : {"input_", "output_"}) {
      for (const auto& [number, value] : NumberedFiles(sample, prefix, ".pb")) {
        AddIfPresent(source.folder, sample.filename() / value.filename(), files);
      }
    }
  }
  return files;
}

absl::Status NoSuchFile(const Path& path) {
  return Invalid("%s %s",
                 IsFolder(path) ? "expected a file, but got the folder" : "there is no file",
                 Quoted(path.native()));
}

bool IsRepository(const Path& path) {
  if (!IsFolder(path)) return false;
  const StoreLayout layout(path, "");
  const absl::StatusOr<ModelFolder> model = ReadModelFolder("", path);
  if (!model.ok() || model->versions.empty() ||
      model->versions.begin()->second.loose_file.empty()) {
    return true;
  }
  const std::vector<std::string> names = layout.Names().value_or(std::vector<std::string>());
  return std::ranges::count_if(names, [&](const auto& name) { return layout.Locate(name).ok(); }) >
         1;
}

std::string DefaultModelName(const Path& path) { return StoreLayout(path, "").NameOfRoot(); }

}  // namespace onnxd
