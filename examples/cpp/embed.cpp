// Trains an embedding of clustered points with LibTorch alone: once by Adam on UMAP's loss, and
// once by the layout operator.

#include <torch/optim/adam.h>
#include <torch/types.h>
#include <torch/utils.h>
#include <torch_knn/torch_knn.h>

#include <exception>
#include <iostream>

namespace {

constexpr int64_t kRows = 2000;
constexpr int64_t kClusters = 8;

// The share of embedded neighbours that are of one cluster.
float agreement(const torch::Tensor& embedding, const torch::Tensor& labels) {
  const torch::Tensor neighbors = torch_knn::knn_graph(embedding, 10).indices;
  const torch::Tensor theirs = torch_knn::gather_neighbors(labels, neighbors);
  return theirs.eq(labels.unsqueeze(1)).to(torch::kFloat).mean().item<float>();
}

void run(torch::Device device) {
  torch::manual_seed(0);
  const torch::Tensor labels = torch::arange(kRows, device) % kClusters;
  const torch::Tensor rows = torch::randn({kClusters, 32}, device).index_select(0, labels) +
                             torch::randn({kRows, 32}, device);

  const auto [distances, indices] = torch_knn::knn_graph(rows, 14);
  const auto [edge_index, weights] = torch_knn::umap_fuzzy_graph(distances, indices);
  const auto [a, b] = torch_knn::umap_curve_parameters();

  const torch::Tensor embedding = torch::randn({kRows, 2}, device).requires_grad_();
  std::cout << "agreement at random: " << agreement(embedding, labels) << '\n';
  torch::optim::Adam optimizer({embedding}, 0.2);
  for (int step = 0; step < 300; ++step) {
    optimizer.zero_grad();
    torch_knn::umap_loss(embedding, edge_index, weights, a, b).backward();
    optimizer.step();
  }
  std::cout << "agreement after Adam: " << agreement(embedding, labels) << '\n';

  const torch::Tensor start = torch_knn::umap_spectral_init(edge_index, weights, kRows);
  const torch::Tensor layout = torch_knn::umap_optimize_layout(start, edge_index, weights, a, b);
  std::cout << "agreement after the layout: " << agreement(layout, labels) << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  if (argc > 2) {
    std::cerr << "usage: embed [DEVICE]\n";
    return 2;
  }
  try {
    run(torch::Device(argc == 2 ? argv[1] : "cpu"));
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
