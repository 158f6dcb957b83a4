// Lists and downloads the files of a Hugging Face hub.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/common/json_reader.h"
#include "server/sources/http_get.h"
#include "server/store/files.h"

namespace onnxd {

struct HubFile {
  // The hub's URL for it, less the endpoint.
  std::string target;
  int64_t bytes = 0;
  // In hex: the SHA-256 of a file in LFS, or else Git's SHA-1.
  std::string hash;
};

// A repository at one commit.
struct HubSnapshot {
  std::string repository;
  std::string commit;
  std::vector<std::string> tags;
  // Paths that an upload could not have are left out.
  std::map<std::string, HubFile, std::less<>> files;
};

// What is not there is NOT_FOUND, and what needs a token PERMISSION_DENIED. A failure that may pass
// is tried again a few times, and is then UNAVAILABLE.
class Hub {
 public:
  // Reads HF_ENDPOINT, HF_TOKEN and HF_HUB_DOWNLOAD_TIMEOUT.
  static absl::StatusOr<Hub> FromEnvironment();

  // Its target has no slash at the end.
  const Url& endpoint() const { return endpoint_; }

  absl::StatusOr<HubSnapshot> List(const std::string& repository, std::string_view revision) const;

  // The verified content of a small file.
  absl::StatusOr<std::string> Read(const HubFile& file) const;

  // Completes the file `part`, which may hold the start from an earlier try, and verifies it.
  // `progress` is told how many bytes it holds.
  absl::Status Download(const HubFile& file, const Path& part,
                        absl::FunctionRef<void(int64_t)> progress) const;

 private:
  struct Page {
    JsonTree json;
    // The URL in the Link header, if another page follows.
    std::optional<Url> next;
  };

  Url UrlOf(std::string_view target) const;
  absl::Status Refusal(const HttpReply& reply) const;
  absl::StatusOr<std::unique_ptr<HttpReply>> GetWhole(const Url& url, std::string& body) const;
  absl::StatusOr<Page> GetPage(const Url& url) const;
  absl::Status Resume(const HubFile& file, const Path& part,
                      absl::FunctionRef<void(int64_t)> progress) const;

  Url endpoint_;
  GetOptions options_;
};

// Whether the file at `path` has the size and hash that the hub gives.
bool HasContentOf(const Path& path, const HubFile& file);

}  // namespace onnxd
