// A request's body as shell commands that write it, so that a large one takes few lines.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace onnxd {

class ShellText {
 public:
  void Append(std::string_view text);
  // `count` times `unit`, which must not start with a dash. Unless `joined`, a newline follows
  // each.
  void AppendRepeated(std::string_view unit, int64_t count, bool joined = false);
  void AppendBinary(std::string_view bytes);

  int64_t size() const { return size_; }

  // A command that starts with `program`, and gives it the text. Short text is the value of the
  // option -d. Any other is piped in, and `from_pipe` has the options for that.
  std::string Feed(std::string_view program, std::string_view from_pipe) const;

 private:
  void AddCommand(std::string command, int64_t bytes);

  std::vector<std::string> commands_;
  // What follows the output of those commands.
  std::string tail_;
  int64_t size_ = 0;
};

}  // namespace onnxd
