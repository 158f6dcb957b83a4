// The functions of the audio libraries, which are opened for the first audio file.
#pragma once

#include <mpg123.h>
#include <ogg/ogg.h>
#include <sndfile.h>
#include <soxr.h>

#include "absl/status/status.h"
#include "server/common/deferred_library.h"

// clang-format off
#define ONNXD_MPG123_FUNCTIONS(X) \
  X(mpg123_delete) X(mpg123_getformat) X(mpg123_length) X(mpg123_new) X(mpg123_open_handle) \
  X(mpg123_param) X(mpg123_read) X(mpg123_replace_reader_handle)
#define ONNXD_OGG_FUNCTIONS(X) X(ogg_page_checksum_set)
#define ONNXD_SNDFILE_FUNCTIONS(X) \
  X(sf_close) X(sf_error) X(sf_open_virtual) X(sf_readf_float) X(sf_strerror)
#define ONNXD_SOXR_FUNCTIONS(X) \
  X(soxr_create) X(soxr_delete) X(soxr_process) X(soxr_quality_spec) X(soxr_runtime_spec)
// clang-format on

namespace onnxd {

ONNXD_MPG123_FUNCTIONS(ONNXD_DEFERRED_FUNCTION)
ONNXD_OGG_FUNCTIONS(ONNXD_DEFERRED_FUNCTION)
ONNXD_SNDFILE_FUNCTIONS(ONNXD_DEFERRED_FUNCTION)
ONNXD_SOXR_FUNCTIONS(ONNXD_DEFERRED_FUNCTION)

// The functions may be called once this has succeeded. Thread-safe.
absl::Status OpenAudioLibraries();

}  // namespace onnxd
