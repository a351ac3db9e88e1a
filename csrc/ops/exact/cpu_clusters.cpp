#include "ops/exact/cpu_clusters.h"

#include <algorithm>
#include <cmath>

#include "kernels/common/random.h"
#include "support/cpu_context.h"

namespace torch_knn {
namespace {

constexpr int64_t kLeastOrderedQueries = 256;
constexpr int64_t kLeastOrderedRows = 2048;
constexpr int64_t kClusterProbes = 32;
// In float32, the filter's error is about a hundredth of the distance from the centre.
template <class T>
constexpr double kTightShare = sizeof(T) == sizeof(float) ? 0.025 : 1e-6;

template <class T>
double squared_gap(const TypedRows<T>& rows, int64_t first, int64_t second) {
  const TypedRow<T> own = rows[first];
  const TypedRow<T> other = rows[second];
  double sum = 0;
  for (int64_t column = 0; column < rows.width; ++column) {
    const double step = own[column] * own.inverse_norm - other[column] * other.inverse_norm;
    sum += step * step;
  }
  return sum;
}

// Along a random line, tight clusters are short runs.
template <class T>
std::vector<int64_t> order_along_a_line(const TypedRows<T>& rows) {
  std::vector<double> direction(rows.width);
  RandomStream random(0, 0);
  std::ranges::generate(direction, [&] { return random.centred(); });
  std::vector<std::pair<double, int64_t>> places(rows.rows);
  parallel_rows(rows.rows, rows.width, [&](Span span) {
    for (int64_t row = span.begin; row < span.begin + span.size; ++row) {
      const double place = rows[row].inverse_norm * rows[row].visit([&](const auto* values) {
        double sum = 0;
        for (int64_t i = 0; i < rows.width; ++i) sum += direction[i] * T(values[i]);
        return sum;
      });
      places[row] = {std::isfinite(place) ? place : 0, row};
    }
  });
  std::ranges::sort(places);
  std::vector<int64_t> order(rows.rows);
  std::ranges::transform(places, order.begin(), &std::pair<double, int64_t>::second);
  return order;
}

}  // namespace

template <class T>
std::vector<int64_t> order_of_tight_clusters(const Search<T>& search) {
  const int64_t n = search.query.rows;
  if (search.items.output.count > 1 || search.items.output.ptr || !search.metric.is_product() ||
      search.metric == Metric::InnerProduct || n < kLeastOrderedQueries ||
      search.corpus.rows < kLeastOrderedRows) {
    return {};
  }
  std::vector<int64_t> order = order_along_a_line(search.query);
  // Measuring all the pairs of a cluster with a smaller share than this costs little.
  const int64_t run = n / 64;
  int64_t tight = 0;
  for (int64_t probe = 0; probe < kClusterProbes; ++probe) {
    const int64_t place = (n - run) * probe / kClusterProbes;
    const double near = squared_gap(search.query, order[place], order[place + run]);
    const double far = squared_gap(search.query, order[place], order[(place + n / 2) % n]);
    tight += near > 0 && near < kTightShare<T> * kTightShare<T> * far ? 1 : 0;
  }
  return tight >= kClusterProbes / 8 ? order : std::vector<int64_t>();
}

TORCH_KNN_INSTANTIATE(order_of_tight_clusters);

}  // namespace torch_knn
