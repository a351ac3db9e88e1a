// Learns a weight for each column through a UMAP layout, with LibTorch alone. A few columns tell
// the clusters apart, and the rest are noise that hides them.

#include <torch/optim/adam.h>
#include <torch/types.h>
#include <torch/utils.h>
#include <torch_knn/torch_knn.h>

#include <exception>
#include <iostream>
#include <optional>

namespace {

constexpr int64_t kRows = 800;
constexpr int64_t kClusters = 8;
constexpr int64_t kNoiseColumns = 40;
constexpr int kSteps = 20;

torch::Tensor draw_rows(const torch::Tensor& labels) {
  const torch::TensorOptions floats = labels.options().dtype(torch::kFloat);
  const torch::Tensor centres = 2 * torch::eye(kClusters, floats).index_select(0, labels);
  return torch::cat({centres + 0.3 * torch::randn_like(centres),
                     1.5 * torch::randn({kRows, kNoiseColumns}, floats)},
                    1);
}

// The share of embedded neighbours that are of one cluster.
float agreement(const torch::Tensor& layout, const torch::Tensor& labels) {
  const torch::Tensor neighbors = torch_knn::knn_graph(layout, 10).indices;
  const torch::Tensor theirs = torch_knn::gather_neighbors(labels, neighbors);
  return theirs.eq(labels.unsqueeze(1)).to(torch::kFloat).mean().item<float>();
}

// Low if the points near each point are of its cluster.
torch::Tensor class_loss(const torch::Tensor& layout, const torch::Tensor& labels) {
  const torch::Tensor squares = torch_knn::pairwise_distance(layout, {}, "sqeuclidean");
  const torch::Tensor nearness = (1 - torch::eye(kRows, layout.options())) / (1 + squares);
  return -((nearness * labels.eq(labels.unsqueeze(1))).sum(1) / nearness.sum(1)).log().mean();
}

void run(torch::Device device) {
  torch::manual_seed(0);
  const torch::Tensor labels = torch::arange(kRows, device) % kClusters;
  const torch::Tensor rows = draw_rows(labels);

  const torch::Tensor log_weights = torch::zeros({rows.size(1)}, device).requires_grad_();
  torch::optim::Adam optimizer({log_weights}, 0.1);
  std::optional<torch::Tensor> anchor;
  for (int step = 0; step < kSteps; ++step) {
    const torch::Tensor layout =
        torch_knn::umap_embed(rows * log_weights.exp(), /*n_neighbors=*/15, /*n_components=*/2,
                              "euclidean", /*min_dist=*/0.1, /*spread=*/1, anchor);
    optimizer.zero_grad();
    class_loss(layout, labels).backward();
    optimizer.step();
    anchor = layout.detach();
  }

  const torch::Tensor unseen = draw_rows(labels);
  const torch::Tensor weighted = unseen * log_weights.detach().exp();
  std::cout << "agreement before training: " << agreement(torch_knn::umap_embed(unseen), labels)
            << "\nagreement after training: " << agreement(torch_knn::umap_embed(weighted), labels)
            << '\n';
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
