// Runs admin calls on the registry, and writes each to the audit log.
#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <string_view>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "onnxd/v1/admin.pb.h"
#include "server/api/admin_verbs.h"
#include "server/api/examples.h"
#include "server/metrics/exposition.h"

namespace onnxd {

// Thread-safe. The caller has been authorized. All calls but BeginUpload can block for as long as a
// model takes to load, so make them from Api::InBackground.
class Admin {
 public:
  explicit Admin(Registry& registry) : registry_(registry), examples_(registry) {}

  // Runs a unary verb. `request` and `response` must be of that verb's message types.
  absl::Status Call(const Caller& caller, const AdminVerb& verb,
                    const google::protobuf::Message& request, google::protobuf::Message& response);

  // For the verbs that stream files: add them to the Upload, and then commit it. A check ignores
  // `name`, and its response has only the report.
  absl::StatusOr<std::unique_ptr<Upload>> BeginUpload(const Caller& caller, const AdminVerb& verb,
                                                      std::string_view name, int canary_percent = 0,
                                                      bool shadow = false);
  absl::StatusOr<v1::UploadModelResponse> Commit(const Caller& caller, const AdminVerb& verb,
                                                 std::unique_ptr<Upload> upload,
                                                 const RunControl& control, bool with_example);

  // Unlike the other calls, REST offers these to whoever may run a model.
  ExampleCache& examples() { return examples_; }
  // For the snippets that REST gives. 0 while the port is off.
  int grpc_port() const { return grpc_port_; }
  void set_grpc_port(int port) { grpc_port_ = port; }

  // Triton's model control calls, whose messages are defined in inference.proto.
  absl::Status Load(const Caller& caller, std::string_view name, const LoadOverrides& overrides);
  absl::Status Unload(const Caller& caller, std::string_view name, bool dependents = false);

  // Sets the members of `counts` that concern uploads.
  void FillUploadCounts(ServerCounts& counts) const;

 private:
  Registry& registry_;
  ExampleCache examples_;
  std::atomic<int> grpc_port_ = 0;
  mutable absl::Mutex mutex_;
  ServerCounts counts_ ABSL_GUARDED_BY(mutex_);
};

// Takes one parameter of a load call: "config" or "file:<version>/<name>", its bytes decoded.
absl::Status SetLoadParameter(std::string_view key, std::string value, LoadOverrides& overrides);

}  // namespace onnxd
