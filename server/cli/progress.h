#pragma once

#include <cstdint>
#include <memory>

namespace onnxd {

// A progress bar on standard error, if that is a terminal. It is erased at the end.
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
