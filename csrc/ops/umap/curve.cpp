// Fits 1 / (1 + a * x^(2b)) by least squares to a curve that is 1 up to min_dist and then decays
// exponentially, at the 300 points of [0, 3 * spread] that umap-learn uses.

#include <cmath>
#include <tuple>

#include "ops/umap/arguments.h"
#include "support/dispatch.h"

namespace torch_knn::umap {
namespace {

// The squared error, and the normal equations of a step in (log a, b).
struct Fit {
  double log_a;
  double b;
  double error = 0;
  double aa = 0;
  double ab = 0;
  double bb = 0;
  double toward_a = 0;
  double toward_b = 0;

  // With a spread of 1.
  Fit(double min_dist, double given_log_a, double given_b) : log_a(given_log_a), b(given_b) {
    constexpr int kPoints = 300;
    for (int point = 1; point < kPoints; ++point) {
      const double x = 3.0 * point / (kPoints - 1);
      const double similarity = 1 / (1 + std::exp(log_a + 2 * b * std::log(x)));
      const double miss = (x < min_dist ? 1 : std::exp(min_dist - x)) - similarity;
      const double by_a = -similarity * (1 - similarity);
      const double by_b = by_a * 2 * std::log(x);
      error += miss * miss;
      aa += by_a * by_a;
      ab += by_a * by_b;
      bb += by_b * by_b;
      toward_a += by_a * miss;
      toward_b += by_b * miss;
    }
  }
};

std::tuple<double, double> curve_parameters(double min_dist, double spread) {
  check_not_negative("min_dist", min_dist);
  check_positive("spread", spread);
  TORCH_CHECK(min_dist <= spread, "min_dist must be at most spread (", spread, "), got ", min_dist);
  Fit fit(min_dist / spread, 0, 1);
  // Gauss-Newton, halving the steps whenever one fails.
  for (double length = 1; length > 1e-3;) {
    const double scale = length / (fit.aa * fit.bb - fit.ab * fit.ab);
    const Fit next(min_dist / spread,
                   fit.log_a + scale * (fit.bb * fit.toward_a - fit.ab * fit.toward_b),
                   fit.b + scale * (fit.aa * fit.toward_b - fit.ab * fit.toward_a));
    if (next.error < fit.error) {
      fit = next;
    } else {
      length /= 2;
    }
  }
  return {std::exp(fit.log_a - 2 * fit.b * std::log(spread)), fit.b};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_composite<&curve_parameters>(
      library, "umap_curve_parameters(float min_dist=0.1, float spread=1.0) -> (float, float)");
}

}  // namespace torch_knn::umap
