#pragma once

// What the searches of both indexes do around their own selection.

#include <c10/util/FunctionRef.h>

#include "ops/distance/distance.h"

namespace torch_knn {

using OptionalSize = std::optional<c10::SymInt>;

// A search's arguments that say which rows a query may find. The corpus's have an entry for each
// id.
struct IndexLabels {
  const OptionalTensor& mask;
  const OptionalTensor& query_group;
  const OptionalTensor& corpus_group;
  bool same_group;
};

// Returns the shape of the results.
c10::SymDimVector check_index_search(Named index, const c10::SymInt& width, const at::Tensor& query,
                                     const c10::SymInt& k, const IndexLabels& labels);

// As contiguous int64, with one for each row of `query`. Undefined stays so.
at::Tensor groups_by_row(const at::Tensor& query_group, const at::Tensor& query);

void check_covers(const char* name, int64_t covered, int64_t highest_id);

// Gives NaN distances to the rows of a contiguous query that are not finite.
void mark_failed_queries(const at::Tensor& query, const at::Tensor& distances,
                         const at::Tensor& indices);

struct IndexSearch {
  struct Found {
    at::Tensor distances;
    at::Tensor ids;
    at::Tensor places;
  };

  // Takes a float32 query, k, and the rows of the corpus if there is one.
  c10::function_ref<Found(const at::Tensor&, const c10::SymInt&, OptionalSize)> select;
  // A corpus and indices into it, which stand for the found places.
  c10::function_ref<TensorPair(const at::Tensor&)> stored_rows;
  std::string_view metric;
  bool is_rough;  // Whether even a fresh index only estimates its distances.

  // Converts the query. With a corpus or a float64 query, measures and orders again.
  TensorPair run(const at::Tensor& query, const c10::SymInt& k, const OptionalTensor& corpus,
                 OptionalSize shortlist) const;
};

}  // namespace torch_knn
