#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>

namespace onnxd {

// A progress bar on standard error, if that is a terminal. It is erased at the end.
class Progress {
 public:
  // `subject` follows the counts, and `last_words` replace both once every byte has moved.
  Progress(int64_t total_bytes, std::string subject, std::string last_words);
  ~Progress();

  void Show(int64_t done_bytes);

 private:
  struct Bar;

  std::unique_ptr<Bar> bar_;
  int64_t total_bytes_;
  std::string subject_;
  std::string last_words_;
  std::chrono::steady_clock::time_point next_drawing_;
};

}  // namespace onnxd
