#include "server/http/transport/compression.h"

#define ZLIB_CONST
#include <zlib.h>

#include <array>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "engine/base/memory.h"
#include "engine/base/status.h"
#include "engine/base/text.h"

namespace onnxd {
namespace {

// What zlib adds to its window size, to write gzip, or to read either format.
constexpr int kGzipFormat = 16;
constexpr int kEitherFormat = 32;

class Inflating final : public Exchange {
 public:
  explicit Inflating(std::unique_ptr<Exchange> inner) : inner_(std::move(inner)) {
    inflateInit2(&stream_, MAX_WBITS + kEitherFormat);
  }
  ~Inflating() override { inflateEnd(&stream_); }

  Refusal Append(std::string_view piece) override {
    stream_.next_in = reinterpret_cast<const Bytef*>(piece.data());
    stream_.avail_in = piece.size();
    std::array<char, 32 << 10> out;
    do {
      // gzip files may be joined end to end.
      if (ended_ && stream_.avail_in == 0) break;
      if (ended_) inflateReset(&stream_);
      stream_.next_out = reinterpret_cast<Bytef*>(out.data());
      stream_.avail_out = out.size();
      const int result = inflate(&stream_, Z_NO_FLUSH);
      ended_ = result == Z_STREAM_END;
      if (result != Z_OK && result != Z_BUF_ERROR && !ended_) {
        return ErrorResponse(Invalid("the body is not compressed as its Content-Encoding says: %s",
                                     stream_.msg == nullptr ? zError(result) : stream_.msg));
      }
      if (Refusal refusal = inner_->Append({out.data(), out.size() - stream_.avail_out})) {
        return refusal;
      }
    } while (stream_.avail_in > 0 || stream_.avail_out == 0);
    return std::nullopt;
  }

  void Finish(Respond respond) override {
    if (ended_) return inner_->Finish(std::move(respond));
    respond(ErrorResponse(Invalid("the compressed body ends too early")));
  }

  void Cancel() override { inner_->Cancel(); }

 private:
  std::unique_ptr<Exchange> inner_;
  z_stream stream_{};
  bool ended_ = false;
};

// Empty for none.
std::string PreferredCoding(std::string_view accept_encoding) {
  std::string best;
  double best_weight = 0;
  for (const std::string_view item : absl::StrSplit(accept_encoding, ',')) {
    const std::pair<std::string_view, std::string_view> parts = absl::StrSplit(item, ';');
    const std::string coding = absl::AsciiStrToLower(absl::StripAsciiWhitespace(parts.first));
    double weight = 0;
    if (!absl::SimpleAtod(absl::StripPrefix(absl::StripAsciiWhitespace(parts.second), "q="),
                          &weight)) {
      weight = 1;
    }
    if ((coding == "gzip" || coding == "deflate" || coding == "identity") && weight > best_weight) {
      std::tie(best, best_weight) = std::pair(coding, weight);
    }
  }
  return best == "identity" ? "" : best;
}

}  // namespace

Admission WithInflation(std::string_view encoding, std::unique_ptr<Exchange> inner) {
  const std::string coding = absl::AsciiStrToLower(encoding);
  if (coding.empty() || coding == "identity") return inner;
  if (coding == "gzip" || coding == "deflate") return std::make_unique<Inflating>(std::move(inner));
  return ErrorResponse(
      Invalid("Content-Encoding is %s; expected gzip or deflate", Quoted(encoding)), 415);
}

void Compress(std::string_view accept_encoding, HttpResponse& response) {
  // A list of codings is a library's default, where one alone was asked for.
  constexpr size_t kWorthwhileBytes = 1400;
  const std::string& body = response.body;
  const bool is_default = accept_encoding.find(',') != std::string_view::npos;
  if (accept_encoding.empty() || (is_default && body.size() < kWorthwhileBytes)) return;
  const std::string coding = PreferredCoding(accept_encoding);
  const absl::StatusOr<Reservation> room = Reservation::Make(2 * std::ssize(body));
  z_stream stream{};
  if (coding.empty() || body.size() > INT32_MAX || !room.ok() ||
      deflateInit2(&stream, Z_BEST_SPEED, Z_DEFLATED,
                   MAX_WBITS + (coding == "gzip" ? kGzipFormat : 0), 8,
                   Z_DEFAULT_STRATEGY) != Z_OK) {
    return;
  }
  std::string packed(deflateBound(&stream, body.size()), '\0');
  stream.next_in = reinterpret_cast<const Bytef*>(body.data());
  stream.avail_in = body.size();
  stream.next_out = reinterpret_cast<Bytef*>(packed.data());
  stream.avail_out = packed.size();
  if (deflate(&stream, Z_FINISH) == Z_STREAM_END) {
    packed.resize(stream.total_out);
    response.body = std::move(packed);
    response.headers.emplace_back("Content-Encoding", coding);
  }
  deflateEnd(&stream);
}

}  // namespace onnxd
