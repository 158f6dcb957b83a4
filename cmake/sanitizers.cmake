# The sanitized builds, which need Clang. The libraries that they link are prebuilt and unchecked.

if(ONNXD_SANITIZE STREQUAL "address")
  # The fuzzers run several times as many inputs at -O1 as at -O0.
  set(optimization -O1)
  set(sanitizers -fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all
      -fno-sanitize=null,nonnull-attribute,returns-nonnull-attribute,vptr,function,object-size)
  add_compile_options(-fsanitize-ignorelist=${CMAKE_CURRENT_LIST_DIR}/unchecked.txt
                      -fsanitize-coverage-ignorelist=${CMAKE_CURRENT_LIST_DIR}/uncovered.txt
                      -fno-sanitize-coverage=stack-depth,indirect-calls)
  add_compile_definitions(_GLIBCXX_ASSERTIONS ONNXD_ADDRESS_SANITIZER)
elseif(ONNXD_SANITIZE STREQUAL "thread")
  set(optimization -O0)
  set(sanitizers -fsanitize=thread)
  add_compile_definitions(_GLIBCXX_TSAN=1)
else()
  message(FATAL_ERROR "ONNXD_SANITIZE must be empty, address or thread")
endif()

# Kernels are compiled once, for this CPU.
set(CMAKE_CXX_FLAGS_RELEASE
    "${optimization} -gline-tables-only -march=native -DHWY_COMPILE_ONLY_STATIC")
add_compile_options(${sanitizers})
add_link_options(${sanitizers})
# Warnings are the plain build's to give. The ABI is that of the GCC which built the libraries.
# A precompiled header without time stamps can be cached.
add_compile_options(-w -fclang-abi-compat=17 "SHELL:-Xclang -fno-pch-timestamp")
# Abseil and protobuf change their layouts when they see a sanitizer, and then no longer match their
# prebuilt halves. So headers are told of no feature but the one that fmt cannot do without.
add_compile_options(-U__SANITIZE_ADDRESS__ -U__SANITIZE_THREAD__ "-D__has_feature(x)=HAS_##x"
                    -DHAS_cxx_relaxed_constexpr=1)
