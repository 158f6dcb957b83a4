#include "server/common/deferred_library.h"

#include <dlfcn.h>

#include <cstring>

#include "absl/strings/str_cat.h"

namespace onnxd {

absl::Status OpenLibrary(const char* soname, std::string_view purpose,
                         std::initializer_list<DeferredSymbol> symbols) {
  const auto failure = [&] {
    return absl::FailedPreconditionError(absl::StrCat(
        purpose, " needs the library ", soname, "; reinstall onnxd to restore it: ", dlerror()));
  };
  void* const library = dlopen(soname, RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return failure();
  for (const auto& [name, pointer] : symbols) {
    const void* const function = dlsym(library, name);
    if (function == nullptr) return failure();
    std::memcpy(pointer, static_cast<const void*>(&function), sizeof(function));
  }
  return absl::OkStatus();
}

}  // namespace onnxd
