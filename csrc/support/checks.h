#pragma once

// Argument checks that several operators share. They accept symbolic shapes.

#include <string_view>

#include "kernels/common/metric.h"
#include "support/aten.h"

namespace torch_knn {

// An argument, under the name that the caller knows it by.
struct Named {
  const char* name;
  const at::Tensor& tensor;
};

Metric parse_metric(std::string_view name, double p);

std::string_view name_of(Metric metric);

void check_dense(Named argument);

void check_same_device(Named argument, Named reference);

void check_integer(Named argument);

void check_same_shape(Named argument, Named reference);

// A tensor of `count` values of this dtype, on the reference's device.
void check_values(Named argument, at::ScalarType dtype, int64_t count, Named reference);

// Limits far above any real use, so that a slip is refused before it takes hours or all the memory.
// docs/contract.md states them.
inline constexpr int64_t kMaxSetting = 4096;
inline constexpr int64_t kMaxIterations = 1'000'000;

void check_count(const char* name, int64_t value, int64_t least, int64_t most = kLargest<int32_t>);

// The dtype in which these inputs are computed: float64 or float32.
at::ScalarType working_dtype(Named first, Named second);

// Checks two sets of rows, [..., n, d] and [..., m, d], and returns their broadcast batch shape.
c10::SymDimVector check_rows(Named query, Named corpus);

// Both must have it already.
void check_working_dtype(Named first, Named second);

// All but the last two dimensions.
c10::SymIntArrayRef batch_shape(const at::Tensor& tensor);

// Broadcasts an argument's batch shape with that of the `others`.
c10::SymDimVector broadcast_batch(Named argument, c10::SymIntArrayRef batch, const char* others);

// Names the first row of floating [..., rows, columns] that holds NaN or infinity, among those that
// `mask` [..., rows] lets take part. Waits for the device.
void check_finite(Named rows, const at::Tensor& mask = {});

// Reads the values, so `indices` must be a contiguous int64 tensor on the CPU.
void check_index_range(Named indices, int64_t rows);

}  // namespace torch_knn
