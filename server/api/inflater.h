#pragma once

#include <memory>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

struct z_stream_s;

namespace onnxd {

// Decompresses gzip or zlib data piece by piece, so that its user can stop at a limit.
class Inflater {
 public:
  Inflater();
  ~Inflater();

  // Calls `use` with each part of what `input` decompresses to, until that returns false.
  // Returns INVALID_ARGUMENT, with zlib's message, for corrupt data.
  absl::Status Feed(std::string_view input, absl::FunctionRef<bool(std::string_view)> use);

  // Whether the input so far ends where a compressed stream does.
  bool ended() const { return ended_; }

 private:
  std::unique_ptr<z_stream_s> stream_;
  bool ended_ = false;
};

}  // namespace onnxd
