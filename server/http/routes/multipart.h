#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/store/upload.h"

namespace onnxd {

// Hands the parts of a multipart/form-data body to an upload as they arrive. Each is a file, named
// by its filename or else by its field.
class MultipartReader {
 public:
  // Empty unless `content_type` is multipart/form-data.
  static std::string BoundaryOf(std::string_view content_type);

  MultipartReader(std::string_view boundary, Upload& upload);

  absl::Status Append(std::string_view piece);
  absl::Status Finish() const;

 private:
  enum class Place : uint8_t { kPreamble, kHeaders, kContent, kEnd };

  // Each consumes what it can from `rest`, and advances the parser's state when its part is done.
  absl::Status ReadContent(std::string_view& rest);
  absl::Status ReadHeaders(std::string_view& rest);

  std::string delimiter_;
  Upload& upload_;
  Place place_ = Place::kPreamble;
  // Starts with a CRLF, so that the first delimiter parses like the others.
  std::string pending_ = "\r\n";
};

struct FormField {
  std::string_view name;
  std::string_view content;
};

// The parts of a multipart/form-data body that is in memory, which they point into.
absl::StatusOr<std::vector<FormField>> SplitForm(std::string_view content_type,
                                                 std::string_view body);

}  // namespace onnxd
