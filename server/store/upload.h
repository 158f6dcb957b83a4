#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/store/manifest.h"
#include "server/store/trial_plan.h"

namespace onnxd {

// A refusal names the server flag: --max-upload-bytes, --max-upload-files, --max-uploads.
struct UploadLimits {
  int64_t max_upload_bytes = int64_t{16} << 30;
  int64_t max_upload_files = 10'000;
  // The most concurrent uploads, checks included.
  int64_t max_uploads = 16;
};

class StagingFolder;

// The files of one model while they are being uploaded: model.onnx, and optionally its external
// data, config.pbtxt, label files and test_data_set_N/{input,output}_N.pb. Destroying it removes
// whatever was not published. One thread at a time may use it. Its calls write to disk, but wait
// for nothing else. After a failure, every call gives that failure again.
class Upload {
 public:
  // Made by Registry::BeginUpload and Registry::BeginTemporaryUpload. `slot` is held until the end.
  Upload(std::string model_name, std::unique_ptr<StagingFolder> folder, const UploadLimits& limits,
         std::shared_ptr<void> slot);
  ~Upload();

  // If the upload is destroyed before Finish, `notify` is told why: its failure, or else CANCELLED.
  void OnAbandoned(std::function<void(const absl::Status&)> notify);

  // Refuses at once an upload whose announced total size is over the limit.
  absl::Status Announce(int64_t total_bytes);

  // Ends the current file and starts another. INVALID_ARGUMENT for a duplicate path, or one that is
  // not a plain relative path.
  absl::Status BeginFile(std::string_view path);

  // Adds to the current file, which is model.onnx if none was begun. RESOURCE_EXHAUSTED past a
  // limit, or if the disk is full.
  absl::Status Append(std::string_view bytes);

  // Ends the last file. The graph that ChooseGraph chooses becomes model.onnx, and the files beside
  // it move to the top. The registry calls this.
  absl::Status Finish();

  // Empty for a check.
  const std::string& model_name() const { return model_name_; }
  // The trial that the new version will begin with, if any.
  const TrialPlan& trial() const { return trial_; }
  void set_trial(const TrialPlan& trial) { trial_ = trial; }
  int64_t bytes() const { return bytes_; }
  const Manifest& manifest() const { return manifest_; }
  StagingFolder& folder() { return *folder_; }
  // Hands over the staging folder, so that the files outlive the upload. The upload cannot be used
  // afterwards.
  absl::StatusOr<std::unique_ptr<StagingFolder>> ReleaseFolder();

 private:
  struct OpenFile;

  absl::Status Open(std::string_view path);
  absl::Status Write(std::string_view bytes);
  absl::Status NameMainFile();
  absl::Status Close();

  std::string model_name_;
  TrialPlan trial_;
  UploadLimits limits_;
  std::shared_ptr<void> slot_;
  std::unique_ptr<StagingFolder> folder_;
  std::unique_ptr<OpenFile> file_;
  Manifest manifest_;
  int64_t bytes_ = 0;
  absl::Status status_;
  std::function<void(const absl::Status&)> on_abandoned_;
};

}  // namespace onnxd
