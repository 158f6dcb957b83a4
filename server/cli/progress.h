#pragma once

#include <cstdint>
#include <memory>

namespace onnxd {

// A bar on standard error, if that is a terminal. It leaves nothing behind.
class Progress {
 public:
  explicit Progress(int64_t total_bytes);
  ~Progress();

  void Add(int64_t bytes);

 private:
  struct Bar;

  std::unique_ptr<Bar> bar_;
  int64_t total_bytes_;
  int64_t sent_bytes_ = 0;
};

}  // namespace onnxd
