// Shared libraries that are opened at their first use, so that start-up does not pay for them.
//
// Their users list the functions that they call, in a macro such as `#define FUNCTIONS(X) X(f)
// X(g)`. FUNCTIONS(ONNXD_DEFERRED_FUNCTION) declares a pointer of the same name for each, which
// hides the library's own declaration in that namespace. FUNCTIONS(ONNXD_DEFERRED_SYMBOL) lists the
// pointers for OpenLibrary. A call to a function that is not listed fails to link.
#pragma once

#include <initializer_list>
#include <string_view>

#include "absl/status/status.h"

namespace onnxd {

struct DeferredSymbol {
  const char* name;
  // The address of a pointer to a function.
  void* pointer;
};

// Opens `soname` for the life of the process, from where the program's other libraries are, and
// sets the pointers to its functions or those of its dependencies. An error names the library and
// `purpose`, such as "reading audio". Call it once for each library.
absl::Status OpenLibrary(const char* soname, std::string_view purpose,
                         std::initializer_list<DeferredSymbol> symbols);

}  // namespace onnxd

#define ONNXD_DEFERRED_FUNCTION(name) inline decltype(&::name) name = nullptr;
// Some headers rename functions with macros, so the name is expanded before it is quoted.
#define ONNXD_DEFERRED_SYMBOL(name) {ONNXD_DEFERRED_QUOTE(name), static_cast<void*>(&(name))},
#define ONNXD_DEFERRED_QUOTE(name) #name
