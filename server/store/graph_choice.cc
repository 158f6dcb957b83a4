#include "server/store/graph_choice.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/common/json_reader.h"
#include "server/store/manifest.h"
#include "server/store/names.h"

namespace onnxd {
namespace {

constexpr int64_t kMaxSettingsBytes = 64 << 20;
constexpr std::string_view kHowToChoose =
    "Choose one with `--set file=PATH` on upload, `--file PATH` on pull, or {\"file\": \"PATH\"} "
    "in onnxd.json";

std::string_view FileName(std::string_view path) { return path.substr(path.rfind('/') + 1); }

std::string InGraphFolder(std::string_view name) { return absl::StrCat(kGraphFolder, "/", name); }

std::vector<std::string> GraphsAmong(std::span<const std::string> files) {
  std::vector<std::string> graphs;
  for (const std::string& file : files) {
    if (HasOnnxSuffix(FileName(file))) graphs.push_back(file);
  }
  return graphs;
}

std::string Listed(std::span<const std::string> names) {
  // gRPC clients drop a status that is longer than a few kilobytes.
  constexpr size_t kEnough = 800;
  std::string text;
  for (size_t i = 0; i < names.size(); ++i) {
    if (text.size() > kEnough) return absl::StrCat(text, " and ", names.size() - i, " more");
    absl::StrAppend(&text, i == 0 ? "" : ", ", Quoted(names[i]));
  }
  return names.empty() ? "nothing" : text;
}

// The paths that the setting may mean, in order.
absl::StatusOr<std::vector<std::string>> Meanings(std::string_view setting) {
  const absl::StatusOr<std::string> path = CleanRelativePath(setting);
  RETURN_IF_ERROR(At("the setting \"file\"", path.status()));
  return std::vector{*path, InGraphFolder(*path)};
}

absl::Status NoSuchGraph(std::string_view setting, std::span<const std::string> graphs) {
  return Invalid("the chosen file %s is missing; %s", Quoted(setting),
                 graphs.empty() ? "there is no .onnx file" : "the graphs are " + Listed(graphs));
}

std::string GenAiDecoderIn(std::string config) {
  const absl::StatusOr<JsonTree> tree = ParseJsonFile(std::move(config));
  const JsonValue* model = tree.ok() ? tree->root.Find("model") : nullptr;
  const JsonValue* decoder = model != nullptr ? model->Find("decoder") : nullptr;
  return decoder != nullptr ? decoder->Get<std::string>("filename", "").value_or("") : "";
}

}  // namespace

bool IsNamedModel(std::string_view path) {
  std::string_view rest = FileName(path);
  return HasOnnxSuffix(rest) && absl::ConsumePrefix(&rest, "model") &&
         !absl::ascii_isalnum(rest[0]);
}

bool IsGenerationGraph(std::string_view path) {
  const std::string_view name = FileName(path);
  return name.starts_with("decoder_model") || name.starts_with("decoder_with_past_model");
}

std::vector<std::pair<std::string, std::string>> GraphCompanions::names() const {
  std::vector<std::pair<std::string, std::string>> all;
  if (!encoder.empty()) all.emplace_back(encoder, kEncoderFile);
  if (!decoder_with_past.empty()) all.emplace_back(decoder_with_past, kDecoderWithPastFile);
  return all;
}

GraphCompanions CompanionsOf(std::string_view graph,
                             absl::FunctionRef<bool(std::string_view)> exists) {
  const auto stem = [](std::string_view name) { return absl::StripSuffix(name, ".onnx"); };
  // What follows the usual name: ".onnx", "_quantized.onnx".
  std::string_view variant = FileName(graph);
  const std::string_view folder = graph.substr(0, graph.size() - variant.size());
  const bool merged = absl::ConsumePrefix(&variant, stem(kMergedDecoderFile));
  if (!merged && !absl::ConsumePrefix(&variant, stem(kFirstDecoderFile))) return {};
  const auto find = [&](std::string_view name) {
    for (std::string path :
         {absl::StrCat(folder, stem(name), variant), absl::StrCat(folder, name)}) {
      if (exists(path)) return path;
    }
    return std::string();
  };
  return {.encoder = find(kEncoderFile),
          .decoder_with_past = merged ? "" : find(kDecoderWithPastFile)};
}

absl::StatusOr<std::string> ChooseGraph(std::span<const std::string> files,
                                        std::string_view setting, std::string genai_config) {
  const auto has = [&](std::string_view path) { return std::ranges::count(files, path) > 0; };
  const std::vector<std::string> graphs = GraphsAmong(files);
  if (!setting.empty()) {
    ASSIGN_OR_RETURN(const std::vector<std::string> meanings, Meanings(setting));
    const auto found = std::ranges::find_if(meanings, has);
    if (found == meanings.end()) return NoSuchGraph(setting, graphs);
    return *found;
  }
  if (has(kModelFile)) return std::string(kModelFile);
  const auto at_top = [](const std::string& path) { return !absl::StrContains(path, '/'); };
  if (std::ranges::count_if(graphs, at_top) == 1) return *std::ranges::find_if(graphs, at_top);
  if (std::string named = GenAiDecoderIn(std::move(genai_config)); has(named)) return named;
  if (has(InGraphFolder(kModelFile))) return InGraphFolder(kModelFile);
  for (const std::string& folder : {std::string(), InGraphFolder("")}) {
    const auto in = [&](std::string_view name) { return absl::StrCat(folder, name); };
    if (has(in(kMergedDecoderFile))) return in(kMergedDecoderFile);
    if (has(in(kFirstDecoderFile)) && has(in(kDecoderWithPastFile))) return in(kFirstDecoderFile);
  }
  if (graphs.empty()) {
    return Invalid("expected model.onnx or one other .onnx file, but the folder holds %s",
                   Listed(files));
  }
  if (std::ranges::any_of(graphs, IsGenerationGraph)) {
    return Invalid(
        "to generate, onnxd needs %s, or %s and %s, which Optimum writes for a --task that ends in "
        "-with-past. The graphs are %s. %s",
        kMergedDecoderFile, kFirstDecoderFile, kDecoderWithPastFile, Listed(graphs), kHowToChoose);
  }
  return Invalid("there is no model.onnx, and onnxd does not guess among %s. %s", Listed(graphs),
                 kHowToChoose);
}

std::string OtherGraphs(std::span<const std::string> files, std::string_view chosen) {
  std::vector<std::string> graphs = GraphsAmong(files);
  std::erase(graphs, chosen);
  const auto has = [&](std::string_view path) { return std::ranges::count(files, path) > 0; };
  for (const auto& [path, name] : CompanionsOf(chosen, has).names()) std::erase(graphs, path);
  if (FileName(chosen) == kMergedDecoderFile) {
    std::erase_if(graphs, [](const std::string& path) {
      return FileName(path) == kFirstDecoderFile || FileName(path) == kDecoderWithPastFile;
    });
  }
  return graphs.empty() ? "" : Listed(graphs);
}

absl::StatusOr<std::vector<std::string>> ListGraphs(const Path& folder) {
  ASSIGN_OR_RETURN(std::vector<std::string> names, ListFolder(folder));
  if (std::ranges::binary_search(names, kGraphFolder)) {
    const absl::StatusOr<std::vector<std::string>> inner = ListFolder(folder / kGraphFolder);
    if (IsIoError(inner.status())) return inner.status();
    for (const std::string& name : inner.value_or(std::vector<std::string>())) {
      names.push_back(InGraphFolder(name));
    }
  }
  return GraphsAmong(names);
}

std::string GraphSettingIn(std::string settings) {
  const absl::StatusOr<JsonTree> tree = ParseJsonFile(std::move(settings));
  return tree.ok() ? tree->root.Get<std::string>("file", "").value_or("") : "";
}

absl::StatusOr<std::string> ReadGraphSetting(const Path& folder) {
  for (const Path& place : {folder, folder / kGraphFolder}) {
    absl::StatusOr<std::string> text = ReadFile(place / kGraphSettingFile, kMaxSettingsBytes);
    if (IsIoError(text.status())) return text.status();
    if (text.ok()) return GraphSettingIn(*std::move(text));
  }
  return "";
}

absl::StatusOr<std::string> ReadGenAiConfig(const Path& folder) {
  absl::StatusOr<std::string> text = ReadFile(folder / kGenAiConfigFile, kMaxSettingsBytes);
  return IsIoError(text.status()) ? text : text.value_or("");
}

absl::StatusOr<Path> FindGraphIn(const Path& folder, std::string_view setting, UsedFiles& used) {
  if (!setting.empty()) {
    ASSIGN_OR_RETURN(std::vector<std::string> meanings, Meanings(setting));
    // The onnxd.json above a version folder may give the path from there, as in "1/net.onnx".
    const std::string own_name = folder.filename().native() + "/";
    if (meanings[0].starts_with(own_name)) meanings.push_back(meanings[0].substr(own_name.size()));
    for (const std::string& path : meanings) {
      ASSIGN_OR_RETURN(const FileInfo info, used.Add(folder / path));
      if (info.is_file()) return folder / path;
    }
  }
  ASSIGN_OR_RETURN(const FileInfo before, Stat(folder));
  if (before.type == FileType::kMissing) {
    return absl::UnavailableError("the version's folder is gone, or is a link that leads nowhere");
  }
  ASSIGN_OR_RETURN(const FileInfo inner_before, Stat(folder / kGraphFolder));
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListGraphs(folder));
  std::vector<std::string> graphs;
  std::vector<std::string> broken_links;
  for (const std::string& name : names) {
    ASSIGN_OR_RETURN(const FileInfo info, Stat(folder / name));
    // A change to a variant in onnx/ must not reload the model.
    if (!absl::StrContains(name, '/') || !info.is_file()) used.Add(folder / name).IgnoreError();
    if (info.is_file()) graphs.push_back(name);
    if (info.type == FileType::kMissing) broken_links.push_back(name);
  }
  std::string genai_config;
  if (graphs.size() > 1) {
    RETURN_IF_ERROR(used.Add(folder / kGenAiConfigFile).status());
    ASSIGN_OR_RETURN(genai_config, ReadGenAiConfig(folder));
  }
  const absl::StatusOr<std::string> chosen = ChooseGraph(graphs, setting, std::move(genai_config));
  if (chosen.ok()) {
    RETURN_IF_ERROR(used.Add(folder / *chosen).status());
    if (*chosen == kEncoderFile) {
      // It may be the first of a set that is being copied.
      used.Add(folder / kMergedDecoderFile).IgnoreError();
      used.Add(folder / kFirstDecoderFile).IgnoreError();
    }
    return folder / *chosen;
  }
  used.AddListing(folder, before);
  if (inner_before.is_folder()) used.AddListing(folder / kGraphFolder, inner_before);
  if (!broken_links.empty()) {
    return Invalid("%s is a link that leads nowhere. Copy a folder of links with `cp -rL`",
                   Quoted(broken_links[0]));
  }
  if (!graphs.empty() || !setting.empty()) return chosen.status();
  ASSIGN_OR_RETURN(std::vector<std::string> entries, ListFolder(folder));
  entries.resize(std::min<size_t>(entries.size(), 5));
  return Invalid("expected model.onnx or one other .onnx file, but the folder holds %s",
                 entries.empty() ? "nothing" : absl::StrJoin(entries, ", "));
}

absl::StatusOr<Path> FindGraph(const VersionSource& source, std::string_view setting,
                               std::string_view default_model_filename, UsedFiles& used) {
  const bool whole_folder = source == WholeFolder(source.folder);
  if (!setting.empty() && (whole_folder || source.loose_file.empty())) {
    // An upload's graph was renamed to model.onnx, whatever the setting calls it.
    ASSIGN_OR_RETURN(const FileInfo manifest, used.Add(source.folder / kManifestFile));
    if (!manifest.is_file()) return FindGraphIn(source.folder, setting, used);
  }
  if (whole_folder) return FindModelFile({.folder = source.folder}, "", &used);
  return FindModelFile(source, default_model_filename, &used);
}

GraphCompanions FindCompanions(const VersionSource& source, const Path& graph, UsedFiles& used) {
  if (!source.loose_file.empty() && source != WholeFolder(source.folder)) return {};
  const auto exists = [&](std::string_view name) {
    return used.Add(graph.parent_path() / name).value_or(FileInfo{}).is_file();
  };
  // An upload's decoder was renamed.
  const std::string name = graph.filename();
  const bool renamed = name == kModelFile && IsFile(source.folder / kManifestFile);
  return CompanionsOf(renamed ? kFirstDecoderFile : name, exists);
}

}  // namespace onnxd
