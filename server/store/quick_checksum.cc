#include "server/store/quick_checksum.h"

#include <openssl/core_names.h>
#include <openssl/evp.h>
#include <sys/xattr.h>

#include <array>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace onnxd {
namespace {

// Its value is the SHA-256 and the checksum, in hex, with a space between.
constexpr const char* kChecksumAttribute = "user.onnxd.gmac";

}  // namespace

QuickChecksum::QuickChecksum() : context_(nullptr, EVP_MAC_CTX_free) {
  static EVP_MAC* const gmac = EVP_MAC_fetch(nullptr, "GMAC", nullptr);
  if (gmac != nullptr) context_.reset(EVP_MAC_CTX_new(gmac));
  std::string cipher = "AES-128-GCM";
  std::array<unsigned char, 12> nonce{};
  const std::array<unsigned char, 16> key{};
  const std::array parameters = {
      OSSL_PARAM_construct_utf8_string(OSSL_MAC_PARAM_CIPHER, cipher.data(), 0),
      OSSL_PARAM_construct_octet_string(OSSL_MAC_PARAM_IV, nonce.data(), nonce.size()),
      OSSL_PARAM_construct_end()};
  if (context_ != nullptr &&
      EVP_MAC_init(context_.get(), key.data(), key.size(), parameters.data()) != 1) {
    context_ = nullptr;
  }
}

void QuickChecksum::Add(std::string_view bytes) {
  const auto* data = reinterpret_cast<const unsigned char*>(bytes.data());
  if (context_ != nullptr && EVP_MAC_update(context_.get(), data, bytes.size()) != 1) {
    context_ = nullptr;
  }
}

std::string QuickChecksum::Finish(std::string_view sha256) {
  std::array<char, 16> sum{};
  auto* const data = reinterpret_cast<unsigned char*>(sum.data());
  size_t size = 0;
  if (context_ == nullptr || EVP_MAC_final(context_.get(), data, &size, sum.size()) != 1) return "";
  return absl::StrCat(sha256, " ", absl::BytesToHexString({sum.data(), size}));
}

void QuickChecksum::Attach(const File& file, std::string_view sha256) {
  const std::string value = Finish(sha256);
  if (!value.empty()) fsetxattr(file.fd(), kChecksumAttribute, value.data(), value.size(), 0);
}

bool QuickChecksum::Matches(std::string_view attached, std::string_view sha256) {
  return !attached.empty() && Finish(sha256) == attached;
}

std::string QuickChecksum::ReadAttached(const Path& path, std::string_view sha256) {
  std::array<char, 128> buffer{};
  const ssize_t size = getxattr(path.c_str(), kChecksumAttribute, buffer.data(), buffer.size());
  const std::string value(buffer.data(), size < 0 ? 0 : size);
  return value.starts_with(sha256) ? value : "";
}

}  // namespace onnxd
