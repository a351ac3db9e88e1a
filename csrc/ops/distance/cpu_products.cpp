#include <vector>

#include "kernels/cpu/distance/measure.h"
#include "ops/distance/back_ends.h"
#include "support/cpu_context.h"

namespace torch_knn {
namespace {

constexpr int64_t kLeastSide = 16;
constexpr int64_t kMostSide = 384;
constexpr int64_t kSideValues = 1 << 20;

// Rows in float64; of unit length under cosine.
struct WideRows {
  at::Tensor values;
  std::vector<double> squares;  // NaN for a row that the product cannot serve.

  WideRows(const TypedRows<float>& view, Span rows)
      : values(at::empty({rows.size, view.width}, at::TensorOptions(at::kCPU).dtype(at::kDouble))),
        squares(rows.size) {
    cpu::RowReader<float> reader(view, instruction_set());
    auto* wide = values.mutable_data_ptr<double>();
    for (int64_t i = 0; i < rows.size; ++i, wide += view.width) {
      const Row<float> row = reader[rows.begin + i];
      double square = 0;
#pragma omp simd reduction(+ : square)
      for (int64_t column = 0; column < view.width; ++column) {
        wide[column] = double{row.values[column]} * row.inverse_norm;
        square += wide[column] * wide[column];
      }
      squares[i] = std::isfinite(square) && row.inverse_norm != 0 ? square : kNaN<double>;
    }
  }
};

// NaN where too few digits are left.
void finish_row(const Pairs<float>& pairs, double own_square, const std::vector<double>& squares,
                const double* products, float* distances) {
  // A product errs by less than (width + 2) epsilons of the squares, and 1e-6 of the result is
  // fine.
  const double least_share = static_cast<double>(pairs.query.width + 2) * 0x1p-52 * 1e6;
  const double factor = pairs.metric == Metric::Cosine ? 0.5 : 1;
  const int64_t count = std::ssize(squares);
  if (pairs.metric == Metric::InnerProduct) {
    for (int64_t j = 0; j < count; ++j) {
      distances[j] = static_cast<float>(0 * (own_square + squares[j]) - products[j]);
    }
    return;
  }
  const float most = pairs.metric == Metric::Cosine ? 2 : kLargest<float>;
  const bool takes_root = pairs.metric == Metric::Euclidean;
  for (int64_t j = 0; j < count; ++j) {
    const double total = own_square + squares[j];
    const double difference = total - 2 * products[j];
    const auto value = static_cast<float>(factor * difference);
    const auto spare = static_cast<float>(difference - least_share * total);
    const float distance = takes_root ? std::sqrt(value) : value;
    const float kept = spare > 0 ? distance : kNaN<float>;
    distances[j] = value <= most ? kept : kNaN<float>;
  }
}

}  // namespace

bool cpu_products_pay(const Pairs<float>& pairs) {
  return pairs.metric.is_product() && pairs.query.width > 0 &&
         std::min(pairs.items.output.max_size, pairs.k) >= kLeastSide;
}

void measure_by_cpu_products(const Pairs<float>& pairs, float* distances) {
  const int64_t side = std::clamp(kSideValues / pairs.query.width, kLeastSide, kMostSide);
  const int64_t across = ceil_div(pairs.k, side);
  const cpu::Measure<float> measure(pairs.metric, pairs.query.width, instruction_set());
  parallel_tasks(pairs.items.output.block_count(side) * across, [&](int64_t task) {
    const BlockPlace place = pairs.items.output.locate(task / across, side);
    const Item item = pairs.items[place.part];
    const int64_t first = task % across * side;
    const Span queries = {item.query_begin + place.offset,
                          std::min(side, item.output.size - place.offset)};
    const Span rows = {item.corpus.begin + first, std::min(side, pairs.k - first)};
    const WideRows left(pairs.query, queries);
    const WideRows right(pairs.corpus, rows);
    cpu::PairReader<float> reader(pairs, instruction_set());
    const at::Tensor products = at::mm(left.values, right.values.t());
    for (int64_t i = 0; i < queries.size; ++i) {
      float* row = distances + (item.output.begin + place.offset + i) * pairs.k + first;
      finish_row(pairs, left.squares[i], right.squares,
                 products.const_data_ptr<double>() + i * rows.size, row);
      for (int64_t j = 0; j < rows.size; ++j) {
        if (std::isnan(row[j])) {
          row[j] = measure(reader.query[queries.begin + i], reader.corpus[rows.begin + j]);
        }
      }
    }
  });
}

}  // namespace torch_knn
