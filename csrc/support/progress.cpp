#include "support/progress.h"

#include <c10/util/Exception.h>
#include <torch_knn/progress.h>

#include <atomic>
#include <utility>

#include "kernels/cpu/core/interrupt.h"

namespace torch_knn {
namespace {

constexpr std::chrono::milliseconds kInterval(50);

thread_local ProgressObserver current_observer;
std::atomic<void (*)(const char*)> warning_handler = nullptr;

void notify(const char* stage, int64_t done, int64_t total) {
  // A copy, since the observer may replace itself.
  if (const ProgressObserver observer = current_observer) observer(stage, done, total);
}

}  // namespace

ProgressObserver observe_progress(ProgressObserver observer) {
  return std::exchange(current_observer, std::move(observer));
}

void set_interrupt_check(void (*check)()) { cpu::set_interrupt_hook(check); }

void set_warning_handler(void (*handler)(const char*)) { warning_handler = handler; }

void warn(const std::string& message) {
  if (const auto handler = warning_handler.load()) {
    handler(message.c_str());
  } else {
    TORCH_WARN(message);
  }
}

bool Progress::is_observed() { return static_cast<bool>(current_observer); }

void Progress::update(int64_t done) {
  if (std::this_thread::get_id() != owner_ || Clock::now() - last_report_ < kInterval) return;
  cpu::check_interrupt();
  notify(stage_, done, total_);
  last_report_ = Clock::now();
}

void Progress::finish() const { notify(stage_, total_, total_); }

}  // namespace torch_knn
