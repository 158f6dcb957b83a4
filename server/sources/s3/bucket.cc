#include "server/sources/s3/bucket.h"

#include <fcntl.h>
#include <openssl/evp.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <array>
#include <random>
#include <thread>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/sources/s3/runtime.h"
#include "server/store/manifest.h"

namespace onnxd::s3 {
namespace {

using Clock = RunControl::Clock;
using std::chrono::milliseconds;

constexpr std::chrono::seconds kPageTime{10};
constexpr size_t kMaxKeys = 1'000'000;
constexpr int kMaxPages = 10'000;
constexpr size_t kMd5Bytes = 16;
// What a listed object takes beside its key and ETag.
constexpr int64_t kBytesPerListedObject = 160;

// Repeats `attempt` with jittered back-off. It sets its argument when bytes arrive: an attempt that
// has waited long for nothing is not repeated, so that an outage is known within 15 s.
absl::Status Retry(const RunControl& control,
                   absl::FunctionRef<absl::Status(Clock::time_point& last_progress)> attempt) {
  constexpr int kAttempts = 5;
  constexpr int kDamagedAttempts = 3;
  constexpr std::chrono::seconds kPatience{3};
  Clock::time_point last_progress = Clock::now();
  for (int attempts = 1, damaged = 0;; ++attempts) {
    absl::Status status = attempt(last_progress);
    const bool again = absl::IsDataLoss(status) ? ++damaged < kDamagedAttempts
                                                : absl::IsUnavailable(status) &&
                                                      Clock::now() - last_progress < kPatience;
    if (!again || attempts == kAttempts) return status;
    std::random_device random;
    const int longest = 50 << attempts;
    RETURN_IF_ERROR(
        Pause(milliseconds(std::uniform_int_distribution(longest / 2, longest)(random)), control));
  }
}

// Compares a download with its ETag, where that is the MD5 of the content.
class EtagCheck {
 public:
  explicit EtagCheck(std::string_view etag)
      : expected_(absl::AsciiStrToLower(absl::StripSuffix(absl::StripPrefix(etag, "\""), "\""))) {
    // A multipart upload's ETag ends in "-N". In FIPS mode there is no MD5.
    applies_ = expected_.size() == 2 * kMd5Bytes &&
               std::ranges::all_of(expected_, absl::ascii_isxdigit) &&
               EVP_DigestInit_ex(context_.get(), EVP_md5(), nullptr) == 1;
  }

  void Add(std::string_view bytes) {
    if (applies_) EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size());
  }

  bool Passes(Reply& reply) {
    const bool is_opaque =
        reply.headers["x-amz-server-side-encryption"].starts_with("aws:kms") ||
        reply.headers.contains("x-amz-server-side-encryption-customer-algorithm");
    if (!applies_ || is_opaque) return true;
    std::array<char, kMd5Bytes> md5{};
    EVP_DigestFinal_ex(context_.get(), reinterpret_cast<unsigned char*>(md5.data()), nullptr);
    return absl::BytesToHexString({md5.data(), md5.size()}) == expected_;
  }

 private:
  std::string expected_;
  std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context_{EVP_MD_CTX_new(), EVP_MD_CTX_free};
  bool applies_ = false;
};

RunControl Within(Clock::duration time, RunControl control) {
  control.deadline = std::min(control.deadline, Clock::now() + time);
  return control;
}

}  // namespace

absl::StatusOr<ListingPage> Bucket::ListPage(const std::string& token,
                                             const RunControl& control) const {
  const std::string target = absl::StrCat(
      "/", location_.bucket, "?", token.empty() ? "" : "continuation-token=", PercentEncode(token),
      token.empty() ? "" : "&",
      "encoding-type=url&list-type=2&prefix=", PercentEncode(location_.prefix));
  ListingPage page;
  RETURN_IF_ERROR(Retry(control, [&](Clock::time_point&) -> absl::Status {
    std::string xml;
    std::vector<Reservation> memory;
    const auto append = [&](std::string_view piece) -> absl::Status {
      // The library has a copy, and the parsed elements take about twice as much.
      ASSIGN_OR_RETURN(memory.emplace_back(), Reservation::Make(4 * std::ssize(piece)));
      xml += piece;
      return absl::OkStatus();
    };
    const Request request{.operation = "ListObjectsV2",
                          .target = target,
                          .is_signed = has_credentials_,
                          .consume = append};
    RETURN_IF_ERROR(client_.Get(request, control).status());
    ASSIGN_OR_RETURN(page, ParseListingPage(xml));
    return absl::OkStatus();
  }));
  return page;
}

absl::StatusOr<Listing> Bucket::List(const RunControl& control, std::vector<Reservation>& memory) {
  RunControl page_control = Within(kPageTime, control);
  const absl::StatusOr<bool> found = client_.runtime().HasCredentials(page_control);
  if (absl::IsDeadlineExceeded(found.status())) {
    return absl::UnavailableError("the search for AWS credentials timed out");
  }
  ASSIGN_OR_RETURN(has_credentials_, found);

  Listing listing;
  std::string token;
  for (int pages = 0; pages < kMaxPages && listing.size() <= kMaxKeys; ++pages) {
    absl::StatusOr<ListingPage> page = ListPage(token, page_control);
    if (absl::IsDeadlineExceeded(page.status())) {
      // The TLS library holds back a failed handshake for 10 s or more, against timing attacks.
      page = absl::UnavailableError(
          client_.endpoint().scheme == "https"
              ? "it timed out, or its TLS certificate is not trusted (see AWS_CA_BUNDLE)"
              : "it timed out");
    }
    if (absl::IsPermissionDenied(page.status()) && !has_credentials_) {
      return At("no AWS credentials were found, and without them", page.status());
    }
    RETURN_IF_ERROR(At("cannot list it at " + client_.endpoint().Origin(), page.status()));
    int64_t bytes = 0;
    for (auto& [key, object] : page->objects) {
      if (!key.starts_with(location_.prefix)) continue;
      bytes += kBytesPerListedObject + std::ssize(key) + std::ssize(object.etag);
      listing[key.substr(location_.prefix.size())] = std::move(object);
    }
    absl::StatusOr<Reservation> reserved = Reservation::Make(2 * bytes);
    RETURN_IF_ERROR(At("cannot keep its listing", reserved.status()));
    memory.push_back(*std::move(reserved));
    if (page->next_token.empty()) return listing;
    if (page->next_token == token) return absl::UnavailableError("its listing repeats a page");
    token = page->next_token;
    page_control = Within(kPageTime, control);
  }
  return absl::FailedPreconditionError("it has over a million keys; give a longer prefix");
}

absl::StatusOr<std::string> Bucket::Download(const std::string& key, const Object& object,
                                             std::string_view sha256, const Path& file,
                                             const RunControl& control) {
  std::string found;
  const auto download = [&](Clock::time_point& last_progress) -> absl::Status {
    ASSIGN_OR_RETURN(File output, File::Open(file, O_WRONLY | O_CREAT | O_TRUNC));
    Sha256 hash;
    EtagCheck etag(object.etag);
    int64_t bytes = 0;
    const auto write = [&](std::string_view piece) {
      last_progress = Clock::now();
      bytes += std::ssize(piece);
      if (bytes > object.bytes) return absl::DataLossError("the download is longer than listed");
      hash.Add(piece);
      etag.Add(piece);
      return output.Write(piece);
    };
    const Request request{.operation = "GetObject",
                          .target = PercentEncode(
                              absl::StrCat("/", location_.bucket, "/", location_.prefix, key), "/"),
                          .etag = object.etag,
                          .bytes = object.bytes,
                          .is_signed = has_credentials_,
                          .consume = write};
    ASSIGN_OR_RETURN(Reply reply, client_.Get(request, control));
    found = hash.Hex();
    if (bytes < object.bytes) return absl::DataLossError("the download is shorter than listed");
    if (!sha256.empty() && found != sha256) {
      return absl::DataLossError(absl::StrCat("the download does not match ", kManifestFile));
    }
    if (sha256.empty() && !reply.checksum_matched && !etag.Passes(reply)) {
      return absl::DataLossError("the download does not match the MD5 in its ETag");
    }
    return output.Close();
  };
  const std::string place = absl::StrCat("cannot fetch ", Quoted(location_.prefix + key));
  const absl::Status fetched = Retry(control, [&](Clock::time_point& last_progress) {
    absl::Status status = At(place, download(last_progress));
    if (absl::IsDataLoss(status)) spdlog::warn("{}", status.message());
    return status;
  });
  if (!fetched.ok() && control.Check().ok()) ++failed_downloads_;
  RETURN_IF_ERROR(fetched);
  downloaded_bytes_ += object.bytes;
  return found;
}

absl::Status Pause(milliseconds time, const RunControl& control) {
  for (const Clock::time_point end = Clock::now() + time; Clock::now() < end;) {
    RETURN_IF_ERROR(control.Check());
    std::this_thread::sleep_for(std::min<Clock::duration>(end - Clock::now(), milliseconds(50)));
  }
  return control.Check();
}

}  // namespace onnxd::s3
