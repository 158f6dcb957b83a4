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

# Every program gets the wrappers of tsan_mutex.cc.
if(ONNXD_SANITIZE STREQUAL "thread")
  find_package(absl CONFIG REQUIRED GLOBAL)
  add_library(tsan_mutex STATIC ${CMAKE_CURRENT_LIST_DIR}/tsan_mutex.cc)
  target_link_libraries(tsan_mutex PRIVATE absl::synchronization)
  function(onnxd_wrap macro mangled_name)
    set(symbol _ZN4absl12lts_${absl_VERSION}${mangled_name})
    target_compile_definitions(tsan_mutex PRIVATE ${macro}="${symbol}")
    target_link_options(tsan_mutex INTERFACE LINKER:--wrap=${symbol})
  endfunction()
  set(timeout NS0_24synchronization_internal13KernelTimeoutE)
  onnxd_wrap(MUTEX_LOCK 5Mutex4lockEv)
  onnxd_wrap(MUTEX_LOCK_SHARED 5Mutex11lock_sharedEv)
  onnxd_wrap(MUTEX_TRY_LOCK 5Mutex8try_lockEv)
  onnxd_wrap(MUTEX_LOCK_WHEN 5Mutex14LockWhenCommonERKNS0_9ConditionE${timeout}b)
  onnxd_wrap(MUTEX_UNLOCK 5Mutex6unlockEv)
  onnxd_wrap(MUTEX_UNLOCK_SHARED 5Mutex13unlock_sharedEv)
  onnxd_wrap(LOCK_RELEASE 19ReleasableMutexLock7ReleaseEv)
  onnxd_wrap(MUTEX_AWAIT 5Mutex11AwaitCommonERKNS0_9ConditionE${timeout})
  onnxd_wrap(CONDVAR_WAIT 7CondVar10WaitCommonEPNS0_5MutexE${timeout})
  link_libraries(tsan_mutex)
endif()
