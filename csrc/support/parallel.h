#pragma once

// Loops on PyTorch's CPU threads. An exception on one thread, or an interrupt, stops them all.

#include <ATen/Parallel.h>

#include <algorithm>
#include <atomic>

#include "kernels/common/items.h"
#include "kernels/cpu/core/interrupt.h"
#include "support/aten.h"

namespace torch_knn {

// About how many operations are worth a thread.
inline constexpr int64_t kParallelGrain = 32768;

// Calls body(span) once on each thread, with even shares of at least about `grain` items. A body
// that runs for long must call check_interrupt itself.
void parallel_shares(int64_t count, int64_t grain, c10::function_ref<void(Span)> body);

// Calls body(span) on runs of the rows. `row_cost` is in elements.
template <class Body>
void parallel_rows(int64_t rows, int64_t row_cost, const Body& body) {
  constexpr int64_t kCostBetweenChecks = 1 << 22;
  const int64_t cost = std::max<int64_t>(row_cost, 1);
  const int64_t run = ceil_div(kCostBetweenChecks, cost);
  parallel_shares(rows, ceil_div(kParallelGrain, cost), [&](Span share) {
    for (int64_t done = 0; done < share.size; done += run) {
      cpu::check_interrupt();
      body(Span{share.begin + done, std::min(run, share.size - done)});
    }
  });
}

// Calls body(state, task) for tasks of uneven cost: a free thread takes the next. Each thread gets
// its state from make_state().
template <class MakeState, class Body>
void parallel_tasks_with(int64_t count, const MakeState& make_state, const Body& body) {
  std::atomic<int64_t> next = 0;
  parallel_shares(std::min<int64_t>(count, at::get_num_threads()), 1, [&](Span /*share*/) {
    auto state = make_state();
    for (int64_t task = next++; task < count; task = next++) {
      cpu::check_interrupt();
      body(state, task);
    }
  });
}

// The same for body(task).
template <class Body>
void parallel_tasks(int64_t count, const Body& body) {
  parallel_tasks_with(count, [] { return 0; }, [&](int /*state*/, int64_t task) { body(task); });
}

}  // namespace torch_knn
