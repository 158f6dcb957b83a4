#include "python/binding/calls.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "engine/base/resources.h"
#include "python/binding/values.h"

namespace onnxd::python {
namespace {

using Clock = RunControl::Clock;
using SignalHandler = void (*)(int);

// The cancellation flag of the main thread's call.
std::atomic<bool> main_call_cancelled = false;
std::atomic<SignalHandler> python_handler = nullptr;

std::atomic<int> calls_in_engine = 0;
bool made_a_pool = false;
bool lost_the_pools = false;

void OnInterrupt(int signal) {
  python_handler.load()(signal);
  main_call_cancelled = true;
}

bool IsInInterpreter(SignalHandler handler) {
  Dl_info own;
  Dl_info interpreter;
  return dladdr(reinterpret_cast<void*>(handler), &own) != 0 &&
         dladdr(reinterpret_cast<void*>(&PyErr_CheckSignals), &interpreter) != 0 &&
         own.dli_fbase == interpreter.dli_fbase;
}

// Python's handler only notes a signal for later, so OnInterrupt is put in front of it. Each
// signal.signal() undoes that, and notebooks call it for every cell. Another library's handler is
// left alone, since it may call ours.
void HookInterrupts() {
  // A system call can cost more than a small model's run.
  constexpr std::chrono::microseconds kCheckInterval(200);
  static Clock::time_point next_check;
  static SignalHandler foreign_handler = nullptr;
  const Clock::time_point now = Clock::now();
  if (now < next_check) return;
  next_check = now + kCheckInterval;

  struct sigaction action = {};
  sigaction(SIGINT, nullptr, &action);
  const SignalHandler handler = action.sa_handler;
  if (handler == OnInterrupt || handler == foreign_handler) return;
  if ((action.sa_flags & SA_SIGINFO) != 0 || !IsInInterpreter(handler)) {
    foreign_handler = handler;
    return;
  }
  python_handler = handler;
  action.sa_handler = OnInterrupt;
  sigaction(SIGINT, &action, nullptr);
}

// Like nb::gil_scoped_release. But Python ends a daemon thread that wants the GIL back during
// shutdown by unwinding its stack, which would abort the process. Such a thread sleeps instead.
class ReleasedGil {
 public:
  ReleasedGil() : state_(PyEval_SaveThread()) {}
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;
  ~ReleasedGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      while (true) pause();
    }
  }

 private:
  PyThreadState* state_;
};

void CallWithoutGil(CallControl* control, std::atomic<bool>& cancelled,
                    absl::FunctionRef<void(const RunControl&)> work) {
  RunControl run = {.cancelled = &cancelled};
  if (control != nullptr) {
    if (control->terminate) cancelled = true;
    if (control->timeout > 0) {
      const std::chrono::duration<double> timeout(control->timeout);
      run.deadline = Clock::now() + std::chrono::duration_cast<Clock::duration>(timeout);
    }
    control->running.push_back(&cancelled);
  }
  const absl::Cleanup forget = [&] {
    if (control != nullptr) std::erase(control->running, &cancelled);
  };
  ++calls_in_engine;
  const ReleasedGil released;
  const absl::Cleanup leave = [] { --calls_in_engine; };
  work(run);
}

// A child must not inherit a mutex that another thread's call holds. The forking thread has the
// GIL, so no call starts. A call that outlasts this wait is computing, which takes no lock.
void AwaitShortCalls() {
  const Clock::time_point deadline = Clock::now() + std::chrono::milliseconds(250);
  while (calls_in_engine > 0 && Clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

std::shared_ptr<ThreadPool> NewPool(int threads) {
  if (threads <= 1) return nullptr;
  made_a_pool = true;
  return {new ThreadPool(threads, threads), [](ThreadPool* pool) {
            if (!lost_the_pools) delete pool;
          }};
}

}  // namespace

void RaiseIfError(const absl::Status& status) {
  if (status.ok()) return;
  const nb::object error =
      nb::module_::import_("onnxd._errors")
          .attr("run_error")(Text(absl::StatusCodeToString(status.code())), Text(status.message()));
  PyErr_SetObject(error.type().ptr(), error.ptr());
  nb::raise_python_error();
}

void CallControl::SetTerminate(bool value) {
  terminate = value;
  if (!value) return;
  for (std::atomic<bool>* cancelled : running) *cancelled = true;
}

void CallEngine(CallControl* control, absl::FunctionRef<void(const RunControl&)> work) {
  thread_local const bool is_main_thread = getpid() == syscall(SYS_gettid);
  if (!is_main_thread) {
    std::atomic<bool> cancelled = false;
    return CallWithoutGil(control, cancelled, work);
  }
  HookInterrupts();
  do {
    main_call_cancelled = false;
    if (PyErr_CheckSignals() != 0) nb::raise_python_error();
    CallWithoutGil(control, main_call_cancelled, work);
  } while (main_call_cancelled && (control == nullptr || !control->terminate));
}

std::shared_ptr<ThreadPool> PoolOf(int threads) {
  if (lost_the_pools) return nullptr;
  if (threads != 0) return NewPool(threads);
  // Never destroyed, since daemon threads may be using it at exit.
  static const auto* const shared = new std::shared_ptr(NewPool(AvailableCpus()));
  return *shared;
}

int ThreadsOfRun() { return lost_the_pools ? 1 : 0; }

void WatchForks() {
  pthread_atfork(AwaitShortCalls, nullptr, [] {
    calls_in_engine = 0;
    lost_the_pools = made_a_pool;
  });
}

}  // namespace onnxd::python
