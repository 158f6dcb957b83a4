// JPEG, through libjpeg-turbo with its default settings, which are Pillow's too.
#include <algorithm>
#include <csetjmp>
#include <cstdio>

#include "absl/functional/function_ref.h"
#include "engine/base/memory.h"
#include "engine/codecs/bytes.h"
#include "engine/codecs/formats.h"
#include "engine/codecs/orientation.h"

// clang-format off: jerror.h depends on the macros of jpeglib.h.
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

namespace onnxd::codecs {
namespace {

// Encoders write about 10 scans. Each is a pass over the whole image, and may take only 12 bytes.
constexpr int kMaxScans = 256;

class JpegReader {
 public:
  JpegReader(std::string_view file, const RunControl& control) : file_(file), control_(control) {
    info_.err = jpeg_std_error(&errors_);
    info_.client_data = this;
    errors_.error_exit = OnError;
    errors_.emit_message = OnMessage;
    progress_.progress_monitor = OnProgress;
  }
  JpegReader(const JpegReader&) = delete;
  JpegReader& operator=(const JpegReader&) = delete;
  ~JpegReader() { jpeg_destroy_decompress(&info_); }

  absl::StatusOr<ImageHeader> ReadHeader() {
    RETURN_IF_ERROR(Call([&] {
      jpeg_create_decompress(&info_);
      info_.progress = &progress_;
      jpeg_mem_src(&info_, Bytes(file_), file_.size());
      jpeg_set_marker_processor(&info_, JPEG_APP0 + 1, OnMetadata);
      jpeg_read_header(&info_, TRUE);
    }));
    if (info_.data_precision != 8) {
      return Unsupported("the JPEG file has %d-bit samples; onnxd decodes only 8-bit ones",
                         info_.data_precision);
    }
    if (info_.jpeg_color_space == JCS_UNKNOWN) {
      return Unsupported("the JPEG file has %d color components; onnxd decodes 1, 3 or 4",
                         info_.num_components);
    }
    return ImageHeader{ImageFormat::kJpeg, info_.image_width, info_.image_height,
                       ReadOrientation(exif_, xmp_)};
  }

  // Call ReadHeader first.
  absl::Status ReadPixels(uint8_t* rgb) {
    ASSIGN_OR_RETURN(const Reservation memory, Reservation::Make(WorkingBytes()));
    info_.mem->max_memory_to_use = memory.bytes();
    const int64_t width = info_.image_width;
    ASSIGN_OR_RETURN(const Buffer row_buffer, Buffer::Allocate(width * 4));
    return Call([&] {
      jpeg_start_decompress(&info_);
      while (info_.output_scanline < info_.output_height) {
        uint8_t* const to = rgb + info_.output_scanline * width * 3;
        uint8_t* row = info_.output_components == 3 ? to : row_buffer.data<uint8_t>();
        jpeg_read_scanlines(&info_, &row, 1);
        if (info_.output_components == 1) GreyToRgb(row, width, to);
        if (info_.output_components == 4) InvertedCmykToRgb(row, width, to);
      }
    });
  }

 private:
  // libjpeg reports errors by jumping back here, so `calls` must have no local with a destructor.
  absl::Status Call(absl::FunctionRef<void()> calls) {
    if (setjmp(on_failure_) != 0) return failure_;
    calls();
    return absl::OkStatus();
  }

  // An upper bound on what libjpeg allocates. It keeps up to 64 rows of each component, and for a
  // file of several scans also 2 bytes for each sample.
  int64_t WorkingBytes() {
    const int64_t width = info_.image_width + 32;
    const int64_t height = info_.image_height + 32;
    int64_t bytes = (256 << 10) + width * info_.num_components * 128;
    if (jpeg_has_multiple_scans(&info_) == FALSE) return bytes;
    for (int i = 0; i < info_.num_components; ++i) {
      const jpeg_component_info& component = info_.comp_info[i];
      bytes += 2 * CeilDiv(width * component.h_samp_factor, info_.max_h_samp_factor) *
               CeilDiv(height * component.v_samp_factor, info_.max_v_samp_factor);
    }
    return bytes + height * info_.num_components * int64_t{sizeof(void*)};
  }

  static void GreyToRgb(const uint8_t* grey, int64_t width, uint8_t* rgb) {
    for (int64_t x = 0; x < width; ++x) std::fill_n(rgb + 3 * x, 3, grey[x]);
  }

  // Adobe's files store 255 for no ink, and Pillow takes all files to do so.
  static void InvertedCmykToRgb(const uint8_t* cmyk, int64_t width, uint8_t* rgb) {
    for (int64_t x = 0; x < width; ++x, cmyk += 4) {
      for (int c = 0; c < 3; ++c) *rgb++ = (cmyk[c] * cmyk[3] + 127) / 255;
    }
  }

  static JpegReader& Of(j_common_ptr info) { return *static_cast<JpegReader*>(info->client_data); }

  absl::Status LibraryError(j_common_ptr info) const {
    char message[JMSG_LENGTH_MAX];
    errors_.format_message(info, message);
    switch (errors_.msg_code) {
      case JWRN_JPEG_EOF:
        return CutShort("JPEG", file_);
      case JERR_OUT_OF_MEMORY:
      case JERR_NO_BACKING_STORE:
        return absl::ResourceExhaustedError("there is not enough memory to decode the JPEG file");
      case JERR_SOF_UNSUPPORTED:
      case JERR_CONVERSION_NOTIMPL:
      case JERR_FRACT_SAMPLE_NOTIMPL:
        return Unsupported("onnxd does not decode this kind of JPEG file: %s", message);
      default:
        return Damaged("JPEG", message);
    }
  }

  [[noreturn]] static void OnError(j_common_ptr info) {
    JpegReader& reader = Of(info);
    reader.failure_ = reader.LibraryError(info);
    std::longjmp(reader.on_failure_, 1);
  }

  // After these warnings libjpeg would make up the missing pixels. The others are about harmless
  // oddities that cameras write, such as padding between segments.
  static void OnMessage(j_common_ptr info, int /*level*/) {
    const int code = info->err->msg_code;
    if (code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE ||
        code == JWRN_ARITH_BAD_CODE || code == JWRN_MUST_RESYNC) {
      OnError(info);
    }
  }

  // Called for each row of blocks in each scan, and for each row of pixels.
  static void OnProgress(j_common_ptr info) {
    JpegReader& reader = Of(info);
    reader.failure_ = reader.info_.input_scan_number > kMaxScans
                          ? Invalid("the JPEG file has more than %d scans", kMaxScans)
                          : reader.control_.Check();
    if (!reader.failure_.ok()) std::longjmp(reader.on_failure_, 1);
  }

  // Notes where an APP1 segment's EXIF or XMP data is. libjpeg's own way would copy every segment.
  static boolean OnMetadata(j_decompress_ptr info) {
    constexpr std::string_view kExif("Exif\0\0", 6);
    constexpr std::string_view kXmp("http://ns.adobe.com/xap/1.0/\0", 29);
    JpegReader& reader = *static_cast<JpegReader*>(info->client_data);
    const std::string_view rest(reinterpret_cast<const char*>(info->src->next_input_byte),
                                info->src->bytes_in_buffer);
    const int64_t length = rest.size() < 2 ? 2 : std::max<int64_t>(BigEndian(rest, 0, 2), 2);
    if (length <= std::ssize(rest)) {
      const std::string_view content = rest.substr(2, length - 2);
      if (content.starts_with(kExif) && reader.exif_.empty()) reader.exif_ = content;
      if (content.starts_with(kXmp)) reader.xmp_ = content;
    }
    info->src->skip_input_data(info, length);
    return TRUE;
  }

  std::string_view file_;
  const RunControl& control_;
  std::string_view exif_;
  std::string_view xmp_;
  jpeg_decompress_struct info_ = {};
  jpeg_error_mgr errors_ = {};
  jpeg_progress_mgr progress_ = {};
  std::jmp_buf on_failure_;
  absl::Status failure_;
};

}  // namespace

absl::StatusOr<ImageHeader> ReadJpegHeader(std::string_view file) {
  const RunControl unlimited;
  return JpegReader(file, unlimited).ReadHeader();
}

absl::Status DecodeJpeg(std::string_view file, uint8_t* rgb, const RunControl& control) {
  JpegReader reader(file, control);
  RETURN_IF_ERROR(reader.ReadHeader().status());
  return reader.ReadPixels(rgb);
}

}  // namespace onnxd::codecs
