#include "kernels/cpu/core/interrupt.h"

#include <chrono>
#include <utility>

namespace torch_knn::cpu {
namespace {

using Clock = std::chrono::steady_clock;

// Python's hook waits for the interpreter's lock.
constexpr std::chrono::milliseconds kInterval(50);

std::atomic<void (*)()> process_hook = nullptr;

struct ThreadState {
  const std::atomic<bool>* has_failed = nullptr;
  bool runs_hook = true;
  Clock::time_point last_run;
};

thread_local ThreadState own;

}  // namespace

void set_interrupt_hook(void (*hook)()) { process_hook = hook; }

void check_interrupt() {
  if (own.has_failed && *own.has_failed) throw Cancelled{};  // NOLINT(*-exception-baseclass)
  const auto hook = process_hook.load();
  if (!own.runs_hook || !hook || Clock::now() - own.last_run < kInterval) return;
  hook();
  own.last_run = Clock::now();
}

InterruptScope InterruptScope::in_loop(const std::atomic<bool>& has_failed, bool is_caller) {
  return {&has_failed, is_caller && own.runs_hook};
}

InterruptScope InterruptScope::deferred() { return {nullptr, false}; }

InterruptScope::InterruptScope(const std::atomic<bool>* has_failed, bool runs_hook)
    : outer_has_failed_(std::exchange(own.has_failed, has_failed)),
      outer_runs_hook_(std::exchange(own.runs_hook, runs_hook)) {}

InterruptScope::~InterruptScope() {
  own.has_failed = outer_has_failed_;
  own.runs_hook = outer_runs_hook_;
}

}  // namespace torch_knn::cpu
