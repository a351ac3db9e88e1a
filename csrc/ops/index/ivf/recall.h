#pragma once

// Searches that keep a recall. They need an index of the current format.

#include "kernels/common/index/ivf/reach.h"
#include "ops/index/ivf/search.h"

namespace torch_knn::ivf {

// Owns a CentroidTable.
class CentroidDistances {
 public:
  CentroidDistances(const Index& index, const at::Tensor& queries);

  CentroidTable table() const;

 private:
  at::Tensor distances_;
  at::Tensor inverse_norms_;
};

Found search_for_recall(const Request& request, int64_t k, double recall);

// The ids of the k nearest rows of a contiguous float32 corpus.
at::Tensor choose_in_corpus(const Request& request, const at::Tensor& corpus,
                            std::string_view metric, int64_t k, double recall);

}  // namespace torch_knn::ivf
