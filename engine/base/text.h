// Names and strings from users' files, made safe to show.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace onnxd {

// Valid UTF-8 with no control characters: those, and bytes that are not UTF-8, become \xNN.
std::string Printable(std::string_view bytes);

// Printable, in double quotes, and shortened in the middle when it is longer than any real name.
std::string Quoted(std::string_view bytes);

// "512 B", "37.6 kB", "1.2 GB".
std::string HumanBytes(int64_t bytes);

// "1 input", "3 inputs".
std::string Counted(int64_t count, std::string_view noun);

}  // namespace onnxd
