// Triton's system shared memory: the regions that clients have registered. They are read and
// written through descriptors. A mapping could be rewritten after its content has been checked, or
// be truncated, which raises SIGBUS.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/api/access.h"

namespace onnxd {

// A range of a shared memory object. Thread-safe.
class SharedRegion {
 public:
  struct Spec {
    std::string name;
    // As shm_open takes it.
    std::string key;
    uint64_t offset = 0;
    uint64_t byte_size = 0;
  };

  static absl::StatusOr<std::shared_ptr<const SharedRegion>> Open(Spec spec);
  SharedRegion(const SharedRegion&) = delete;
  SharedRegion& operator=(const SharedRegion&) = delete;
  ~SharedRegion();

  const Spec& spec() const { return spec_; }

  // Offsets count from the start of the region. Read and Write fail if the object has shrunk.
  absl::Status CheckRange(int64_t offset, int64_t size) const;
  absl::Status Read(int64_t offset, std::span<char> bytes) const;
  absl::Status Write(int64_t offset, std::string_view bytes) const;

 private:
  SharedRegion(Spec spec, int descriptor) : spec_(std::move(spec)), descriptor_(descriptor) {}

  absl::Status CheckObject() const;

  const Spec spec_;
  const int descriptor_;
};

using SharedRegionPtr = std::shared_ptr<const SharedRegion>;

// Thread-safe. An empty name stands for every region.
class SharedMemory {
 public:
  // Each holds a descriptor.
  static constexpr size_t kMaxRegions = 1024;

  // Both are admin calls, and are audited. Requests keep the regions that they have found.
  absl::Status Register(const Caller& caller, SharedRegion::Spec spec);
  void Unregister(const Caller& caller, const std::string& name);

  absl::StatusOr<std::vector<SharedRegionPtr>> List(std::string_view name) const;
  absl::StatusOr<SharedRegionPtr> Find(std::string_view name) const;

 private:
  absl::Status Add(SharedRegion::Spec spec);

  mutable absl::Mutex mutex_;
  std::map<std::string, SharedRegionPtr, std::less<>> regions_ ABSL_GUARDED_BY(mutex_);
};

// `memory` is what Api::shared_memory gives. UNIMPLEMENTED, naming the flag, if that is null.
absl::StatusOr<SharedMemory*> IfAllowed(SharedMemory* memory);

// There are no CUDA regions, so only a call for all of them succeeds. perf_analyzer makes that one.
absl::Status UnregisterCudaMemory(SharedMemory* memory, std::string_view name);

}  // namespace onnxd
