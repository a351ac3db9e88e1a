#pragma once

#include "kernels/common/problem.h"
#include "kernels/cpu/distance/row_reader.h"

namespace torch_knn::cpu {

// The one distance function on the CPU. Every instruction set gives the same bits.
template <class T>
class Measure {
 public:
  Measure(Metric metric, int64_t width, InstructionSet instructions);

  T operator()(Row<T> query, Row<T> corpus) const {
    return distance_from_sum(metric_, sum_(query, corpus, width_), query, corpus, width_);
  }

  T sum(Row<T> query, Row<T> corpus) const { return sum_(query, corpus, width_); }

 private:
  Metric metric_;
  int64_t width_;
  T (*sum_)(Row<T>, Row<T>, int64_t);
};

template <class T>
T inverse_norm(const T* row, int64_t width);

// Measures a range of the pairs. Without inverse norms, it computes those of the rows that it
// reads.
template <class T>
void measure_pairs(const Pairs<T>& pairs, Span range, InstructionSet instructions, T* distances);

// Completes the gradient of the given rows of one input. It adds pairs in their own order, so the
// result does not depend on how rows are shared among threads.
template <class T>
void accumulate_gradient(const PairGradients<T>& work, Side side, Span owned,
                         InstructionSet instructions);

}  // namespace torch_knn::cpu
