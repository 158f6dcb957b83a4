#include "server/sources/hub.h"

#include <fcntl.h>
#include <openssl/evp.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <thread>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/sources/network_settings.h"
#include "server/store/names.h"

namespace onnxd {
namespace {

constexpr int64_t kMaxSmallBytes = 64 << 20;
constexpr int kMaxPages = 1000;
constexpr size_t kMaxFiles = 1'000'000;
constexpr int kTries = 4;
constexpr size_t kSha1Digits = 40;
constexpr size_t kSha256Digits = 64;

bool IsHex(std::string_view text, size_t digits) {
  return text.size() == digits && std::ranges::all_of(text, absl::ascii_isxdigit);
}

// Hashes content as the hub does for `file`.
class ContentHash {
 public:
  explicit ContentHash(const HubFile& file) : expected_(file.hash) {
    const bool is_git = file.hash.size() == kSha1Digits;
    EVP_DigestInit_ex(context_.get(), is_git ? EVP_sha1() : EVP_sha256(), nullptr);
    if (is_git) Add(absl::StrCat("blob ", file.bytes) + '\0');
  }

  void Add(std::string_view bytes) { EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()); }

  bool Matches() {
    std::array<char, EVP_MAX_MD_SIZE> digest{};
    unsigned size = 0;
    EVP_DigestFinal_ex(context_.get(), reinterpret_cast<unsigned char*>(digest.data()), &size);
    return absl::BytesToHexString({digest.data(), size}) == expected_;
  }

 private:
  std::string expected_;
  std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context_{EVP_MD_CTX_new(), EVP_MD_CTX_free};
};

absl::Status WrongContent(const HubFile& file) {
  if (file.hash.empty()) return absl::DataLossError("the hub lists no hash to verify it with");
  return absl::DataLossError(absl::StrFormat(
      "what arrived does not have the size (%d bytes) and hash (%s) that the hub lists", file.bytes,
      file.hash));
}

// `attempt` may reset the count of failures, if it got somewhere.
absl::Status Persist(absl::FunctionRef<absl::Status(int& failures)> attempt) {
  for (int failures = 0;;) {
    absl::Status status = attempt(failures);
    if (!absl::IsUnavailable(status) || ++failures == kTries) return status;
    std::this_thread::sleep_for(std::chrono::milliseconds(50 << (2 * failures - 1)));
  }
}

// The reference in `<...>; rel="next"`. Empty if there is none.
std::string_view NextLink(std::string_view header) {
  for (const std::string_view link : absl::StrSplit(header, '<')) {
    const size_t end = link.find('>');
    if (end == std::string_view::npos) continue;
    const std::string parameters = absl::StrReplaceAll(link.substr(end), {{"\"", ""}, {" ", ""}});
    if (absl::StrContainsIgnoreCase(parameters, ";rel=next")) return link.substr(0, end);
  }
  return {};
}

absl::Status Malformed(const absl::Status& why) {
  return absl::FailedPreconditionError(
      absl::StrCat("the reply is not that of a hub (see HF_ENDPOINT): ", why.message()));
}

absl::Status AddEntries(const JsonValue& page, HubSnapshot& snapshot) {
  const auto* entries = page.As<JsonValue::Array>();
  if (entries == nullptr) return Invalid("expected a list of files, but got %s", page.KindName());
  for (const JsonValue& entry : *entries) {
    ASSIGN_OR_RETURN(const std::string* type, entry.Required<std::string>("type"));
    if (*type != "file") continue;
    ASSIGN_OR_RETURN(const std::string* path, entry.Required<std::string>("path"));
    if (CleanRelativePath(*path).value_or("/") != *path || *path == "/") continue;
    const JsonValue* lfs = entry.Find("lfs");
    const JsonValue& content = lfs != nullptr ? *lfs : entry;
    ASSIGN_OR_RETURN(const int64_t* bytes, content.Required<int64_t>("size"));
    if (*bytes < 0) return Invalid("the size of %s is negative", Quoted(*path));
    ASSIGN_OR_RETURN(const std::string hash, content.Get<std::string>("oid", ""));
    // A gated repository hides its hashes from those who may not download it.
    const bool has_hash = IsHex(hash, lfs != nullptr ? kSha256Digits : kSha1Digits);
    snapshot.files[*path] = {
        .target = absl::StrCat("/", snapshot.repository, "/resolve/", snapshot.commit, "/",
                               PercentEncode(*path, "/")),
        .bytes = *bytes,
        .hash = has_hash ? absl::AsciiStrToLower(hash) : ""};
  }
  return absl::OkStatus();
}

int64_t SizeOnDisk(const Path& path) { return Stat(path).value_or(FileInfo{}).bytes; }

}  // namespace

absl::StatusOr<Hub> Hub::FromEnvironment() {
  const std::string named = EnvironmentValue("HF_ENDPOINT");
  absl::StatusOr<Url> url = Url::Parse(named.empty() ? "https://huggingface.co" : named);
  RETURN_IF_ERROR(At("HF_ENDPOINT", url.status()));
  if ((url->scheme != "https" && url->scheme != "http") || !url->user.empty()) {
    return Invalid("HF_ENDPOINT: expected https://HOST or http://HOST, with any token in HF_TOKEN");
  }
  while (url->target.ends_with('/')) url->target.pop_back();
  Hub hub;
  hub.endpoint_ = *std::move(url);
  hub.options_ = {.token = EnvironmentValue("HF_TOKEN"), .token_origin = hub.endpoint_.Origin()};
  if (!std::ranges::all_of(hub.options_.token, absl::ascii_isgraph)) {
    return Invalid("HF_TOKEN: expected a token, one word of printable ASCII");
  }
  if (const std::string text = EnvironmentValue("HF_HUB_DOWNLOAD_TIMEOUT"); !text.empty()) {
    int seconds = 0;
    if (!absl::SimpleAtoi(text, &seconds) || seconds < 1) {
      return Invalid("HF_HUB_DOWNLOAD_TIMEOUT is %s; expected whole seconds", Quoted(text));
    }
    hub.options_.timeout = std::chrono::seconds(std::min(seconds, 86'400));
  }
  return hub;
}

Url Hub::UrlOf(std::string_view target) const {
  Url url = endpoint_;
  url.target += target;
  return url;
}

absl::Status Hub::Refusal(const HttpReply& reply) const {
  const int status = reply.status();
  const std::string code = reply.Header("X-Error-Code");
  const bool has_token = !options_.token.empty();
  const std::string_view advice =
      has_token ? "check that HF_TOKEN is valid and may read it" : "set HF_TOKEN to a token for it";
  if (code == "RevisionNotFound") return absl::NotFoundError("there is no such revision");
  if (code == "EntryNotFound") return absl::NotFoundError("the hub does not have the file");
  if (code == "GatedRepo") {
    return absl::PermissionDeniedError(
        absl::StrCat("the repository is gated. Accept its terms on its page, and ", advice));
  }
  const bool from_hub = reply.url().Origin() == endpoint_.Origin();
  if (code == "RepoNotFound" || (status == 401 && from_hub)) {
    return absl::NotFoundError(
        absl::StrCat("there is no such repository, or it is private. If it is, ", advice));
  }
  std::string message = absl::StrCat(reply.url().Origin(), " answered ", status);
  std::string reason = reply.Header("X-Error-Message");
  if (has_token) absl::StrReplaceAll({{options_.token, "..."}}, &reason);
  if (!reason.empty()) absl::StrAppend(&message, ": ", Quoted(reason));
  if (status == 404) return absl::NotFoundError(message);
  if (status == 401 || status == 403) return absl::PermissionDeniedError(message);
  if (status == 429) {
    return absl::UnavailableError(message +
                                  ". That is a rate limit, so try again in a few minutes");
  }
  if (status == 408 || status >= 500) return absl::UnavailableError(message);
  return absl::FailedPreconditionError(message);
}

absl::StatusOr<std::unique_ptr<HttpReply>> Hub::GetWhole(const Url& url, std::string& body) const {
  std::unique_ptr<HttpReply> reply;
  RETURN_IF_ERROR(Persist([&](int& /*failures*/) -> absl::Status {
    body.clear();
    ASSIGN_OR_RETURN(reply, HttpGet(url, 0, options_));
    if (reply->status() != 200) return Refusal(*reply);
    return reply->ReadBody([&](std::string_view piece) {
      body += piece;
      if (std::ssize(body) <= kMaxSmallBytes) return absl::OkStatus();
      return absl::FailedPreconditionError("the reply is larger than " +
                                           HumanBytes(kMaxSmallBytes));
    });
  }));
  return reply;
}

absl::StatusOr<Hub::Page> Hub::GetPage(const Url& url) const {
  std::string body;
  ASSIGN_OR_RETURN(const std::unique_ptr<HttpReply> reply, GetWhole(url, body));
  absl::StatusOr<JsonTree> json = ParseJsonFile(std::move(body));
  // The parser's message quotes the text, and an error page may repeat the request's token.
  if (absl::IsInvalidArgument(json.status())) return Malformed(Invalid("it is not JSON"));
  RETURN_IF_ERROR(json.status());
  Page page{.json = *std::move(json)};
  if (const std::string links = reply->Header("Link"); !NextLink(links).empty()) {
    ASSIGN_OR_RETURN(page.next, NextUrl(reply->url(), NextLink(links)));
  }
  return page;
}

absl::StatusOr<HubSnapshot> Hub::List(const std::string& repository,
                                      std::string_view revision) const {
  const std::string api = "/api/models/" + repository;
  ASSIGN_OR_RETURN(const Page about, GetPage(UrlOf(api + "/revision/" + PercentEncode(revision))));
  HubSnapshot snapshot{.repository = repository,
                       .commit = about.json.root.Get<std::string>("sha", "").value_or("")};
  if (snapshot.commit.empty() || !std::ranges::all_of(snapshot.commit, absl::ascii_isalnum)) {
    return Malformed(Invalid("it names no commit"));
  }
  if (const auto* tags = about.json.root.Optional<JsonValue::Array>("tags").value_or(nullptr)) {
    for (const JsonValue& tag : *tags) {
      if (const auto* text = tag.As<std::string>()) snapshot.tags.push_back(*text);
    }
  }
  std::optional<Url> url = UrlOf(api + "/tree/" + snapshot.commit + "?recursive=true");
  for (int pages = 0; url; ++pages) {
    if (pages == kMaxPages || snapshot.files.size() > kMaxFiles) {
      return Malformed(Invalid("its list of files does not end"));
    }
    ASSIGN_OR_RETURN(Page page, GetPage(*url));
    const absl::Status status = AddEntries(page.json.root, snapshot);
    if (!status.ok()) return Malformed(status);
    url = std::move(page.next);
  }
  return snapshot;
}

absl::StatusOr<std::string> Hub::Read(const HubFile& file) const {
  std::string content;
  RETURN_IF_ERROR(GetWhole(UrlOf(file.target), content).status());
  ContentHash hash(file);
  hash.Add(content);
  if (!hash.Matches()) return WrongContent(file);
  return content;
}

absl::Status Hub::Resume(const HubFile& file, const Path& part,
                         absl::FunctionRef<void(int64_t)> progress) const {
  ASSIGN_OR_RETURN(File output, File::Open(part, O_WRONLY | O_CREAT | O_APPEND));
  int64_t done = SizeOnDisk(part);
  progress(done);
  if (done >= file.bytes) return absl::OkStatus();
  ASSIGN_OR_RETURN(auto reply, HttpGet(UrlOf(file.target), done, options_));
  const bool continues =
      reply->status() == 206 &&
      reply->Header("Content-Range").starts_with(absl::StrCat("bytes ", done, "-"));
  if (!continues) {
    // A server may ignore the range, refuse it, or send another.
    if (reply->status() == 206 || reply->status() == 416) {
      ASSIGN_OR_RETURN(reply, HttpGet(UrlOf(file.target), 0, options_));
    }
    if (reply->status() != 200) return Refusal(*reply);
    if (ftruncate(output.fd(), 0) != 0) return FileError("write", part);
    done = 0;
  }
  if (file.hash.empty()) return WrongContent(file);
  RETURN_IF_ERROR(reply->ReadBody([&](std::string_view piece) {
    done += std::ssize(piece);
    if (done > file.bytes) return WrongContent(file);
    progress(done);
    return output.Write(piece);
  }));
  RETURN_IF_ERROR(output.Close());
  if (done == file.bytes) return absl::OkStatus();
  return absl::UnavailableError(
      absl::StrFormat("only %d of its %d bytes arrived", done, file.bytes));
}

absl::Status Hub::Download(const HubFile& file, const Path& part,
                           absl::FunctionRef<void(int64_t)> progress) const {
  int64_t furthest = SizeOnDisk(part);
  const bool resumed = furthest > 0;
  absl::Status status = Persist([&](int& failures) {
    absl::Status outcome = Resume(file, part, progress);
    if (SizeOnDisk(part) > furthest) {
      furthest = SizeOnDisk(part);
      failures = 0;
    }
    return outcome;
  });
  if (status.ok() && !HasContentOf(part, file)) status = WrongContent(file);
  if (!absl::IsDataLoss(status)) return status;
  if (unlink(part.c_str()) != 0) return FileError("remove", part);
  // What an earlier pull left may have been damaged since.
  return resumed ? Download(file, part, progress) : status;
}

bool HasContentOf(const Path& path, const HubFile& file) {
  if (SizeOnDisk(path) != file.bytes) return false;
  ContentHash hash(file);
  const absl::Status status = ReadInPieces(path, [&](std::string_view piece) {
    hash.Add(piece);
    return absl::OkStatus();
  });
  return status.ok() && hash.Matches();
}

}  // namespace onnxd
