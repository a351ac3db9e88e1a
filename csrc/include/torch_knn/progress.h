#pragma once

// Watching and stopping long operators. Hooks run on the thread that called the operator, and any
// may throw to cancel it. The first two run a few times a second.

#include <torch_knn/export.h>

#include <cstdint>
#include <functional>
#include <string_view>

namespace torch_knn {

using ProgressObserver = std::function<void(std::string_view stage, int64_t done, int64_t total)>;

// Sets this thread's observer, which may be empty, and returns the previous one. While there is
// one, large CUDA searches synchronise with the host.
TORCH_KNN_API ProgressObserver observe_progress(ProgressObserver observer);

// Sets the check of the whole process. Python's raises KeyboardInterrupt.
TORCH_KNN_API void set_interrupt_check(void (*check)());

// Sets where the whole process's warnings go, instead of to c10's handler. Python's issues a
// UserWarning, which a call through torch.ops would not.
TORCH_KNN_API void set_warning_handler(void (*handler)(const char* message));

}  // namespace torch_knn
