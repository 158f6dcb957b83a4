#include "engine/import/file/external_data.h"

#include <onnx/onnx_pb.h>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "engine/import/file/file_kinds.h"

namespace onnxd {
namespace {

namespace fs = std::filesystem;

// Returns nullopt if the key is absent.
absl::StatusOr<std::optional<std::string>> Entry(const onnx::TensorProto& tensor,
                                                 std::string_view key) {
  std::optional<std::string> value;
  for (const onnx::StringStringEntryProto& entry : tensor.external_data()) {
    if (entry.key() != key) continue;
    if (value && *value != entry.value()) {
      return Invalid("external_data gives both %s and %s as the %s", Quoted(*value),
                     Quoted(entry.value()), key);
    }
    value = entry.value();
  }
  return value;
}

absl::StatusOr<std::optional<int64_t>> NumberEntry(const onnx::TensorProto& tensor,
                                                   std::string_view key) {
  ASSIGN_OR_RETURN(const std::optional<std::string> text, Entry(tensor, key));
  if (!text) return std::nullopt;
  int64_t number = 0;
  if (!absl::SimpleAtoi(*text, &number) || number < 0) {
    return Invalid("the external_data %s must be a number of bytes, but is %s", key, Quoted(*text));
  }
  return number;
}

absl::StatusOr<fs::path> Canonical(const fs::path& path) {
  std::error_code error;
  fs::path real = fs::canonical(path, error);
  if (error) return FileError(error.value(), "it cannot be opened");
  return real;
}

bool IsInside(const fs::path& file, const fs::path& folder) {
  return !folder.empty() && std::ranges::mismatch(folder, file).in1 == folder.end();
}

// The Hugging Face cache keeps large files in CACHE/blobs/XX/, which all its repositories share,
// and the others in CACHE/REPOSITORY/blobs/.
bool IsSharedBlob(const fs::path& file, const fs::path& model) {
  const fs::path blobs = model.parent_path().parent_path().parent_path() / "blobs";
  std::error_code ignored;
  return IsInside(file, blobs) && fs::exists(blobs / ".huggingface-shared-blobs", ignored);
}

}  // namespace

std::optional<std::string> ExternalLocation(const onnx::TensorProto& tensor) {
  const std::string location = Entry(tensor, "location").value_or(std::nullopt).value_or("");
  const fs::path path = fs::path(location).lexically_normal();
  if (path.empty() || path.is_absolute() || *path.begin() == ".." || path == "." ||
      location.find('\0') != std::string::npos) {
    return std::nullopt;
  }
  return path.string();
}

// PERMISSION_DENIED for a file outside the model's folder; otherwise the codes of InputFile::Open.
absl::StatusOr<InputFile> ExternalData::OpenInFolder(const std::string& location) {
  std::error_code error;
  const fs::path folder = fs::absolute(model_path_, error).parent_path();
  ASSIGN_OR_RETURN(const fs::path target, Canonical(folder / location));
  ASSIGN_OR_RETURN(const fs::path real_folder, Canonical(folder));
  if (!IsInside(target, real_folder)) {
    // A folder may be made of links, as Kubernetes mounts and the Hugging Face cache are. Its data
    // then lies where the model itself does.
    ASSIGN_OR_RETURN(const fs::path real_model, Canonical(model_path_));
    if (!IsInside(target, real_model.parent_path()) && !IsSharedBlob(target, real_model)) {
      return absl::PermissionDeniedError("that is a link that leaves the model's folder");
    }
  }
  return files_.Open(location, target);
}

bool ExternalData::Open(const std::string& location, const Place& place, FindingLog& log) {
  if (open_file_ && open_location_ == location) return true;
  if (bad_locations_.contains(location)) return false;
  const auto refuse = [&](std::string_view code, std::string_view what, std::string_view advice) {
    log.Error(code, place,
              absl::StrCat("its data is in the file ", Quoted(location), ", but ", what), advice);
    bad_locations_.insert(location);
    return false;
  };
  constexpr std::string_view kBringIt = "Put that file beside the model, and upload them together";
  if (model_path_.empty()) return refuse("external-file-missing", "no file came with it", kBringIt);

  absl::StatusOr<InputFile> file =
      files_.replaying() ? files_.Reopen(location) : OpenInFolder(location);
  const std::string_view why = file.status().message();
  switch (file.status().code()) {
    case absl::StatusCode::kOk:
      break;
    case absl::StatusCode::kNotFound:
      return refuse("external-file-missing", "that file is missing", kBringIt);
    case absl::StatusCode::kInvalidArgument:
      return refuse("external-file-missing", why, kBringIt);
    case absl::StatusCode::kPermissionDenied:
      return refuse("external-path-escapes", why, kBringIt);
    case absl::StatusCode::kResourceExhausted:
      return refuse("limit-memory", absl::StrCat("reading it ", why), "");
    default:
      return refuse("file-unreadable", why, "");
  }
  const std::optional<FileKind> kind = RecognizeFile(file->Head(kFileHeadBytes));
  if (kind && kind->is_wrapper) {
    return refuse(kind->code, absl::StrCat("that is ", kind->name), kind->advice);
  }
  open_location_ = location;
  open_file_ = *std::move(file);
  return true;
}

std::optional<ExternalData::Slice> ExternalData::Locate(const onnx::TensorProto& tensor,
                                                        std::string_view type, int64_t bytes,
                                                        const Place& place, FindingLog& log) {
  const absl::StatusOr<std::optional<std::string>> named = Entry(tensor, "location");
  const absl::StatusOr<std::optional<int64_t>> offset = NumberEntry(tensor, "offset");
  const absl::StatusOr<std::optional<int64_t>> length = NumberEntry(tensor, "length");
  absl::Status status = named.status();
  status.Update(offset.status());
  status.Update(length.status());
  if (status.ok() && named->value_or("").empty()) status = Invalid("external_data has no location");
  if (!status.ok()) {
    log.Fail("external-entry-invalid", place, status);
    return std::nullopt;
  }
  const std::optional<std::string> location = ExternalLocation(tensor);
  if (!location) {
    log.Error("external-path-escapes", place,
              absl::StrCat("its data must be in the model's folder, but is in ",
                           Quoted(named->value_or(""))),
              "Save the model again with a plain file name as the location");
    return std::nullopt;
  }
  if (!Open(*location, place, log)) return std::nullopt;

  const int64_t start = offset->value_or(0);
  const int64_t size = open_file_->size();
  // With an offset and no length the tensor is one of several; with neither it is the whole file.
  const int64_t stated = length->value_or(offset->has_value() ? bytes : std::max(size, bytes));
  if (stated != bytes) {
    log.Error("tensor-size-mismatch", place,
              absl::StrFormat("%s needs %d bytes, but its data in %s has %d", type, bytes,
                              Quoted(*location), stated));
    return std::nullopt;
  }
  if (start > size || bytes > size - start) {
    const std::optional<FileKind> kind = RecognizeFile(open_file_->Head(kFileHeadBytes));
    log.Error(
        "external-file-truncated", place,
        absl::StrFormat("%s needs %d bytes from offset %d of %s, but that file is %s and has %d",
                        type, bytes, start, Quoted(*location),
                        kind ? kind->name : (size == 0 ? "empty" : "truncated"), size),
        "Download or copy it again, and compare the sizes");
    bad_locations_.insert(*location);
    open_file_.reset();
    return std::nullopt;
  }
  return Slice{&*open_file_, start};
}

}  // namespace onnxd
