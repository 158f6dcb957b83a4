#include "server/api/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/api/audit.h"
#include "server/common/json_writer.h"

namespace onnxd {
namespace {

constexpr size_t kMaxNameBytes = 255;

bool IsName(std::string_view text) {
  return !text.empty() && text.size() <= kMaxNameBytes && Printable(text) == text;
}

bool Fits(uint64_t offset, uint64_t size, uint64_t whole) {
  return offset <= whole && size <= whole - offset;
}

// For what pread or pwrite returned.
absl::Status CopyError(const SharedRegion::Spec& spec, ssize_t result) {
  return Invalid("cannot use shared memory region %s: %s", Quoted(spec.name),
                 result == 0 ? "it has been truncated" : std::generic_category().message(errno));
}

std::string AuditText(std::string_view text) {
  return JsonWriter().String(text.substr(0, kMaxNameBytes)).Take();
}

}  // namespace

absl::StatusOr<SharedRegionPtr> SharedRegion::Open(Spec spec) {
  if (!IsName(spec.name)) {
    return Invalid("expected a region name of 1 to %d printable bytes, but got %s", kMaxNameBytes,
                   Quoted(spec.name));
  }
  const std::string_view file = absl::StripPrefix(spec.key, "/");
  if (!IsName(file) || absl::StrContains(file, '/') || file == "." || file == "..") {
    return Invalid("expected a shared memory key such as \"/inputs\", but got %s",
                   Quoted(spec.key));
  }
  // shm_open follows no link. With O_NONBLOCK it does not wait for a FIFO of that name either.
  const int descriptor = shm_open(spec.key.c_str(), O_RDWR | O_NONBLOCK, 0);
  if (descriptor < 0) {
    const std::string reason = std::generic_category().message(errno);
    return Invalid("Unable to open shared memory region: %s: %s", Quoted(spec.key), reason);
  }
  SharedRegionPtr region(new SharedRegion(std::move(spec), descriptor));
  RETURN_IF_ERROR(region->CheckObject());
  return region;
}

SharedRegion::~SharedRegion() { close(descriptor_); }

absl::Status SharedRegion::CheckObject() const {
  struct stat object{};
  if (fstat(descriptor_, &object) != 0 || !S_ISREG(object.st_mode)) {
    return Invalid("%s is not a shared memory object", Quoted(spec_.key));
  }
  if (Fits(spec_.offset, spec_.byte_size, object.st_size)) return absl::OkStatus();
  return Invalid("shared memory region %s takes %d bytes from offset %d, but %s has only %d",
                 Quoted(spec_.name), spec_.byte_size, spec_.offset, Quoted(spec_.key),
                 object.st_size);
}

absl::Status SharedRegion::CheckRange(int64_t offset, int64_t size) const {
  if (Fits(offset, size, spec_.byte_size)) return absl::OkStatus();
  return Invalid("%d bytes from offset %d do not fit in shared memory region %s, which has %d",
                 size, offset, Quoted(spec_.name), spec_.byte_size);
}

absl::Status SharedRegion::Read(int64_t offset, std::span<char> bytes) const {
  RETURN_IF_ERROR(CheckRange(offset, std::ssize(bytes)));
  for (auto at = static_cast<off_t>(spec_.offset + offset); !bytes.empty();) {
    const ssize_t size = TEMP_FAILURE_RETRY(pread(descriptor_, bytes.data(), bytes.size(), at));
    if (size <= 0) return CopyError(spec_, size);
    bytes = bytes.subspan(size);
    at += size;
  }
  return absl::OkStatus();
}

absl::Status SharedRegion::Write(int64_t offset, std::string_view bytes) const {
  RETURN_IF_ERROR(CheckRange(offset, std::ssize(bytes)));
  // A write past the end would make the object grow again.
  RETURN_IF_ERROR(CheckObject());
  for (auto at = static_cast<off_t>(spec_.offset + offset); !bytes.empty();) {
    const ssize_t size = TEMP_FAILURE_RETRY(pwrite(descriptor_, bytes.data(), bytes.size(), at));
    if (size <= 0) return CopyError(spec_, size);
    bytes.remove_prefix(size);
    at += size;
  }
  return absl::OkStatus();
}

absl::Status SharedMemory::Register(const Caller& caller, SharedRegion::Spec spec) {
  const std::string details =
      absl::StrCat("region=", AuditText(spec.name), " key=", AuditText(spec.key));
  absl::Status status = Add(std::move(spec));
  WriteAuditLog(caller, {.action = "register-shared-memory", .details = details}, status);
  return status;
}

absl::Status SharedMemory::Add(SharedRegion::Spec spec) {
  ASSIGN_OR_RETURN(const SharedRegionPtr region, SharedRegion::Open(std::move(spec)));
  const std::string& name = region->spec().name;
  const absl::MutexLock lock(mutex_);
  if (regions_.contains(name)) {
    return absl::AlreadyExistsError(
        absl::StrCat("shared memory region '", name, "' already in manager"));
  }
  if (regions_.size() == kMaxRegions) {
    return absl::ResourceExhaustedError(
        absl::StrCat(kMaxRegions, " shared memory regions are registered; unregister some"));
  }
  regions_[name] = region;
  return absl::OkStatus();
}

void SharedMemory::Unregister(const Caller& caller, const std::string& name) {
  WriteAuditLog(caller,
                {.action = "unregister-shared-memory", .details = "region=" + AuditText(name)},
                absl::OkStatus());
  // Closing an unlinked object frees its pages, which lookups should not wait for.
  decltype(regions_) removed;
  const absl::MutexLock lock(mutex_);
  if (name.empty()) {
    removed.swap(regions_);
  } else {
    removed.insert(regions_.extract(name));
  }
}

absl::StatusOr<std::vector<SharedRegionPtr>> SharedMemory::List(std::string_view name) const {
  std::vector<SharedRegionPtr> listed;
  if (!name.empty()) {
    ASSIGN_OR_RETURN(listed.emplace_back(), Find(name));
    return listed;
  }
  const absl::MutexLock lock(mutex_);
  for (const auto& [key, region] : regions_) listed.push_back(region);
  return listed;
}

absl::StatusOr<SharedRegionPtr> SharedMemory::Find(std::string_view name) const {
  const absl::MutexLock lock(mutex_);
  if (const auto found = regions_.find(name); found != regions_.end()) return found->second;
  return absl::NotFoundError(absl::StrCat("Unable to find system shared memory region: '",
                                          Printable(name.substr(0, kMaxNameBytes)), "'"));
}

absl::StatusOr<SharedMemory*> IfAllowed(SharedMemory* memory) {
  if (memory != nullptr) return memory;
  return Unsupported("shared memory is off: start the server with --allow-client-shm");
}

absl::Status UnregisterCudaMemory(SharedMemory* memory, std::string_view name) {
  if (memory != nullptr && name.empty()) return absl::OkStatus();
  return Unsupported("onnxd has no CUDA shared memory");
}

}  // namespace onnxd
