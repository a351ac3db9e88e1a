#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <thread>

namespace torch_knn {

// Serves the hooks of <torch_knn/progress.h> during one stage of work. Updates may throw.
class Progress {
 public:
  Progress(const char* stage, int64_t total) : stage_(stage), total_(total) {}

  static bool is_observed();

  // Any thread may call this, at any rate; only the one that made the object reports.
  void update(int64_t done);

  void finish() const;

 private:
  using Clock = std::chrono::steady_clock;

  const char* stage_;
  int64_t total_;
  std::thread::id owner_ = std::this_thread::get_id();
  Clock::time_point last_report_ = Clock::now();
};

void warn(const std::string& message);

}  // namespace torch_knn
