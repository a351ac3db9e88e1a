#pragma once

// Searches whose queries each get as many results as they have.

#include <torch_knn/points.h>

#include "ops/exact/request.h"

namespace torch_knn {

enum class RangeOrder : uint8_t { ByDistance, ByIndex };

// Each query's first k rows within the radius, of a checked request without batch dimensions. The
// memory follows what is found, not k. By index, there are no distances. Waits for the device.
Ranges find_ranges(const SearchRequest& given, RangeOrder order);

// The first k rows by index within the radius of a request under sqeuclidean, padded with -1.
at::Tensor find_first_within(const SearchRequest& request);

// The greatest value of the working dtype that is below the bound, once that is rounded to it.
double just_below(double bound, const at::Tensor& rows);

// The query of each of `size` entries.
inline at::Tensor queries_of_entries(const at::Tensor& offsets, const c10::SymInt& size) {
  return at::searchsorted(offsets, at::arange(size, offsets.options()), /*out_int32=*/false,
                          /*right=*/true) -
         1;
}

}  // namespace torch_knn
