// Runs the AOTInductor package that export_aoti.py wrote, without Python. It calls no function of
// torch_knn: linking the library registers the operators that the package needs.

#include <ATen/ops/zeros.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <exception>
#include <iostream>

namespace {

// A ring and a bar, as 8 x 8 images.
at::Tensor draw_zero_and_one() {
  const at::Tensor images = at::zeros({2, 8, 8});
  images[0].slice(1, 2, 6).fill_(0.8);
  images[0].slice(0, 1, 7).slice(1, 1, 7).fill_(0.6);
  images[0].slice(0, 2, 6).slice(1, 3, 5).fill_(0);
  images[1].slice(1, 3, 6).fill_(0.9);
  return images.flatten(1);
}

void run(const char* path, at::Device device) {
  torch::inductor::AOTIModelPackageLoader package(path);
  const at::Tensor digits = package.run({draw_zero_and_one().to(device)})[0].argmax(1);
  std::cout << "the ring is read as: " << digits[0].item<int64_t>() << '\n';
  std::cout << "the bar is read as: " << digits[1].item<int64_t>() << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2 && argc != 3) {
    std::cerr << "usage: run_package PACKAGE [DEVICE]\n";
    return 2;
  }
  try {
    run(argv[1], at::Device(argc == 3 ? argv[2] : "cpu"));
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
