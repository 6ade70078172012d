// A stack of its own for each emulated thread.
#pragma once

#include <sys/mman.h>
#include <ucontext.h>

#include <cstdint>
#include <new>

namespace emulator {

// A place to jump back to. ucontext only starts a fiber: its switches make a system call each.
using Resume = void* [5];

[[noreturn]] __attribute__((noipa)) inline void jump(Resume& to) { __builtin_longjmp(to, 1); }

__attribute__((noipa)) inline void switch_to(Resume& from, Resume& to) {
  if (!__builtin_setjmp(from)) jump(to);
}

class Fiber {
 public:
  // Not a power of two, so that the stacks' tops fall in different cache sets.
  static constexpr size_t kStackBytes = 128 * 1024 + 17 * 64;

  Resume resume;

  bool owns(const void* address) const {
    return uintptr_t(address) - uintptr_t(stack_) < kStackBytes;
  }

  // Runs `entry` on this fiber, from the top of its stack, until it switches back to `from`.
  __attribute__((noipa)) void start(Resume& from, void (*entry)()) {
    if (!stack_) stack_ = new_stack();
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stack_, 0, kStackBytes};
    context.uc_link = nullptr;
    makecontext(&context, entry, 0);
    if (!__builtin_setjmp(from)) setcontext(&context);
  }

 private:
  static char* new_stack() {
    constexpr size_t kAtOnce = 512;
    static char* next = nullptr;
    static size_t left = 0;
    if (left == 0) {
      void* memory = mmap(nullptr, kAtOnce * kStackBytes, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
      if (memory == MAP_FAILED) throw std::bad_alloc();
      madvise(memory, kAtOnce * kStackBytes, MADV_NOHUGEPAGE);
      next = static_cast<char*>(memory);
      left = kAtOnce;
    }
    return next + --left * kStackBytes;
  }

  char* stack_ = nullptr;
};

}  // namespace emulator
