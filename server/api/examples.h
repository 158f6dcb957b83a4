// Example requests: what the snippets send, and what the web page starts its form with.
#pragma once

#include <map>
#include <memory>
#include <string_view>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "onnxd/v1/admin.pb.h"
#include "server/lifecycle/model_version.h"

namespace onnxd {

class Registry;
struct VersionSource;

// Tries requests on a loaded version until it accepts one, which can take 5 seconds. A task needs
// no trial. `source` has the version's files, or an empty folder.
v1::Example FindExample(const ModelVersion& model, const VersionSource& source,
                        const RunControl& control);

// For a model that cannot be run here. Unless it has a task, the example says that it is a guess.
v1::Example GuessExample(const v1::Report& report);

// The examples of the versions that are served, each found when it is first asked for. Thread-safe.
class ExampleCache {
 public:
  explicit ExampleCache(Registry& registry) : registry_(registry) {}

  // Version 0 is the active one. Blocks for the search and, on demand, for the model's load.
  absl::StatusOr<v1::GetExampleResponse> Get(std::string_view name, int64_t version,
                                             const RunControl& control);

 private:
  Registry& registry_;
  absl::Mutex mutex_;
  std::map<std::weak_ptr<const ModelVersion>, v1::Example, std::owner_less<>> examples_
      ABSL_GUARDED_BY(mutex_);
};

}  // namespace onnxd
