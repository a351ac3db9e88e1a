#include "support/parallel.h"

#include <c10/util/Exception.h>
#include <torch/csrc/stable/c/shim.h>

#include <chrono>
#include <exception>
#include <thread>

namespace torch_knn {
namespace {

class SharedLoop {
 public:
  explicit SharedLoop(c10::function_ref<void(Span)> body) : body_(body) {}

  void run_share(Span share) {
    const bool is_caller = std::this_thread::get_id() == caller_;
    const auto scope = cpu::InterruptScope::in_loop(has_failed_, is_caller);
    try {
      ++running_;
      body_(share);
      --running_;
      if (is_caller) wait_for_others();
    } catch (...) {
      if (!has_failed_.exchange(true)) error_ = std::current_exception();
    }
  }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  // At OpenMP's own barrier, the caller would not hear of an interrupt.
  void wait_for_others() const {
    using namespace std::chrono_literals;
    const auto start = std::chrono::steady_clock::now();
    while (running_ > 0) {
      cpu::check_interrupt();
      if (std::chrono::steady_clock::now() - start < 5ms) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(100us);
      }
    }
  }

  c10::function_ref<void(Span)> body_;
  std::thread::id caller_ = std::this_thread::get_id();
  std::atomic<int> running_ = 0;
  std::atomic<bool> has_failed_ = false;
  std::exception_ptr error_;
};

}  // namespace

// at::parallel_for is a template, and would bring in this compiler's own OpenMP runtime, which
// ignores set_num_threads unless it happens to be torch's. This entry runs inside LibTorch.
void parallel_shares(int64_t count, int64_t grain, c10::function_ref<void(Span)> body) {
  if (count <= 0) return;
  if (count <= grain || at::in_parallel_region() || at::get_num_threads() == 1) {
    body({0, count});
    return;
  }
  SharedLoop loop(body);
  const auto run_share = [](int64_t begin, int64_t end, void* context) {
    static_cast<SharedLoop*>(context)->run_share({begin, end - begin});
  };
  const AOTITorchError status = torch_parallel_for(0, count, grain, run_share, &loop);
  loop.rethrow();
  TORCH_CHECK(status == AOTI_TORCH_SUCCESS, "torch_knn could not start PyTorch's CPU threads");
}

}  // namespace torch_knn
