// Lets a model be imported a second time from exactly the bytes that were checked the first time.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>

#include "engine/graph/run_context.h"
#include "engine/import/file/input_file.h"

namespace onnxd {

// An import opens all its files through one of these. While it records, it copies small files, and
// keeps large ones open and hashes what is read from them. So a file that is later replaced by a
// rename, or deleted, can still be replayed. One that is overwritten in place fails the replay.
// Not thread-safe, and it must outlive the files that it opens.
class FileSnapshot {
 public:
  // The name of the model's own file. External data goes by its location, which is never this.
  static constexpr std::string_view kModelFile = ".";

  FileSnapshot();
  ~FileSnapshot();

  // `control` cancels reads. Set it for each import.
  void set_control(const RunControl& control) { control_ = control; }

  // Opens and records a file during the first import.
  absl::StatusOr<InputFile> Open(std::string_view name, const std::filesystem::path& path);
  // Forgets everything, and stops hashing. For a model that will never be imported again.
  void Discard();
  // Whether a replay needs no path, and so survives a move of the files.
  bool KeepsEveryFile() const;

  // From now on, imports call Reopen instead of Open.
  void StartReplay();
  bool replaying() const { return mode_ == Mode::kReplay; }
  absl::StatusOr<InputFile> Reopen(std::string_view name);
  // The first failure since StartReplay: FAILED_PRECONDITION if a file has changed.
  const absl::Status& replay_status() const { return replay_status_; }

 private:
  enum class Mode : uint8_t { kRecord, kDiscard, kReplay };
  struct File;

  InputFile Watched(std::shared_ptr<File> record, InputFile file);
  absl::Status RecordOrVerify(File& record, int64_t offset, std::string_view bytes) const;
  absl::Status NoteFailure(absl::Status status);

  Mode mode_ = Mode::kRecord;
  RunControl control_;
  std::map<std::string, std::shared_ptr<File>, std::less<>> files_;
  int64_t copied_bytes_ = 0;
  int open_files_ = 0;
  absl::Status replay_status_;
};

}  // namespace onnxd
