#include "engine/import/file/model_file.h"

#include <google/protobuf/io/coded_stream.h>
#include <onnx/onnx_pb.h>

#include <limits>

#include "absl/strings/str_cat.h"
#include "engine/base/memory.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "engine/import/file/file_kinds.h"
#include "engine/import/file/input_file.h"

namespace onnxd {
namespace {

constexpr int64_t kLargestProto = std::numeric_limits<int>::max();

Place TheFile() { return {"file", ""}; }

// How long the file would be if its last top-level field were whole. That is more than its size if
// it starts like a model and was cut short, and 0 if it does not start like one.
int64_t PromisedSize(std::string_view bytes) {
  const auto size = static_cast<int>(bytes.size());
  google::protobuf::io::CodedInputStream stream(reinterpret_cast<const uint8_t*>(bytes.data()),
                                                size);
  while (stream.CurrentPosition() < size) {
    const uint32_t tag = stream.ReadTag();
    const uint32_t field = tag >> 3;
    const bool is_number = field == onnx::ModelProto::kIrVersionFieldNumber ||
                           field == onnx::ModelProto::kModelVersionFieldNumber;
    if (field == 0 || field > 26 || (tag & 7) != (is_number ? 0 : 2)) return 0;
    uint64_t value = 0;
    if (!stream.ReadVarint64(&value)) return int64_t{size} + 1;
    if (is_number) continue;
    if (value > kLargestProto) return 0;
    const int64_t end = stream.CurrentPosition() + static_cast<int64_t>(value);
    if (end > size) return end;
    if (!stream.Skip(static_cast<int>(value))) return 0;
  }
  return size;
}

void ReportKind(const FileKind& kind, FindingLog& log) {
  log.Error(kind.code, TheFile(), absl::StrCat("this is ", kind.name, ", not an ONNX model"),
            kind.advice);
}

void Diagnose(std::string_view bytes, bool parsed, FindingLog& log) {
  constexpr std::string_view kFetchAgain = "Download or copy it again, and compare the sizes";
  if (bytes.empty()) return log.Error("file-empty", TheFile(), "the file is empty", kFetchAgain);
  if (const std::optional<FileKind> kind = RecognizeFile(bytes)) return ReportKind(*kind, log);
  const int64_t promised = PromisedSize(bytes);
  if (promised > std::ssize(bytes)) {
    return log.Error("file-truncated", TheFile(),
                     absl::StrFormat("the model is truncated: it needs at least %d bytes, but the "
                                     "file holds %d",
                                     promised, bytes.size()),
                     kFetchAgain);
  }
  if (parsed) {
    return log.Error("file-not-a-model", TheFile(),
                     "the file holds no graph: it is truncated, or is another kind of protobuf "
                     "message, such as a tensor");
  }
  if (promised > 0) {
    return log.Error("file-damaged", TheFile(),
                     "the file starts like an ONNX model, but is damaged inside, or nests its "
                     "subgraphs or types more deeply than protobuf's 100 levels",
                     kFetchAgain);
  }
  log.Error("file-not-a-model", TheFile(),
            absl::StrCat("this is not an ONNX model, or is a damaged one; it starts with ",
                         Quoted(bytes.substr(0, 16))));
}

// False for anything but a valid model. The caller then reads the whole file to name the cause.
bool ParseSkimmed(const InputFile& file, onnx::ModelProto& model, UnreadWeights& unread) {
  const std::optional<SkimmedModel> skimmed = SkimModel(file);
  FindingLog unreported;
  if (!skimmed || !ParseModel(skimmed->bytes, model, unreported)) return false;
  for (int i = 0; i < model.graph().initializer_size(); ++i) {
    if (skimmed->raw_data[i].bytes == 0) continue;
    unread.ranges[&model.graph().initializer(i)] = skimmed->raw_data[i];
  }
  return true;
}

}  // namespace

bool ParseModel(std::string_view bytes, onnx::ModelProto& model, FindingLog& log) {
  bytes = bytes.substr(0, kLargestProto);
  const bool parsed = model.ParseFromString(bytes);
  if (parsed && model.has_graph() && (model.ir_version() > 1 || !RecognizeFile(bytes))) return true;
  Diagnose(bytes, parsed, log);
  return false;
}

bool ReadModel(const std::string& path, FileSnapshot& files, onnx::ModelProto& model,
               FindingLog& log, UnreadWeights* unread) {
  const auto read = [&]() -> absl::StatusOr<bool> {
    ASSIGN_OR_RETURN(InputFile file, files.Open(FileSnapshot::kModelFile, path));
    if (file.size() > kLargestProto) {
      if (const std::optional<FileKind> kind = RecognizeFile(file.Head(kFileHeadBytes))) {
        ReportKind(*kind, log);
      } else {
        log.Error("file-too-large", TheFile(),
                  absl::StrCat("a protobuf file holds at most 2 GiB, but this one has ",
                               HumanBytes(file.size())),
                  "Save the model with its weights as external data");
      }
      return false;
    }
    ASSIGN_OR_RETURN(const Reservation parsed_copy, Reservation::Make(file.size()));
    if (unread != nullptr && ParseSkimmed(file, model, *unread)) {
      unread->file = std::move(file);
      return true;
    }
    ASSIGN_OR_RETURN(const Buffer bytes, Buffer::Allocate(file.size()));
    RETURN_IF_ERROR(file.Read(0, file.size(), bytes.data()));
    return ParseModel({bytes.data<char>(), static_cast<size_t>(file.size())}, model, log);
  };
  const absl::StatusOr<bool> result = read();
  if (!result.ok()) log.Fail("file-unreadable", TheFile(), result.status());
  return result.value_or(false);
}

}  // namespace onnxd
