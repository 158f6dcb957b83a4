#pragma once

#include <deque>
#include <string>
#include <string_view>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "engine/tensor/tensor.h"

namespace onnxd {

// NumPy's .npz: an uncompressed zip archive of .npy files.
class NpzArchive {
 public:
  // The array's key is the name made printable. A duplicate key gets the suffix "#2", "#3" and so
  // on.
  absl::Status Add(std::string_view name, const Tensor& tensor);
  absl::Status Save(const std::string& path) const;

  int64_t size() const { return std::ssize(files_); }

 private:
  std::deque<std::pair<std::string, std::string>> files_;
  absl::flat_hash_map<std::string, int> uses_;
};

}  // namespace onnxd
