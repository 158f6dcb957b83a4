// Verifies an uploaded file many times faster than its SHA-256, which takes longer than a load.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "server/store/files.h"

struct evp_mac_ctx_st;

namespace onnxd {

// A 128-bit checksum (GMAC under a fixed key), kept in an extended attribute of the file beside the
// SHA-256 of the same bytes. So it is no part of the store's format: where a copy or the file
// system drops it, the SHA-256 is computed. Like the manifest, it detects damage, but not forgery.
class QuickChecksum {
 public:
  QuickChecksum();

  void Add(std::string_view bytes);

  // Each of these finalizes the checksum. `sha256` is in hex. A failure to attach is ignored.
  void Attach(const File& file, std::string_view sha256);
  bool Matches(std::string_view attached, std::string_view sha256);

  // The attribute that Attach gave the file for this SHA-256, or else empty.
  static std::string ReadAttached(const Path& path, std::string_view sha256);

 private:
  std::string Finish(std::string_view sha256);

  // Null once OpenSSL has failed.
  std::unique_ptr<evp_mac_ctx_st, void (*)(evp_mac_ctx_st*)> context_;
};

}  // namespace onnxd
