// Content-Encoding and Accept-Encoding: gzip, and deflate in zlib's format.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include "server/http/transport/message.h"

namespace onnxd {

// Puts an inflater in front of `inner` if `encoding` asks for one. It works piece by piece, so the
// limits of `inner` bound what a small body can grow to.
Admission WithInflation(std::string_view encoding, std::unique_ptr<Exchange> inner);

// Compresses the body if `accept_encoding` allows it and it is worth the time.
void Compress(std::string_view accept_encoding, HttpResponse& response);

}  // namespace onnxd
