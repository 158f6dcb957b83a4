// The English names of Whisper's languages.
#pragma once

#include <string>
#include <string_view>

namespace onnxd {

// "german" for "de". The code itself if it is unknown.
std::string_view LanguageName(std::string_view code);

// "de" for "de", "de-AT", "<|de|>" or "German". An unknown language comes back in lower case.
std::string LanguageCode(std::string_view language);

}  // namespace onnxd
