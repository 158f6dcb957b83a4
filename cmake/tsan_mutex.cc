// Tells ThreadSanitizer about absl::Mutex, which prebuilt Abseil does not. The linker sends the
// project's calls of each function here (--wrap), and these call the real one. sanitizers.cmake
// defines the macros that hold the mangled names.
#include <sanitizer/tsan_interface.h>

#include <cstdint>

#define ONNXD_WRAP(symbol, result, name, ...)           \
  result Real##name(__VA_ARGS__) asm("__real_" symbol); \
  result Wrap##name(__VA_ARGS__) asm("__wrap_" symbol); \
  result Wrap##name(__VA_ARGS__)

namespace {

// Marks the mutex as held from the end of its scope. Accesses within the scope, such as those of a
// Condition, are not checked.
struct Acquiring {
  Acquiring(void* mutex, unsigned flags) : mutex(mutex), flags(flags) {
    __tsan_mutex_pre_lock(mutex, flags);
  }
  ~Acquiring() { __tsan_mutex_post_lock(mutex, flags, 0); }

  void* mutex;
  unsigned flags;
};

void Release(void* mutex, unsigned flags, void (*unlock)(void*) = nullptr) {
  __tsan_mutex_pre_unlock(mutex, flags);
  if (unlock != nullptr) unlock(mutex);
  __tsan_mutex_post_unlock(mutex, flags);
}

}  // namespace

ONNXD_WRAP(MUTEX_LOCK, void, Lock, void* mutex) {
  const Acquiring acquiring(mutex, 0);
  RealLock(mutex);
}

ONNXD_WRAP(MUTEX_LOCK_SHARED, void, LockShared, void* mutex) {
  const Acquiring acquiring(mutex, __tsan_mutex_read_lock);
  RealLockShared(mutex);
}

ONNXD_WRAP(MUTEX_TRY_LOCK, bool, TryLock, void* mutex) {
  Acquiring acquiring(mutex, __tsan_mutex_try_lock);
  const bool locked = RealTryLock(mutex);
  if (!locked) acquiring.flags |= __tsan_mutex_try_lock_failed;
  return locked;
}

ONNXD_WRAP(MUTEX_LOCK_WHEN, bool, LockWhen, void* mutex, void* condition, uint64_t timeout,
           bool exclusive) {
  const Acquiring acquiring(mutex, exclusive ? 0 : __tsan_mutex_read_lock);
  return RealLockWhen(mutex, condition, timeout, exclusive);
}

ONNXD_WRAP(MUTEX_UNLOCK, void, Unlock, void* mutex) { Release(mutex, 0, RealUnlock); }

ONNXD_WRAP(MUTEX_UNLOCK_SHARED, void, UnlockShared, void* mutex) {
  Release(mutex, __tsan_mutex_read_lock, RealUnlockShared);
}

// ReleasableMutexLock::Release. The lock's only member is the pointer to its mutex.
ONNXD_WRAP(LOCK_RELEASE, void, ReleaseLock, void** lock) {
  void* const mutex = *lock;
  __tsan_mutex_pre_unlock(mutex, 0);
  RealReleaseLock(lock);
  __tsan_mutex_post_unlock(mutex, 0);
}

// Both kinds of wait assume that the mutex is held exclusively.
ONNXD_WRAP(MUTEX_AWAIT, bool, Await, void* mutex, void* condition, uint64_t timeout) {
  Release(mutex, 0);
  const Acquiring acquiring(mutex, 0);
  return RealAwait(mutex, condition, timeout);
}

ONNXD_WRAP(CONDVAR_WAIT, bool, Wait, void* condition_variable, void* mutex, uint64_t timeout) {
  Release(mutex, 0);
  const Acquiring acquiring(mutex, 0);
  return RealWait(condition_variable, mutex, timeout);
}
