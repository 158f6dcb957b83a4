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

Progress::Progress(int64_t total_bytes) : total_bytes_(total_bytes) {
  if (isatty(STDERR_FILENO) != 0) bar_ = std::make_unique<Bar>();
}

Progress::~Progress() {
  if (bar_ != nullptr) std::cerr << "\r\033[K" << std::flush;
}

void Progress::Add(int64_t bytes) {
  sent_bytes_ += bytes;
  if (bar_ == nullptr) return;
  const bool sent = sent_bytes_ >= total_bytes_;
  bar_->set_option(indicators::option::PostfixText{
      sent ? "sent; the server is checking it"
           : absl::StrCat(HumanBytes(sent_bytes_), " of ", HumanBytes(total_bytes_))});
  // At 100 the bar would end its line, and the upload is not over until the server answers.
  bar_->set_progress(sent ? 99 : 99 * sent_bytes_ / total_bytes_);
}

}  // namespace onnxd
