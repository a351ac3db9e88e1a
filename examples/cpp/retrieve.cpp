// Queries and edits the index in the model that retrieval.py saved, and builds one, without Python.

#include <torch/script.h>
#include <torch_knn/torch_knn.h>

#include <exception>
#include <iostream>

namespace {

float share_equal(const torch::Tensor& found, const torch::Tensor& ids) {
  return (found.flatten() == ids).to(torch::kFloat).mean().item<float>();
}

void run(const char* path, torch::Device device) {
  torch::jit::Module model = torch::jit::load(path, device);
  torch::jit::Module index = model.attr("index").toModule();
  const torch::Tensor keys = model.attr("keys").toTensor().detach();
  const torch::Tensor ids = torch::arange(50, torch::device(device).dtype(torch::kLong));

  torch::manual_seed(0);
  const torch::Tensor clean = keys.index_select(0, ids);
  const torch::Tensor noisy = (clean + 0.02 * torch::randn_like(clean)).requires_grad_();
  model.forward({noisy}).toTensor().amax(1).sum().backward();
  std::cout << "gradient norm through the model: " << noisy.grad().norm().item<float>() << '\n';

  const auto nearest = [&] {
    return index.run_method("search", noisy, 1).toTupleRef().elements()[1].toTensor();
  };
  std::cout << "share of noisy keys found: " << share_equal(nearest(), ids) << '\n';
  index.run_method("remove", ids);
  std::cout << "after removing them: " << share_equal(nearest(), ids) << '\n';

  const auto built = torch_knn::IVFIndex::build(keys, {}, "euclidean", "float16");
  std::cout << "in a new index: " << share_equal(built->search(noisy, 1).indices, ids) << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2 && argc != 3) {
    std::cerr << "usage: retrieve MODEL [DEVICE]\n";
    return 2;
  }
  try {
    run(argv[1], torch::Device(argc == 3 ? argv[2] : "cpu"));
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
