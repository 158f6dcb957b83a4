#include "server/processors/audio/libraries.h"

namespace onnxd {

absl::Status OpenAudioLibraries() {
  static const absl::Status& opened = *new absl::Status([] {
    constexpr std::string_view kPurpose = "reading audio";
    absl::Status status;
    status.Update(
        OpenLibrary(ONNXD_MPG123, kPurpose, {ONNXD_MPG123_FUNCTIONS(ONNXD_DEFERRED_SYMBOL)}));
    status.Update(OpenLibrary(ONNXD_OGG, kPurpose, {ONNXD_OGG_FUNCTIONS(ONNXD_DEFERRED_SYMBOL)}));
    status.Update(
        OpenLibrary(ONNXD_SNDFILE, kPurpose, {ONNXD_SNDFILE_FUNCTIONS(ONNXD_DEFERRED_SYMBOL)}));
    status.Update(OpenLibrary(ONNXD_SOXR, kPurpose, {ONNXD_SOXR_FUNCTIONS(ONNXD_DEFERRED_SYMBOL)}));
    return status;
  }());
  return opened;
}

}  // namespace onnxd
