// The protocol-independent server API. gRPC and REST each authorize the caller, decode the request,
// call this, and encode the result. Descriptions of models come as the messages of inference.proto,
// which are the schema of the REST bodies too.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/api/access.h"
#include "server/api/inference.h"
#include "server/api/task_choice.h"
#include "server/lifecycle/registry.h"
#include "server/scheduler/scheduler_options.h"

namespace inference {
class ModelConfig;
class ModelMetadataResponse;
class ModelStatisticsResponse;
class RepositoryIndexResponse;
class ServerMetadataResponse;
}  // namespace inference

namespace onnxd {

class Admin;
class SharedMemory;
class Telemetry;
class TransferGate;
class WorkerPool;

using ModelCallback = std::function<void(absl::StatusOr<ModelVersionPtr>)>;

struct ApiOptions {
  RegistryOptions registry;
  SchedulerOptions scheduler;
  AccessOptions access;
  // If set, the server reports not ready while any model's last load has failed.
  bool strict_readiness = false;
  // Unready while no model is loaded.
  bool require_model = false;
  // As ServerMetadata gives it.
  std::string server_name = "onnxd";
  // For task routes, when a request names no model.
  std::string default_model;
  // The access log and traces. Null turns them off.
  std::shared_ptr<Telemetry> telemetry;
  // Whether clients may pass tensors in shared memory.
  bool allow_shared_memory = false;
};

// Thread-safe. A `version` string is passed as the client sent it; empty means the active version.
class Api {
 public:
  // Reads no model yet, so that the listeners can answer liveness probes while models load.
  static absl::StatusOr<std::unique_ptr<Api>> Create(ApiOptions options);
  // Waits for background tasks. Every inference callback must have been called.
  virtual ~Api() = default;

  // Loads the startup models and marks the server ready. The status names the models that failed.
  virtual absl::Status Start() = 0;
  // Marks the server not ready, permanently. Calls are still served.
  virtual void BeginDrain() = 0;
  // Fails queued, running and future inference requests with UNAVAILABLE.
  virtual void Abort() = 0;

  // Call it about ten times a second.
  virtual void Tick() = 0;

  // Shared by the transports: the queue of large requests, and the threads that decode and encode
  // what would take a network thread too long.
  virtual TransferGate& transfers() = 0;
  virtual WorkerPool& codec_threads() = 0;
  virtual Telemetry& telemetry() = 0;
  // Null unless ApiOptions::allow_shared_memory.
  virtual SharedMemory* shared_memory() = 0;

  // Call this before any other method. Refused admin calls are logged.
  virtual absl::Status Authorize(const Caller& caller, Privilege needed) const = 0;

  // Privilege::kNone.

  virtual bool Ready() const = 0;
  // In Prometheus's text format, version 0.0.4.
  virtual std::string MetricsText() const = 0;

  // Privilege::kInference. The calls below never wait for a load.

  // Calls `done` once: on another thread or, for a refusal or a very short run, before it returns.
  // `pieces` is as for SubmitRequest.
  virtual void Infer(InferRequest request, InferCallback done,
                     std::shared_ptr<PieceSink> pieces = nullptr) = 0;
  // Call this before any method below that names a model. It calls `then` at once, unless the store
  // has a version that is not loaded yet (as just after an upload to another replica). In that case
  // `then` runs on another thread, once the version has loaded or about 250 ms have passed. `then`
  // gets UNAVAILABLE if too many calls are waiting.
  virtual void AwaitModel(const std::string& name, std::string_view version,
                          std::function<void(const absl::Status&)> then) = 0;
  // Like AwaitModel, for the calls that show a model's tensors or task. In on-demand mode, `then`
  // also waits for the version's first load, as long as `control` allows.
  virtual void AwaitDescription(const std::string& name, std::string_view version,
                                const RunControl& control,
                                std::function<void(const absl::Status&)> then) = 0;
  // Gives `then` the version that should answer one request, for SubmitRequest. That is the canary
  // for its share of the calls. `then` runs at once if the version is in memory, and else on
  // another thread. A failure counts as a request that reached no model.
  virtual void Acquire(const std::string& name, std::string_view version, const RunControl& control,
                       ModelCallback then) = 0;
  // Like Acquire, with the model that ChooseModel chooses.
  virtual void AcquireForTask(const std::string& name, const TaskNeed& need,
                              std::string_view version, const RunControl& control,
                              ModelCallback then) = 0;
  // Describes a version, but is not for running it. NOT_FOUND or UNAVAILABLE if there is none.
  virtual absl::StatusOr<ModelVersionPtr> Find(std::string_view name, std::string_view version) = 0;
  // Every version that Find would give, of one model or, if the name is empty, of all.
  virtual std::vector<ModelVersionPtr> LoadedVersions(std::string_view name) const = 0;
  // The active version of each loaded model, by name.
  virtual std::vector<ModelVersionPtr> ActiveModels() const = 0;
  // The model that should answer a task route; see ChooseModel. A failure counts as a request that
  // reached no model.
  virtual absl::StatusOr<ModelVersionPtr> FindForTask(std::string_view name, const TaskNeed& need,
                                                      std::string_view version = "") = 0;
  // False for a stored version that is not loaded, and NOT_FOUND for an unknown one.
  virtual absl::StatusOr<bool> ModelReady(std::string_view name, std::string_view version) = 0;
  virtual void ServerMetadata(inference::ServerMetadataResponse& out) const = 0;
  virtual absl::Status ModelMetadata(std::string_view name, std::string_view version,
                                     inference::ModelMetadataResponse& out) = 0;
  virtual absl::Status ModelConfig(std::string_view name, std::string_view version,
                                   inference::ModelConfig& out) = 0;
  // An empty name means every model, and an empty version every version. Every submessage of the
  // response is set.
  virtual absl::Status ModelStatistics(std::string_view name, std::string_view version,
                                       inference::ModelStatisticsResponse& out) = 0;
  virtual void RepositoryIndex(bool ready_only, inference::RepositoryIndexResponse& out) const = 0;

  // Privilege::kAdmin.

  virtual Admin& admin() = 0;
  // For work that blocks, as admin calls do. Runs `task` on a thread of its own, or drops it and
  // returns UNAVAILABLE if too many tasks are running.
  virtual absl::Status InBackground(std::function<void()> task) = 0;
};

}  // namespace onnxd
