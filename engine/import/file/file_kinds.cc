#include "engine/import/file/file_kinds.h"

#include <algorithm>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"

namespace onnxd {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kExportTorch =
    "Export it with torch.onnx.export and use the .onnx file that it writes";
constexpr std::string_view kExportTensorFlow = "Convert it with tf2onnx and use the .onnx file";

FileKind Archive(std::string_view name) {
  return {"file-is-archive", name, "Unpack it and use the files inside", true};
}

FileKind OtherFormat(std::string_view name, std::string_view advice) {
  return {"file-is-other-format", name, advice};
}

bool HasAt(std::string_view head, size_t offset, std::string_view mark) {
  return head.size() >= offset && head.substr(offset).starts_with(mark);
}

std::optional<FileKind> RecognizeBinary(std::string_view head) {
  if (head.starts_with("PK\x03\x04") || head.starts_with("PK\x05\x06")) {
    if (absl::StrContains(head, "data.pkl") || absl::StrContains(head, "/data/0")) {
      return OtherFormat("a PyTorch checkpoint (a zip archive)", kExportTorch);
    }
    if (absl::StrContains(head, "keras_version")) {
      return OtherFormat("a Keras (TensorFlow) model in a zip archive", kExportTensorFlow);
    }
    return Archive("a zip archive");
  }
  if (head.starts_with("\x1f\x8b\x08") && head.size() > 3 && (head[3] & 0xe7) == 0) {
    return Archive("a gzip archive");
  }
  if (HasAt(head, 257, "ustar")) return Archive("a tar archive");
  if (head.starts_with("BZh") && HasAt(head, 4, "1AY&SY")) return Archive("a bzip2 archive");
  if (head.starts_with("\xfd\x37zXZ")) return Archive("an xz archive");
  if (head.starts_with("\x28\xb5\x2f\xfd")) return Archive("a zstd archive");
  if (head.starts_with("7z\xbc\xaf")) return Archive("a 7z archive");
  if (head.starts_with("\x89HDF")) {
    return OtherFormat("an HDF5 file, such as Keras and TensorFlow save", kExportTensorFlow);
  }
  if (HasAt(head, 4, "TFL3")) return OtherFormat("a TensorFlow Lite model", kExportTensorFlow);
  if (HasAt(head, 4, "ORTM")) {
    return OtherFormat("in ONNX Runtime's own .ort format", "Use the .onnx file it was made from");
  }
  if (head.starts_with("GGUF")) {
    return OtherFormat("a GGUF model", "Export the original model to ONNX");
  }
  if (head.starts_with("\x93NUMPY")) return OtherFormat("a NumPy array", "Use the .onnx file");
  if (HasAt(head, 4, "\0\0\0\0{"sv)) {
    return OtherFormat("a safetensors file, which holds weights but no graph",
                       "Load it in its framework and export the model to ONNX");
  }
  if (head.size() > 1 && head[0] == '\x80' && head[1] >= 2 && head[1] <= 5) {
    return OtherFormat("a Python pickle, such as PyTorch, scikit-learn and joblib save",
                       "Export the model with torch.onnx.export or skl2onnx");
  }
  // A SavedModel is {version: 1, meta_graphs}; a frozen GraphDef starts with a node.
  const auto mentions = [&](std::string_view word) { return absl::StrContains(head, word); };
  if ((head.starts_with("\x08\x01\x12") && (mentions("dtype") || mentions("serve"))) ||
      (head.starts_with("\x0a") && (mentions("Placeholder") || mentions("\x05"
                                                                        "dtype")))) {
    return OtherFormat("a TensorFlow SavedModel or frozen graph", kExportTensorFlow);
  }
  return std::nullopt;
}

std::optional<FileKind> RecognizeText(std::string_view head) {
  const std::string text = absl::AsciiStrToLower(
      absl::StripLeadingAsciiWhitespace(absl::StripPrefix(head, "\xef\xbb\xbf")));
  if (text.starts_with("version https://git-lfs")) {
    return FileKind{"file-is-lfs-pointer", "a Git LFS pointer",
                    "Run `git lfs pull`, or download the file itself", true};
  }
  if (text.starts_with("<!doctype html") || text.starts_with("<html") ||
      (text.starts_with("<") && absl::StrContains(text, "<body"))) {
    return FileKind{"file-is-html", "an HTML page",
                    "Download the file itself and not the page about it: use the raw or resolve "
                    "link, and sign in if the site asks for it",
                    true};
  }
  const auto is_text = [](char c) {
    return static_cast<uint8_t>(c) >= 0x20 || absl::ascii_isspace(c);
  };
  if (text.empty() || !std::ranges::all_of(text, is_text)) return std::nullopt;
  // The field comes first in protobuf's text form, in JSON and in ONNX's own syntax.
  if (HasAt(text, text.find_first_not_of("<{\" \t\r\n"), "ir_version")) {
    return OtherFormat("a model's text form", "Save it in binary form with onnx.save");
  }
  constexpr std::string_view kOpenIt = "Open it: it may be an error message from a download";
  if (text[0] == '{' || text[0] == '[') return OtherFormat("JSON text", kOpenIt);
  if (text[0] == '<') return OtherFormat("XML text", kOpenIt);
  return OtherFormat("plain text",
                     "Open it: it may be a script, or an error message from a download");
}

}  // namespace

std::optional<FileKind> RecognizeFile(std::string_view head) {
  head = head.substr(0, kFileHeadBytes);
  const std::optional<FileKind> kind = RecognizeBinary(head);
  return kind ? kind : RecognizeText(head);
}

}  // namespace onnxd
