#include "server/servables/task/base64_file.h"

#include <string>

#include "absl/strings/escaping.h"
#include "engine/base/memory.h"
#include "engine/base/status.h"
#include "engine/base/text.h"

namespace onnxd {

absl::StatusOr<Tensor> DecodeBase64File(std::string_view text, std::string_view kind) {
  if (text.starts_with("http://") || text.starts_with("https://")) {
    return Invalid("it is a URL, and the server fetches none. Send the file itself");
  }
  if (text.starts_with("data:")) text.remove_prefix(text.find(',') + 1);
  ASSIGN_OR_RETURN(const Reservation while_decoding, Reservation::Make(std::ssize(text)));
  ASSIGN_OR_RETURN(Tensor file, Tensor::Allocate(DType::kString, {}));
  if (!absl::Base64Unescape(text, file.mutable_data<std::string>())) {
    return Invalid("expected %s in base64, but got %s", kind, Quoted(text.substr(0, 40)));
  }
  RETURN_IF_ERROR(file.ReserveCharacters());
  return file;
}

}  // namespace onnxd
