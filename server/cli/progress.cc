#include "server/cli/progress.h"

#include <unistd.h>

#include <algorithm>
#include <indicators/progress_bar.hpp>
#include <iostream>

#include "absl/strings/str_cat.h"
#include "engine/base/text.h"

namespace onnxd {

struct Progress::Bar : indicators::ProgressBar {
  Bar()
      : ProgressBar(indicators::option::BarWidth{30}, indicators::option::ShowPercentage{true},
                    indicators::option::Stream{std::cerr}) {}
};

Progress::Progress(int64_t total_bytes, std::string subject, std::string last_words)
    : total_bytes_(total_bytes), subject_(std::move(subject)), last_words_(std::move(last_words)) {
  if (isatty(STDERR_FILENO) != 0) bar_ = std::make_unique<Bar>();
}

Progress::~Progress() {
  if (bar_ != nullptr) std::cerr << "\r\033[K" << std::flush;
}

void Progress::Show(int64_t done_bytes) {
  const bool done = done_bytes >= total_bytes_;
  const auto now = std::chrono::steady_clock::now();
  if (bar_ == nullptr || (!done && now < next_drawing_)) return;
  next_drawing_ = now + std::chrono::milliseconds(50);
  bar_->set_option(indicators::option::PostfixText{
      done
          ? last_words_
          : absl::StrCat(HumanBytes(done_bytes), " of ", HumanBytes(total_bytes_), " ", subject_)});
  // At 100 the bar would end its line, and the bytes have yet to be checked.
  bar_->set_progress(done ? 99 : 99 * done_bytes / total_bytes_);
}

}  // namespace onnxd
