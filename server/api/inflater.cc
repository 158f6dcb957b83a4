#include "server/api/inflater.h"

#define ZLIB_CONST
#include <zlib.h>

#include <array>

namespace onnxd {

Inflater::Inflater() : stream_(std::make_unique<z_stream>()) {
  // Added to the window size, this makes zlib detect the format.
  constexpr int kEitherFormat = 32;
  inflateInit2(stream_.get(), MAX_WBITS + kEitherFormat);
}

Inflater::~Inflater() { inflateEnd(stream_.get()); }

absl::Status Inflater::Feed(std::string_view input, absl::FunctionRef<bool(std::string_view)> use) {
  z_stream& stream = *stream_;
  stream.next_in = reinterpret_cast<const Bytef*>(input.data());
  stream.avail_in = input.size();
  std::array<char, 32 << 10> out;
  do {
    // A gzip stream may consist of several concatenated members.
    if (ended_ && stream.avail_in == 0) break;
    if (ended_) inflateReset(&stream);
    stream.next_out = reinterpret_cast<Bytef*>(out.data());
    stream.avail_out = out.size();
    const int result = inflate(&stream, Z_NO_FLUSH);
    ended_ = result == Z_STREAM_END;
    if (result != Z_OK && result != Z_BUF_ERROR && !ended_) {
      return absl::InvalidArgumentError(stream.msg == nullptr ? zError(result) : stream.msg);
    }
    if (!use({out.data(), out.size() - stream.avail_out})) break;
  } while (stream.avail_in > 0 || stream.avail_out == 0);
  return absl::OkStatus();
}

}  // namespace onnxd
