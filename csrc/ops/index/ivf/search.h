#pragma once

#include "kernels/common/index/ivf/reach.h"
#include "ops/index/found.h"
#include "ops/index/ivf/index.h"

namespace torch_knn::ivf {

// A probe's list, and what grouping it takes.
inline constexpr int64_t kProbeBytes = 16;

// A checked search of an index that has rows.
struct Request {
  const Index& index;
  const Header& header;
  IndexQueries queries;
  int64_t id_limit = kLargest<int64_t>;  // The labels and the corpus have this many entries.
  bool exclude_self = false;             // Query i is id i.
  bool spares_memory = false;  // An exact search then goes by runs of rows, at some cost in time.
  bool makes_shortlists = false;  // For a corpus, so distances need only rank its rows well.

  // As kernels take it, without probes. Under cosine it needs the queries' inverse norms.
  ListSearch for_kernels(const Found& found, const at::Tensor& norms) const;
};

// Reads the `n_probe` nearest lists of each query.
Found search_lists(const Request& request, int64_t k, int64_t n_probe);

// The memory of a search's `visits`, where rows spill. It points the search at it.
at::Tensor start_visits(ListSearch& search, const at::Tensor& like);

// Measures the lists that the search names.
void scan(const ListSearch& search, const at::Tensor& like);

// Work that goes in runs pays for each, with launches or by reading the index again. So a large
// index allows more scratch than `usual_bytes`.
int64_t scratch_bytes(const Index& index, int64_t usual_bytes);

int64_t queries_per_run(const Request& request, int64_t query_bytes, int64_t usual_bytes);

// The scratch that a scan and its probes take for each query.
int64_t bytes_per_query(const ListSearch& search, const at::Tensor& like);

// Each back end's part of a scan.
void scan_on_cpu(const ListSearch& search);
void scan_on_cuda(const ListSearch& search, cuda::Device device);

// The search of `knn`, of the rows as they are stored. Of rows that tie for the last place, these
// two take those in the lowest slots.
Found search_exactly(const Request& request, int64_t k);

// Overwrites the results of these queries.
void search_exactly(const Request& request, const GatheredRows& queries, const Found& found);

// Takes those with the lowest ids, for which it must sort and copy the rows.
Found search_in_order_of_ids(const Request& request, int64_t k);

// For a corpus of `rows` rows: which of them are in the index, and not masked.
at::Tensor mask_of_present_ids(const Request& request, const GatheredRows& queries, int64_t rows);

// Owns a CentroidTable.
class CentroidDistances {
 public:
  CentroidDistances(const Index& index, const at::Tensor& queries);

  CentroidTable table() const;

 private:
  at::Tensor distances_;
  at::Tensor inverse_norms_;
};

// These two keep a recall, and need an index that has been upgraded. This one finds `length` rows,
// of which the first k have it.
Found search_for_recall(const Request& request, int64_t k, double recall, int64_t length);

// The ids of the k nearest rows of a corpus: one on the host, or a contiguous one that is float32
// or narrow. `given` are the request's queries as they came.
at::Tensor choose_in_corpus(const Request& request, const IndexQueries& given,
                            const at::Tensor& corpus, std::string_view metric, int64_t k,
                            double recall);

}  // namespace torch_knn::ivf
