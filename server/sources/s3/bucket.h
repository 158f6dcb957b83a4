// Lists and downloads the objects under one prefix of a bucket, with retries and verification.
#pragma once

#include <atomic>
#include <chrono>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/base/memory.h"
#include "server/sources/s3/client.h"
#include "server/sources/s3/location.h"
#include "server/sources/s3/replies.h"
#include "server/store/files.h"

namespace onnxd::s3 {

// Keys are relative to the prefix. An outage is UNAVAILABLE. Thread-safe.
class Bucket {
 public:
  Bucket(Location location, Client client)
      : location_(std::move(location)), client_(std::move(client)) {}

  // Every page, or an error. It gives up on a page after 10 s. `memory` receives reservations for
  // the result and for one copy of it.
  absl::StatusOr<Listing> List(const RunControl& control, std::vector<Reservation>& memory);

  // Writes the object to `file`, and returns its SHA-256. The length is checked, and so are
  // `sha256`, S3's checksum and an ETag that is an MD5, as far as they exist. DATA_LOSS if three
  // downloads were damaged, and ABORTED if the object is no longer the one that was listed.
  absl::StatusOr<std::string> Download(const std::string& key, const Object& object,
                                       std::string_view sha256, const Path& file,
                                       const RunControl& control);

  int64_t downloaded_bytes() const { return downloaded_bytes_; }
  int64_t failed_downloads() const { return failed_downloads_; }

 private:
  absl::StatusOr<ListingPage> ListPage(const std::string& token, const RunControl& control) const;

  const Location location_;
  const Client client_;
  // Without credentials, requests go unsigned, which a public bucket allows.
  std::atomic<bool> has_credentials_ = true;
  std::atomic<int64_t> downloaded_bytes_ = 0;
  std::atomic<int64_t> failed_downloads_ = 0;
};

// Sleeps, unless `control` ends that.
absl::Status Pause(std::chrono::milliseconds time, const RunControl& control);

}  // namespace onnxd::s3
