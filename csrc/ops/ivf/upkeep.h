#pragma once

// Keeps the lists and the calibration fit for the rows, as those grow and drift. Each step comes
// only once a fixed share of the rows has changed, so its time is amortised.

#include "ops/ivf/encode.h"

namespace torch_knn::ivf {

// Rows on their way into an index that has lists.
class Arrival {
 public:
  // `kept` is how many of the index's rows stay. The header counts the rows' misfits.
  Arrival(const Index& index, const at::Tensor& rows, int64_t kept, Header& header);

  // Whether to train anew on all rows, rather than add these to the lists.
  bool needs_training() const;

  // Adds any lists that the rows need to `index`, and returns their assignment.
  Assignment make_room(Index& index) const;

 private:
  bool has_crowded_lists() const;

  const Index& index_;
  const at::Tensor& rows_;
  const Header& header_;
  int64_t kept_;
  int64_t size_;
  Assignment assignment_;
  at::Tensor misfits_;
};

// Removals wait twice as long, so that where rows come and go, an addition looks at the lists.
bool needs_calibration(const Header& header, bool is_removal = false);

}  // namespace torch_knn::ivf
