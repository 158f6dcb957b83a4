#include "server/api/shell_text.h"

#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "server/api/snippets.h"

namespace onnxd {

void ShellText::Append(std::string_view text) {
  tail_ += text;
  size_ += std::ssize(text);
}

void ShellText::AppendRepeated(std::string_view unit, int64_t count, bool joined) {
  if (count == 0) return;
  AddCommand(
      absl::StrCat("yes ", ShellWord(unit), " | head -n ", count, joined ? " | tr -d '\\n'" : ""),
      count * (std::ssize(unit) + (joined ? 0 : 1)));
}

void ShellText::AppendBinary(std::string_view bytes) {
  AddCommand(absl::StrCat("echo ", absl::Base64Escape(bytes), " | base64 -d"), std::ssize(bytes));
}

void ShellText::AddCommand(std::string command, int64_t bytes) {
  if (!tail_.empty()) commands_.push_back("printf %s " + ShellWord(std::exchange(tail_, "")));
  commands_.push_back(std::move(command));
  size_ += bytes;
}

std::string ShellText::Feed(std::string_view program, std::string_view from_pipe) const {
  // Linux limits an argument to 128 KiB. Shells have printf built in, where no limit holds.
  constexpr size_t kMaxArgumentBytes = 64 << 10;
  if (commands_.empty() && tail_.size() <= kMaxArgumentBytes) {
    return absl::StrCat(program, " -d ", ShellWord(tail_));
  }
  std::vector<std::string> commands = commands_;
  if (!tail_.empty()) commands.push_back("printf %s " + ShellWord(tail_));
  return absl::StrCat("{ ", absl::StrJoin(commands, "\n  "), "\n} | ", program, " ", from_pipe);
}

}  // namespace onnxd
