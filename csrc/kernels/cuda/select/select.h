#pragma once

// Selects from a stream of candidates for each row, at the speed of memory. The stream is given
// values, or an earlier pass's results.

#include "kernels/common/select/value_rows.h"
#include "kernels/cuda/select/bands.h"
#include "kernels/cuda/select/selector_space.h"

namespace torch_knn::cuda {

template <class T>
struct CandidateRows {
  const Candidate<T>* candidates;
  int64_t length;

  struct Row {
    const Candidate<T>* candidates;
    int64_t length;

    TORCH_KNN_PORTABLE Candidate<T> operator[](int64_t place) const { return candidates[place]; }
  };

  TORCH_KNN_PORTABLE Row operator[](int64_t row) const {
    return {candidates + row * length, length};
  }
};

// A task is one split of one row.
template <class T>
struct SelectPass {
  int64_t rows;
  int64_t splits;
  SelectorSpace<T> space;
  // [rows][k][splits], unless there is one split, which goes to the output.
  Candidate<T>* partials;
  Output<T> output;

  TORCH_KNN_PORTABLE void write(int64_t row, int64_t split, int64_t place,
                                Candidate<T> chosen) const {
    if (splits == 1) return output.write(row, place, chosen, 0);
    partials[(row * space.k + place) * splits + split] = chosen;
  }

  TORCH_KNN_PORTABLE int64_t places() const { return splits == 1 ? output.k : space.k; }
};

// A warp takes a task, for k up to a warpful.
template <class Source, class T>
void launch_warp_select(const Source& source, const SelectPass<T>& pass, Device device);

// A thread block takes a task, for k up to kMaxBlockK. The source must be stored.
template <class Source, class T>
void launch_block_select(const Source& source, const SelectPass<T>& pass, SelectorBlock<T> block,
                         Device device);

// The same for k up to kMaxBandedK, in so many blocks.
template <class Source, class T>
void launch_band_select(const Source& source, const SelectPass<T>& pass, const Bands<T>& bands,
                        int64_t blocks, Device device);

// For any k, whole rows are sorted. An item is one of their values, from `first_row` on.
template <class T>
struct RankValues {
  ValueRows<T> rows;
  int64_t first_row;
  T* ranks;

  TORCH_KNN_PORTABLE void operator()(int64_t item) const {
    const auto row = rows[first_row + item / rows.columns];
    const int64_t column = item % rows.columns;
    const T rank = column < row.length ? row[column].rank : kNaN<T>;
    // A sort by bits would tell the signs of NaN and of 0 apart.
    ranks[item] = std::isnan(rank) ? kNaN<T> : rank + 0;
  }
};

// An item is one place of the output.
template <class T>
struct WriteSorted {
  const T* ranks;
  const int64_t* order;
  int64_t columns;
  Output<T> output;

  TORCH_KNN_PORTABLE void operator()(int64_t item) const {
    const int64_t row = item / output.k;
    const int64_t place = item % output.k;
    const int64_t source = row * columns + place;
    const bool exists = place < columns && !std::isnan(ranks[source]);
    output.write(row, place,
                 exists ? Candidate<T>{ranks[source], static_cast<uint32_t>(order[source])}
                        : Candidate<T>::padding(),
                 0);
  }
};

}  // namespace torch_knn::cuda
