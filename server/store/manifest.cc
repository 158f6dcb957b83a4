#include "server/store/manifest.h"

#include <openssl/evp.h>

#include <array>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "engine/base/status.h"
#include "server/store/ensemble_folder.h"
#include "server/store/findings.h"
#include "server/store/names.h"
#include "server/store/quick_checksum.h"
#include "server/store/used_files.h"

namespace onnxd {
namespace {

constexpr size_t kHashBytes = 32;
constexpr std::string_view kSeparator = "  ";

absl::Status Verify(const Path& path, std::string_view expected, const RunControl& control) {
  const auto read_into = [&](auto& hash) {
    return ReadInPieces(path, [&](std::string_view piece) {
      hash.Add(piece);
      return control.Check();
    });
  };
  if (const std::string attached = QuickChecksum::ReadAttached(path, expected); !attached.empty()) {
    QuickChecksum checksum;
    RETURN_IF_ERROR(read_into(checksum));
    // If they differ, it may be the attribute that is damaged.
    if (checksum.Matches(attached, expected)) return absl::OkStatus();
  }
  Sha256 hash;
  RETURN_IF_ERROR(read_into(hash));
  const std::string found = hash.Hex();
  if (found == expected) return absl::OkStatus();
  return Invalid("it was uploaded with the SHA-256 %s, but now has %s", expected, found);
}

}  // namespace

Sha256::Sha256() : context_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  EVP_DigestInit_ex(context_.get(), EVP_sha256(), nullptr);
}

void Sha256::Add(std::string_view bytes) {
  EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size());
}

std::string Sha256::Hex() {
  std::array<char, kHashBytes> hash{};
  EVP_DigestFinal_ex(context_.get(), reinterpret_cast<unsigned char*>(hash.data()), nullptr);
  return absl::BytesToHexString({hash.data(), hash.size()});
}

absl::Status WriteManifest(const Path& folder, const Manifest& manifest) {
  std::string text;
  for (const auto& [path, hash] : manifest) absl::StrAppend(&text, hash, kSeparator, path, "\n");
  return WriteFile(folder / kManifestFile, text);
}

absl::StatusOr<Manifest> ReadManifest(const Path& folder) {
  ASSIGN_OR_RETURN(const std::string text, ReadTextFile(folder / kManifestFile));
  Manifest manifest;
  for (const std::string_view line : absl::StrSplit(text, '\n', absl::SkipEmpty())) {
    const std::pair<std::string, std::string> fields =
        absl::StrSplit(line, absl::MaxSplits(kSeparator, 1));
    if (fields.first.size() != 2 * kHashBytes || !CleanRelativePath(fields.second).ok()) {
      return absl::DataLossError("a line is not a SHA-256 followed by a file name");
    }
    manifest[fields.second] = fields.first;
  }
  const bool is_ensemble = !manifest.contains(std::string(kModelFile)) &&
                           manifest.contains(std::string(kConfigFile)) &&
                           HasEnsembleConfig(folder).value_or(true);
  if (!manifest.contains(std::string(kModelFile)) && !is_ensemble) {
    return absl::DataLossError("it has no line for model.onnx");
  }
  return manifest;
}

std::vector<Finding> FindDamage(const Path& folder, const RunControl& control, UsedFiles* used) {
  std::vector<Finding> findings;
  const auto report = [&](std::string_view file, const absl::Status& status) {
    if (status.ok()) return;
    FileFindings(file, findings)
        .Fail("store-file-damaged",
              IsIoError(status) ? status : At("the stored file is damaged", status),
              "Restore it from a backup, or upload the model again");
  };
  if (used != nullptr) used->Add(folder / kManifestFile).IgnoreError();
  const absl::StatusOr<Manifest> manifest = ReadManifest(folder);
  if (!manifest.ok()) {
    if (!absl::IsNotFound(manifest.status())) report(kManifestFile, manifest.status());
    return findings;
  }
  for (const auto& [path, hash] : *manifest) {
    if (used != nullptr) used->Add(folder / path).IgnoreError();
    const absl::Status status = Verify(folder / path, hash, control);
    report(path, status);
    if (!status.ok() && !control.Check().ok()) break;
  }
  return findings;
}

}  // namespace onnxd
