// Makes an x86-64 process see a CPU that has only AVX2. ONNX Runtime has no setting for that, and
// this way treats all contenders alike: Linux traps each CPUID instruction, and a handler answers.
#include <asm/prctl.h>
#include <cpuid.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <initializer_list>

namespace {

constexpr unsigned Bits(std::initializer_list<int> positions) {
  unsigned mask = 0;
  for (const int position : positions) mask |= 1U << position;
  return mask;
}

bool TrapCpuid(bool trap) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, trap ? 0 : 1) == 0; }

void AnswerCpuid(int /*signal*/, siginfo_t* /*info*/, void* context) {
  greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  if (std::memcmp(reinterpret_cast<const void*>(registers[REG_RIP]), "\x0f\xa2", 2) != 0) {
    // A real fault, which ends the process when the instruction runs again.
    static_cast<void>(std::signal(SIGSEGV, SIG_DFL));
    return;
  }
  const auto leaf = static_cast<unsigned>(registers[REG_RAX]);
  const auto subleaf = static_cast<unsigned>(registers[REG_RCX]);
  unsigned a = 0, b = 0, c = 0, d = 0;
  TrapCpuid(false);
  __cpuid_count(leaf, subleaf, a, b, c, d);
  TrapCpuid(true);
  if (leaf == 7 && subleaf == 0) {  // AVX-512 and AMX.
    b &= ~Bits({16, 17, 21, 26, 27, 28, 30, 31});
    c &= ~Bits({1, 6, 11, 12, 14});
    d &= ~Bits({2, 3, 8, 22, 23, 24, 25});
  } else if (leaf == 7 && subleaf == 1) {  // AVX-VNNI, bfloat16, AVX10 and their kin.
    a &= ~Bits({4, 5, 21, 23});
    d &= ~Bits({4, 5, 10, 19});
  }
  registers[REG_RAX] = a;
  registers[REG_RBX] = b;
  registers[REG_RCX] = c;
  registers[REG_RDX] = d;
  registers[REG_RIP] += 2;
}

}  // namespace

// Applies to this thread and those that it starts. Returns false if the CPU cannot trap CPUID.
extern "C" __attribute__((visibility("default"))) bool HideAvx512() {
  struct sigaction action = {};
  action.sa_sigaction = AnswerCpuid;
  action.sa_flags = SA_SIGINFO;
  return sigaction(SIGSEGV, &action, nullptr) == 0 && TrapCpuid(true);
}
