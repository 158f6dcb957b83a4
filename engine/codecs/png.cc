// A PNG file's pixels, through libpng.
#include <png.h>

#include <algorithm>
#include <csetjmp>
#include <cstring>

#include "absl/functional/function_ref.h"
#include "engine/base/memory.h"
#include "engine/base/text.h"
#include "engine/codecs/formats.h"

namespace onnxd::codecs {
namespace {

class PngReader {
 public:
  PngReader(std::string_view file, const RunControl& control)
      : file_(file), unread_(file), control_(control) {}
  PngReader(const PngReader&) = delete;
  PngReader& operator=(const PngReader&) = delete;
  ~PngReader() { png_destroy_read_struct(&png_, &info_, nullptr); }

  absl::Status Read(int64_t width, int64_t height, uint8_t* rgb) {
    // libpng keeps zlib's window, and two rows of up to 8 bytes a pixel.
    ASSIGN_OR_RETURN(const Reservation memory, Reservation::Make((128 << 10) + 16 * width));
    return Call([&] {
      Open();
      const bool grey16 = png_get_color_type(png_, info_) == PNG_COLOR_TYPE_GRAY &&
                          png_get_bit_depth(png_, info_) == 16;
      if (!grey16) {
        png_set_expand(png_);
        png_set_strip_16(png_);
        png_set_strip_alpha(png_);
        png_set_gray_to_rgb(png_);
      }
      const int passes = png_set_interlace_handling(png_);
      png_read_update_info(png_, info_);
      if (png_get_rowbytes(png_, info_) != static_cast<size_t>(width * (grey16 ? 2 : 3)))
        png_error(png_, "its rows do not have the size that its header gives");
      for (int pass = 1; pass <= passes; ++pass) {
        for (int64_t y = 0; y < height; ++y) {
          CheckInterrupt();
          uint8_t* const row = rgb + y * width * 3;
          png_read_row(png_, row, nullptr);
          if (grey16 && pass == passes) Grey16ToRgb(row, width);
        }
      }
    });
  }

 private:
  // libpng reports errors by jumping back here, so `calls` must have no local with a destructor.
  absl::Status Call(absl::FunctionRef<void()> calls) {
    if (setjmp(on_failure_) != 0) return failure_;
    calls();
    return absl::OkStatus();
  }

  void Open() {
    png_ = png_create_read_struct(PNG_LIBPNG_VER_STRING, this, OnError, OnWarning);
    info_ = png_create_info_struct(png_);
    if (info_ == nullptr) {
      failure_ = absl::ResourceExhaustedError("there is not enough memory to decode the PNG file");
      std::longjmp(on_failure_, 1);
    }
    png_set_read_fn(png_, this, OnRead);
    png_set_user_limits(png_, PNG_UINT_31_MAX, PNG_UINT_31_MAX);
    // Some encoders declare a smaller zlib window than they use.
    png_set_option(png_, PNG_MAXIMUM_INFLATE_WINDOW, PNG_OPTION_ON);
    // Skips text, color profiles, gamma and later frames, without storing or inflating them. No
    // chunk is then allocated, so their size needs no limit.
    png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
    png_set_chunk_malloc_max(png_, 0);
    png_read_info(png_, info_);
  }

  // Works in place. Pillow clips 16-bit grey to 255, although it scales every other 16-bit type.
  static void Grey16ToRgb(uint8_t* row, int64_t width) {
    for (int64_t x = width - 1; x >= 0; --x) {
      const uint8_t grey = row[2 * x] == 0 ? row[2 * x + 1] : 255;
      std::fill_n(row + 3 * x, 3, grey);
    }
  }

  void CheckInterrupt() {
    failure_ = control_.Check();
    if (!failure_.ok()) std::longjmp(on_failure_, 1);
  }

  // libpng reads 8 KiB at a time, which inflate to 8 MiB at most.
  static void OnRead(png_structp png, png_bytep to, size_t count) {
    PngReader& reader = *static_cast<PngReader*>(png_get_io_ptr(png));
    reader.CheckInterrupt();
    if (count > reader.unread_.size()) {
      reader.failure_ = CutShort("PNG", reader.file_);
      std::longjmp(reader.on_failure_, 1);
    }
    std::memcpy(to, reader.unread_.data(), count);
    reader.unread_.remove_prefix(count);
  }

  [[noreturn]] static void OnError(png_structp png, png_const_charp message) {
    PngReader& reader = *static_cast<PngReader*>(png_get_error_ptr(png));
    reader.failure_ = Damaged("PNG", Printable(message));
    std::longjmp(reader.on_failure_, 1);
  }

  // Without a handler, libpng prints its warnings.
  static void OnWarning(png_structp /*png*/, png_const_charp /*message*/) {}

  std::string_view file_;
  std::string_view unread_;
  const RunControl& control_;
  png_structp png_ = nullptr;
  png_infop info_ = nullptr;
  std::jmp_buf on_failure_;
  absl::Status failure_;
};

}  // namespace

absl::Status DecodePng(std::string_view file, const ImageHeader& header, uint8_t* rgb,
                       const RunControl& control) {
  return PngReader(file, control).Read(header.width, header.height, rgb);
}

}  // namespace onnxd::codecs
