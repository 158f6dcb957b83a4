#include "engine/import/file/file_snapshot.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include "absl/container/flat_hash_map.h"
#include "absl/hash/hash.h"
#include "engine/base/memory.h"
#include "engine/base/status.h"

namespace onnxd {
namespace {

// Limits per model. Files beyond both limits are reopened by path.
constexpr int64_t kMostCopiedBytes = 1 << 20;
constexpr int kMostOpenFiles = 8;
// A long read goes in pieces, each hashed while it is still in the cache.
constexpr int64_t kPieceBytes = 256 << 10;

absl::Status Changed() {
  return absl::FailedPreconditionError("its file has changed since it was loaded");
}

absl::StatusOr<InputFile> CopyOf(const InputFile& file) {
  ASSIGN_OR_RETURN(const Buffer copy, Buffer::Allocate(file.size()));
  RETURN_IF_ERROR(file.Read(0, file.size(), copy.data()));
  return InputFile(file.size(), [copy](int64_t offset, int64_t bytes, void* to) {
    std::memcpy(to, copy.data() + offset, bytes);
    return absl::OkStatus();
  });
}

}  // namespace

struct FileSnapshot::File {
  std::filesystem::path path;
  int64_t size = 0;
  // A copy in memory or an open descriptor, unless the limits were reached.
  std::optional<InputFile> kept;
  // The hash of each read, keyed by offset and length. Both imports make the same reads.
  absl::flat_hash_map<std::pair<int64_t, int64_t>, size_t> hashes;
};

FileSnapshot::FileSnapshot() = default;
FileSnapshot::~FileSnapshot() = default;

absl::StatusOr<InputFile> FileSnapshot::Open(std::string_view name,
                                             const std::filesystem::path& path) {
  if (files_.contains(name)) return Reopen(name);
  ASSIGN_OR_RETURN(InputFile file, InputFile::Open(path));
  auto record = std::make_shared<File>(File{.path = path, .size = file.size()});
  if (mode_ == Mode::kDiscard) return Watched(std::move(record), std::move(file));
  if (file.size() <= kMostCopiedBytes - copied_bytes_) {
    ASSIGN_OR_RETURN(file, CopyOf(file));
    copied_bytes_ += file.size();
    record->kept = file;
  } else if (open_files_ < kMostOpenFiles) {
    ++open_files_;
    record->kept = file;
  }
  files_.emplace(name, record);
  return Watched(std::move(record), std::move(file));
}

void FileSnapshot::Discard() {
  if (replaying()) return;
  mode_ = Mode::kDiscard;
  files_.clear();
}

bool FileSnapshot::KeepsEveryFile() const {
  return std::ranges::all_of(files_,
                             [](const auto& file) { return file.second->kept.has_value(); });
}

void FileSnapshot::StartReplay() {
  mode_ = Mode::kReplay;
  replay_status_ = absl::OkStatus();
}

absl::StatusOr<InputFile> FileSnapshot::Reopen(std::string_view name) {
  const auto found = files_.find(name);
  if (found == files_.end()) return NoteFailure(Changed());
  const std::shared_ptr<File>& record = found->second;
  const absl::StatusOr<InputFile> file =
      record->kept ? *record->kept : InputFile::Open(record->path);
  if (absl::IsUnavailable(file.status())) return NoteFailure(file.status());
  if (!file.ok() || file->size() != record->size) return NoteFailure(Changed());
  return Watched(record, *file);
}

InputFile FileSnapshot::Watched(std::shared_ptr<File> record, InputFile file) {
  const int64_t size = file.size();
  return {size, [this, record = std::move(record), file = std::move(file)](
                    int64_t offset, int64_t bytes, void* to) {
            absl::Status status;
            for (int64_t done = 0; done < bytes && status.ok(); done += kPieceBytes) {
              char* const piece = static_cast<char*>(to) + done;
              const int64_t count = std::min(kPieceBytes, bytes - done);
              status = control_.Check();
              if (status.ok()) status = file.Read(offset + done, count, piece);
              if (status.ok())
                status = RecordOrVerify(*record, offset + done, {piece, piece + count});
            }
            return NoteFailure(status);
          }};
}

absl::Status FileSnapshot::RecordOrVerify(File& record, int64_t offset,
                                          std::string_view bytes) const {
  if (mode_ == Mode::kDiscard) return absl::OkStatus();
  // 64 bits, and seeded anew in each process.
  const size_t hash = absl::HashOf(bytes);
  const std::pair<int64_t, int64_t> range = {offset, std::ssize(bytes)};
  if (mode_ == Mode::kRecord) record.hashes.try_emplace(range, hash);
  const auto found = record.hashes.find(range);
  return found != record.hashes.end() && found->second == hash ? absl::OkStatus() : Changed();
}

absl::Status FileSnapshot::NoteFailure(absl::Status status) {
  replay_status_.Update(status);
  return status;
}

}  // namespace onnxd
