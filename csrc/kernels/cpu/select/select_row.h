#pragma once

#include <algorithm>
#include <memory_resource>
#include <vector>

#include "kernels/common/problem.h"
#include "kernels/common/select/value_rows.h"

namespace torch_knn::cpu {

// Collects what passes a limit, which falls whenever the buffer fills: linear time for any k.
template <class T>
void select_row(const ValueRows<T>& rows, int64_t number, const Output<T>& output,
                std::pmr::vector<Candidate<T>>& buffer) {
  constexpr int64_t kRun = 32;
  const auto row = rows[number];
  const int64_t k = std::min(output.k, row.length);
  const T sign = row.largest ? -1 : 1;
  Candidate<T> limit = Candidate<T>::padding();
  const auto keep_best = [&] {
    if (std::ssize(buffer) <= k) return;
    std::nth_element(buffer.begin(), buffer.begin() + k - 1, buffer.end());
    buffer.resize(k);
    limit = buffer.back();
  };
  buffer.clear();
  for (int64_t first = 0; first < row.length; first += kRun) {
    const int64_t end = std::min(first + kRun, row.length);
    int promising = 0;
    for (int64_t i = first; i < end; ++i) promising += sign * row.values[i] <= limit.rank ? 1 : 0;
    for (int64_t i = first; promising != 0 && i < end; ++i) {
      if (row[i] < limit) buffer.push_back(row[i]);
    }
    if (std::ssize(buffer) >= 2 * k) keep_best();
  }
  keep_best();
  std::sort(buffer.begin(), buffer.end());
  for (int64_t column = 0; column < output.k; ++column) {
    output.write(number, column,
                 column < std::ssize(buffer) ? buffer[column] : Candidate<T>::padding(), 0);
  }
}

}  // namespace torch_knn::cpu
