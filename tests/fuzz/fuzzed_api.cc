#include "tests/fuzz/fuzzed_api.h"

#include <set>

#include "engine/base/memory.h"
#include "server/api/admin.h"
#include "server/metrics/logging.h"
#include "tests/fuzz/fuzzer.h"

namespace onnxd::fuzz {
namespace {

namespace fs = std::filesystem;

struct Fixture {
  fs::path originals;
  fs::path store = MakeScratchFolder();
  std::unique_ptr<Api> api;
  // The loaded version of each of the repository's models. Any change replaces it.
  std::map<std::string, ModelVersionPtr> loaded;

  Fixture() {
    const char* folder = std::getenv("ONNXD_FUZZ_MODELS");
    Require(folder != nullptr, "ONNXD_FUZZ_MODELS names a model repository");
    originals = folder;
    SetUpLogging({.level = LogLevel::kOff}).IgnoreError();
    SetMemoryBudget(4 * kMemoryBudget);
    ApiOptions options{.registry = {.root = store, .poll_interval = {}},
                       .scheduler = {.threads = 2, .max_run_time = std::chrono::milliseconds(100)}};
    options.registry.load.limits = {.max_nodes = 2000, .max_folding_seconds = 1};
    api = *Api::Create(options);
    Require(api->Start().ok(), "an empty store opens");
    for (const fs::path model : fs::directory_iterator(originals)) Install(model.filename());
  }

  void Install(const std::string& name) {
    fs::copy(originals / name, store / name, fs::copy_options::recursive);
    const absl::Status status = api->admin().Load({}, name, {});
    Require(status.ok(), status.message());
    loaded[name] = *api->Find(name, "");
  }

  void Remove(const std::string& name) const {
    std::ignore = api->admin().Unload({}, name);
    v1::DeleteModelRequest request;
    request.set_name(name);
    v1::DeleteModelResponse response;
    const AdminVerb& verb = *std::ranges::find(AdminVerbs(), "DeleteModel", &AdminVerb::rpc);
    std::ignore = api->admin().Call({}, verb, request, response);
    fs::remove_all(store / name);
    fs::remove(store / ".onnxd" / "models" / name);
  }
};

Fixture& TheFixture() {
  static auto* const fixture = new Fixture;
  return *fixture;
}

}  // namespace

Api& FuzzedApi() { return *TheFixture().api; }

void RestoreModels() {
  Fixture& fixture = TheFixture();
  std::set<std::string> added;
  for (const fs::path folder : fs::directory_iterator(fixture.store)) {
    const std::string name = folder.filename();
    if (name != ".onnxd" && !fixture.loaded.contains(name)) added.insert(name);
  }
  for (const std::string& name : added) fixture.Remove(name);
  for (const auto& [name, version] : fixture.loaded) {
    if (fixture.api->Find(name, "").value_or(nullptr) == version) continue;
    fixture.Remove(name);
    fixture.Install(name);
  }
}

}  // namespace onnxd::fuzz
