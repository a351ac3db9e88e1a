#pragma once

// Checks that UMAP's operators share. Unless noted, they accept symbolic shapes.

#include "kernels/common/umap/edges.h"
#include "support/checks.h"

namespace torch_knn::umap {

void check_positive(const char* name, double value);

void check_not_negative(const char* name, double value);

void check_share(const char* name, double value);

void check_curve(double a, double b);

void check_forces(double a, double b, int64_t negative_sample_rate, double repulsion_strength);

void check_floating(Named argument);

// A floating [rows, columns] tensor of at most 2^31 - 1 rows.
void check_matrix(Named argument);

void check_neighbors(const at::Tensor& distances, const at::Tensor& indices);

void check_edges(const at::Tensor& edge_index, const at::Tensor& weights);
void check_graph(const at::Tensor& embedding, const at::Tensor& edge_index,
                 const at::Tensor& weights);

// A checked graph of real tensors, laid out for kernels. On the CPU its values are checked too, but
// a weight may be NaN, which a loss passes on.
class EdgeList {
 public:
  EdgeList(const at::Tensor& edge_index, const at::Tensor& weights, int64_t vertices);

  const at::Tensor& edge_index() const { return edge_index_; }

  // float32 or float64.
  const at::Tensor& weights() const { return weights_; }

  template <class T>
  Edges<T> view() const {
    const int64_t* ends = edge_index_.const_data_ptr<int64_t>();
    return {ends, ends + weights_.numel(), weights_.const_data_ptr<T>(), weights_.numel(),
            vertices_};
  }

  // Refuses any end that is no vertex, and any weight that is negative or not finite. Waits for the
  // device.
  void check_values() const;

 private:
  void check_weights(bool allows_nan) const;

  at::Tensor edge_index_;
  at::Tensor weights_;
  int64_t vertices_;
};

}  // namespace torch_knn::umap
