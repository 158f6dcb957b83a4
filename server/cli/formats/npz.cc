#include "server/cli/formats/npz.h"

#include <zip.h>

#include <memory>

#include "absl/strings/str_cat.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/cli/formats/npy.h"

namespace onnxd {

absl::Status NpzArchive::Add(std::string_view name, const Tensor& tensor) {
  ASSIGN_OR_RETURN(std::string bytes, SerializeNpy(tensor));
  std::string key = Printable(name);
  for (int uses = 0; (uses = ++uses_[key]) > 1;) absl::StrAppend(&key, "#", uses);
  files_.emplace_back(key + ".npy", std::move(bytes));
  return absl::OkStatus();
}

absl::Status NpzArchive::Save(const std::string& path) const {
  const auto failure = [&path](std::string_view reason) {
    return absl::FailedPreconditionError(absl::StrCat("cannot write ", Quoted(path), ": ", reason));
  };
  if (files_.empty()) return failure("there is no tensor to put in it");
  std::unique_ptr<zip_t, void (*)(zip_t*)> archive(
      zip_open(path.c_str(), ZIP_CREATE | ZIP_TRUNCATE, nullptr), zip_discard);
  if (archive == nullptr) return failure("it cannot be opened as a file");
  for (const auto& [name, bytes] : files_) {
    zip_source_t* source = zip_source_buffer(archive.get(), bytes.data(), bytes.size(), 0);
    const zip_int64_t index = zip_file_add(archive.get(), name.c_str(), source, ZIP_FL_ENC_UTF_8);
    if (index < 0) zip_source_free(source);
    if (index < 0 || zip_set_file_compression(archive.get(), index, ZIP_CM_STORE, 0) != 0) {
      return failure(zip_strerror(archive.get()));
    }
  }
  // Closing writes the file, and frees the archive only if that succeeds.
  zip_t* const written = archive.release();
  if (zip_close(written) == 0) return absl::OkStatus();
  archive.reset(written);
  return failure(zip_strerror(written));
}

}  // namespace onnxd
