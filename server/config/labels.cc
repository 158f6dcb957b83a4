#include "server/config/labels.h"

#include <utf8_validity.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/store/findings.h"

namespace onnxd {
namespace {

// The limit for all of a version's outputs together, since they may all name the same file.
constexpr int64_t kMaxLabelBytes = 128 << 20;

// Subtracts the labels' memory from `bytes_left`, and stops reading once that is below zero.
void ReadOutputLabels(const Path& file, TensorConfig& output, int64_t& bytes_left,
                      FileFindings& findings, UsedFiles& files) {
  const auto afford = [&](int64_t bytes) {
    bytes_left -= bytes;
    if (bytes_left >= 0) return true;
    findings.Error("labels-unreadable",
                   absl::StrCat("the model's labels take more than ", HumanBytes(kMaxLabelBytes)));
    return false;
  };
  const absl::StatusOr<FileInfo> info = files.Add(file);
  if (info.ok() && !afford(info->bytes)) return;
  const absl::StatusOr<std::string> text = info.ok() ? ReadTextFile(file) : info.status();
  if (!text.ok()) {
    findings.Fail("labels-unreadable",
                  At("the labels of output " + Quoted(output.name), text.status()),
                  absl::IsNotFound(text.status()) ? "The file belongs beside config.pbtxt" : "");
    return;
  }
  const std::string_view lines = absl::StripTrailingAsciiWhitespace(*text);
  // Each label costs a string, however short its line.
  const int64_t count = std::ranges::count(lines, '\n') + 1;
  if (!afford(count * int64_t{sizeof(std::string)})) return;
  if (lines.empty()) {
    findings.Warning("config-ignored", "the label file is empty", "Classes get no labels");
    return;
  }
  output.labels.reserve(count);
  for (const std::string_view line : absl::StrSplit(lines, '\n')) {
    const std::string_view label = output.labels.emplace_back(absl::StripAsciiWhitespace(line));
    if (utf8_range::IsStructurallyValid(label)) continue;
    findings.Error(
        "labels-unreadable",
        absl::StrFormat("line %d, %s, is not UTF-8", output.labels.size(), Quoted(label)),
        "Save the file as UTF-8");
    return;
  }
}

}  // namespace

void ReadLabels(const Path& folder, ServingConfig& config, std::vector<Finding>& findings,
                UsedFiles& files) {
  int64_t bytes_left = kMaxLabelBytes;
  for (TensorConfig& output : config.outputs) {
    if (output.label_filename.empty() || bytes_left < 0) continue;
    FileFindings about_file(output.label_filename, findings);
    ReadOutputLabels(folder / output.label_filename, output, bytes_left, about_file, files);
  }
}

}  // namespace onnxd
