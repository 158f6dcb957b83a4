#include "server/http/transport/compression.h"

#define ZLIB_CONST
#include <zlib.h>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "engine/base/memory.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/api/inflater.h"

namespace onnxd {
namespace {

// Added to the window size, this makes zlib write gzip.
constexpr int kGzipFormat = 16;

class Inflating final : public Exchange {
 public:
  explicit Inflating(std::unique_ptr<Exchange> inner) : inner_(std::move(inner)) {}

  Refusal Append(std::string_view piece) override {
    Refusal refusal;
    const absl::Status status = inflater_.Feed(piece, [&](std::string_view inflated) {
      refusal = inner_->Append(inflated);
      return !refusal;
    });
    if (status.ok()) return refusal;
    return ErrorResponse(At("the body is not compressed as its Content-Encoding says", status));
  }

  bool AppendMayBlock() const override { return true; }
  int64_t BufferedBytes() const override { return inner_->BufferedBytes(); }
  int64_t WorkingBytes(bool complete) const override { return inner_->WorkingBytes(complete); }

  void Finish(Respond respond) override {
    if (inflater_.ended()) return inner_->Finish(std::move(respond));
    respond(ErrorResponse(Invalid("the compressed body ends too early")));
  }

  void Cancel() override { inner_->Cancel(); }

 private:
  std::unique_ptr<Exchange> inner_;
  Inflater inflater_;
};

// Empty if the response should not be compressed.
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
  // Client libraries send a list of codings by default, and then small bodies are not worth it.
  // A single coding is a deliberate request, and is always honoured.
  constexpr size_t kWorthwhileBytes = 1400;
  if (response.stream != nullptr) return;
  const std::string& body = response.body;
  const bool is_default = accept_encoding.find(',') != std::string_view::npos;
  if (accept_encoding.empty() || (is_default && body.size() < kWorthwhileBytes)) return;
  const std::string coding = PreferredCoding(accept_encoding);
  if (coding.empty() || body.size() > INT32_MAX) return;
  // With no stream given, the bound holds for any settings.
  absl::StatusOr<Reservation> memory =
      Reservation::Make(static_cast<int64_t>(deflateBound(nullptr, body.size())));
  z_stream stream{};
  if (!memory.ok() || deflateInit2(&stream, Z_BEST_SPEED, Z_DEFLATED,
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
    if (response.memory.bytes() > 0) response.memory = *std::move(memory);
    response.headers.emplace_back("Content-Encoding", coding);
  }
  deflateEnd(&stream);
}

}  // namespace onnxd
