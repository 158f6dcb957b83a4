// What the Tab key offers, worked out from the table of commands.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "server/cli/command.h"

namespace onnxd {

// The scripts of `onnxd completion` call `onnxd __complete WORD...`.
inline constexpr std::string_view kCompleteCommand = "__complete";

// Completes the last of `words`, which follow the program's name. Of "--flag=value" it completes
// the value. The first line of the result is "files" or "folders" if the shell should offer those.
// Otherwise it is "words", and each further line has a candidate, a tab and a description.
std::string Complete(std::span<const Command> commands, std::span<const std::string> words);

}  // namespace onnxd
