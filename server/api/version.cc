#include "server/api/version.h"

namespace onnxd {

std::string_view ServerVersion() { return ONNXD_VERSION; }

}  // namespace onnxd
