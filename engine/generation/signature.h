// Tells from their names what the inputs and outputs of a generator's graphs are.
#pragma once

#include <optional>
#include <string>

#include "engine/decoder.h"
#include "engine/generation/decoder_graphs.h"
#include "engine/import/finding_log.h"
#include "engine/import/importer.h"

namespace onnxd {

// A graph that was imported without errors.
struct GraphFile {
  // For findings. Empty if the generator has only this file.
  std::string label;
  ImportedModel model;
};

struct GraphFiles {
  GraphFile decoder;
  std::optional<GraphFile> with_past;
  std::optional<GraphFile> encoder;
};

// A merged decoder comes back as its two branches. Logs every reason why the graphs cannot be
// driven, and the result is valid only if there is none.
DecoderGraphs ReadSignatures(GraphFiles files, const DecoderFiles& settings,
                             const RunControl& control, FindingLog& log);

// The code of those findings.
inline constexpr std::string_view kUnsupportedDecoder = "unsupported-decoder";

}  // namespace onnxd
