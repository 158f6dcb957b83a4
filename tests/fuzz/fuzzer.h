// What all the fuzzers share.
#pragma once

#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <string>
#include <string_view>

#include "absl/status/status.h"

namespace onnxd::fuzz {

// Small, so that no honest piece of work takes long in an unoptimized build.
inline constexpr int64_t kMemoryBudget = 8 << 20;

inline std::string_view AsText(const uint8_t* data, size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

// Makes libFuzzer keep the input as a find.
inline void Require(bool holds, std::string_view broken_promise) {
  if (holds) return;
  std::cerr << "broken promise: " << broken_promise << "\n";
  std::abort();
}

// Whatever is wrong with an input, the fault must not be given as ours.
inline void RequireNotInternal(const absl::Status& status) {
  Require(!absl::IsInternal(status) && !absl::IsUnknown(status), status.ToString());
}

// A new, empty folder under the temporary one, which whoever starts the fuzzer removes.
inline std::filesystem::path MakeScratchFolder() {
  std::string path = std::filesystem::temp_directory_path() / "onnxd-fuzz-XXXXXX";
  Require(mkdtemp(path.data()) != nullptr, "there is a temporary folder");
  return path;
}

}  // namespace onnxd::fuzz
