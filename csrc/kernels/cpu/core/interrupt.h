#pragma once

// Stopping a long loop on the CPU, on all the threads that share it.

#include <atomic>

namespace torch_knn::cpu {

// The check of the whole process, which throws to interrupt. It may be null.
void set_interrupt_hook(void (*hook)());

// Throws if the operator should stop. It costs about as much as reading the clock.
void check_interrupt();

// What check_interrupt throws once another thread of the loop has failed.
struct Cancelled {};

// Changes what check_interrupt does on this thread, for a while.
class InterruptScope {
 public:
  // For a thread of a shared loop. Only the thread that called the operator runs the hook.
  static InterruptScope in_loop(const std::atomic<bool>& has_failed, bool is_caller);

  // For work that must not stop halfway, such as an edit in place.
  static InterruptScope deferred();

  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;
  ~InterruptScope();

 private:
  InterruptScope(const std::atomic<bool>* has_failed, bool runs_hook);

  const std::atomic<bool>* outer_has_failed_;
  bool outer_runs_hook_;
};

}  // namespace torch_knn::cpu
