#pragma once

// Dense, broadcast and ragged batches, all as lists of items over flat rows.

#include <cstdint>

#include "kernels/common/binary_search.h"

namespace torch_knn {

struct Span {
  int64_t begin;
  int64_t size;
};

// Where a block of rows starts. `offset` may lie past the end of a ragged part.
struct BlockPlace {
  int64_t part;
  int64_t offset;
};

// Rows cut into consecutive parts.
struct Partition {
  int64_t count;
  int64_t max_size;    // Dense: the size of each part. Ragged: all rows.
  const int64_t* ptr;  // Null when dense; otherwise non-decreasing and within [0, max_size].

  TORCH_KNN_PORTABLE int64_t total_size() const { return ptr ? max_size : count * max_size; }

  TORCH_KNN_PORTABLE int64_t mean_size() const { return ceil_div(total_size(), count); }

  TORCH_KNN_PORTABLE Span span(int64_t part) const {
    return ptr ? Span{ptr[part], ptr[part + 1] - ptr[part]} : Span{part * max_size, max_size};
  }

  // -1 before the first part, and `count` after the last.
  TORCH_KNN_PORTABLE int64_t part_of(int64_t row) const {
    if (!ptr) return count == 1 ? 0 : row / max_size;
    return first_where(count + 1, [&](int64_t part) { return ptr[part] > row; }) - 1;
  }

  // Blocks never straddle parts. Allowing each ragged part one spare block numbers them without a
  // prefix sum, and lets the host size a grid without reading ptr.
  TORCH_KNN_PORTABLE int64_t block_count(int64_t block_size) const {
    return ptr ? max_size / block_size + count : count * ceil_div(max_size, block_size);
  }

  TORCH_KNN_PORTABLE int64_t first_block(int64_t part, int64_t block_size) const {
    return ptr ? ptr[part] / block_size + part : part * ceil_div(max_size, block_size);
  }

  TORCH_KNN_PORTABLE BlockPlace locate(int64_t block, int64_t block_size) const {
    if (!ptr) {
      const int64_t per_part = ceil_div(max_size, block_size);
      return {block / per_part, block % per_part * block_size};
    }
    const int64_t low = first_where(
        count - 1, [&](int64_t part) { return first_block(part + 1, block_size) > block; });
    const int64_t within = block - first_block(low, block_size);
    return {low, within < 0 ? max_size : within * block_size};
  }
};

struct Item {
  Span output;
  int64_t query_begin;
  int64_t corpus_part;
  Span corpus;
  int64_t index_base;  // Ragged batches return global rows.

  TORCH_KNN_PORTABLE int64_t query_row(int64_t output_row) const {
    return query_begin + output_row - output.begin;
  }
};

struct Items {
  Partition output;
  Partition corpus;
  // Which part of each input an item reads; null where that input is not broadcast.
  const int64_t* query_parts;
  const int64_t* corpus_parts;

  TORCH_KNN_PORTABLE Item operator[](int64_t item) const {
    const Span outputs = output.span(item);
    const int64_t part = corpus_parts ? corpus_parts[item] : item;
    const Span rows = corpus.span(part);
    return {outputs, query_parts ? query_parts[item] * output.max_size : outputs.begin, part, rows,
            corpus.ptr ? rows.begin : 0};
  }
};

}  // namespace torch_knn
