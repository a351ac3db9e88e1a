// Runs the model that export_torchscript.py saved, searches, and differentiates, without Python.

#include <torch/script.h>
#include <torch_knn/torch_knn.h>

#include <exception>
#include <iostream>

namespace {

void run(const char* path, torch::Device device) {
  torch::jit::Module model = torch::jit::load(path, device);
  const torch::Tensor stored = model.attr("rows").toTensor().detach();
  const torch::Tensor labels = model.attr("classes").toTensor().argmax(1);

  torch::manual_seed(0);
  const torch::Tensor clean = stored.slice(0, 0, 200);
  torch::Tensor noisy = (clean + 0.2 * torch::randn_like(clean)).requires_grad_();

  const torch::Tensor probabilities = model.forward({noisy}).toTensor();
  const torch::Tensor correct = probabilities.argmax(1) == labels.slice(0, 0, 200);
  std::cout << "accuracy on noisy digits: " << correct.to(torch::kFloat).mean().item<float>()
            << '\n';
  probabilities.amax(1).sum().backward();
  std::cout << "gradient norm through the model: " << noisy.grad().norm().item<float>() << '\n';

  // Descending the squared distance to the nearest stored digit removes the noise.
  std::cout << "error before denoising: " << (noisy - clean).norm().item<float>() << '\n';
  for (int step = 0; step < 10; ++step) {
    noisy.mutable_grad().reset();
    const torch_knn::Neighbors nearest = torch_knn::knn(noisy, stored, 1, "sqeuclidean");
    nearest.distances.sum().backward();
    const torch::NoGradGuard no_grad;
    noisy -= 0.25 * noisy.grad();
  }
  std::cout << "error after denoising: " << (noisy - clean).norm().item<float>() << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2 && argc != 3) {
    std::cerr << "usage: classify MODEL [DEVICE]\n";
    return 2;
  }
  try {
    run(argv[1], torch::Device(argc == 3 ? argv[2] : "cpu"));
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
