// A library for LD_PRELOAD that makes chosen file-system calls fail. failing_files.py drives it.
//
// It counts the calls on paths under $FAILING_FILES_ROOT, and on descriptors opened there. The file
// $FAILING_FILES_PLAN, which the test maps too, says which of them fail.
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstdarg>
#include <cstdint>
#include <cstdlib>
#include <string_view>

namespace {

// failing_files.py has the same fields in the same order.
struct Plan {
  // The calls counted so far. Those numbered from `first` to `last` fail with `error`.
  // If that is below 0 they wait instead, until `last` is lowered.
  std::atomic<int64_t> calls, first, last, error;
  // Above 0, only this thread's calls count. Below 0, only the other threads' do.
  std::atomic<int64_t> thread;
  // The thread that made the latest call, whether or not that counted.
  std::atomic<int64_t> latest_thread;
};

Plan* plan = nullptr;
std::string_view root;
std::array<std::atomic<bool>, 4096> watched_descriptors;

[[gnu::constructor]] void Start() {
  const char* const root_name = std::getenv("FAILING_FILES_ROOT");
  const char* const plan_name = std::getenv("FAILING_FILES_PLAN");
  if (root_name == nullptr || plan_name == nullptr) return;
  root = root_name;
  const int file = static_cast<int>(syscall(SYS_openat, AT_FDCWD, plan_name, O_RDWR | O_CLOEXEC));
  void* const memory = mmap(nullptr, sizeof(Plan), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (memory == MAP_FAILED) std::abort();
  plan = static_cast<Plan*>(memory);
}

bool IsWatched(const char* path) {
  return plan != nullptr && std::string_view(path).starts_with(root);
}

bool IsWatched(int descriptor) {
  return descriptor >= 0 && descriptor < std::ssize(watched_descriptors) &&
         watched_descriptors[descriptor];
}

int Watch(int descriptor, bool watched) {
  if (descriptor >= 0 && descriptor < std::ssize(watched_descriptors)) {
    watched_descriptors[descriptor] = watched;
  }
  return descriptor;
}

// Counts a call on a path or a descriptor. If it is to fail, sets errno.
bool Fails(auto subject) {
  if (!IsWatched(subject)) return false;
  const int64_t thread = syscall(SYS_gettid);
  plan->latest_thread = thread;
  const int64_t chosen = plan->thread;
  if (chosen > 0 ? thread != chosen : thread == -chosen) return false;
  const int64_t number = ++plan->calls;
  if (number < plan->first || number > plan->last) return false;
  if (plan->error < 0) {
    while (number <= plan->last) usleep(1000);
    return false;
  }
  errno = static_cast<int>(plan->error);
  return true;
}

}  // namespace

// NOLINTBEGIN(bugprone-macro-parentheses)

// Begins the definition of a function that replaces libc's `name`, which it can call as `real`.
// The assembler name keeps it apart from the declaration in libc's headers.
#define REPLACE(Result, name, parameters)                      \
  extern "C" Result Replaced_##name parameters __asm__(#name); \
  Result Replaced_##name parameters {                          \
    static const auto real = reinterpret_cast<decltype(&Replaced_##name)>(dlsym(RTLD_NEXT, #name));

// For a call that gives -1 when it fails.
#define MAY_FAIL(Result, name, parameters, subject, arguments) \
  REPLACE(Result, name, parameters)                            \
  return Fails(subject) ? -1 : real arguments;                 \
  }

// NOLINTEND(bugprone-macro-parentheses)

// clang-format off
MAY_FAIL(int, stat, (const char* path, void* info), path, (path, info))
MAY_FAIL(int, lstat, (const char* path, void* info), path, (path, info))
MAY_FAIL(int, fstat, (int file, void* info), file, (file, info))
// What programs that were built for an older glibc call instead.
MAY_FAIL(int, __xstat, (int form, const char* path, void* info), path, (form, path, info))
MAY_FAIL(int, __lxstat, (int form, const char* path, void* info), path, (form, path, info))
MAY_FAIL(int, __fxstat, (int form, int file, void* info), file, (form, file, info))
MAY_FAIL(int, access, (const char* path, int mode), path, (path, mode))
MAY_FAIL(int, mkdir, (const char* path, mode_t mode), path, (path, mode))
MAY_FAIL(int, rmdir, (const char* path), path, (path))
MAY_FAIL(int, remove, (const char* path), path, (path))
MAY_FAIL(int, rename, (const char* from, const char* to), from, (from, to))
MAY_FAIL(int, fsync, (int file), file, (file))
MAY_FAIL(int, flock, (int file, int how), file, (file, how))
MAY_FAIL(ssize_t, read, (int file, void* to, size_t size), file, (file, to, size))
MAY_FAIL(ssize_t, pread, (int file, void* to, size_t size, off_t at), file, (file, to, size, at))
MAY_FAIL(ssize_t, write, (int file, const void* from, size_t size), file, (file, from, size))

REPLACE(char*, realpath, (const char* path, char* resolved))
  return Fails(path) ? nullptr : real(path, resolved);
}

REPLACE(int, open, (const char* path, int flags, ...))
  va_list rest;
  va_start(rest, flags);
  const int mode = (flags & O_CREAT) != 0 ? va_arg(rest, int) : 0;
  va_end(rest);
  return Fails(path) ? -1 : Watch(real(path, flags, mode), IsWatched(path));
}

REPLACE(int, close, (int file))
  const bool fails = Fails(file);
  const int error = errno;
  // As on NFS, an error here means that what was written is lost. A read-only file is left alone.
  if (fails) syscall(SYS_ftruncate, file, 0);
  const int result = real(Watch(file, false));
  if (!fails) return result;
  errno = error;
  return -1;
}

REPLACE(DIR*, opendir, (const char* path))
  DIR* const folder = Fails(path) ? nullptr : real(path);
  if (folder != nullptr) Watch(dirfd(folder), IsWatched(path));
  return folder;
}

REPLACE(dirent*, readdir, (DIR* folder))
  return Fails(dirfd(folder)) ? nullptr : real(folder);
}

REPLACE(int, closedir, (DIR* folder))
  Watch(dirfd(folder), false);
  return real(folder);
}
// clang-format on
