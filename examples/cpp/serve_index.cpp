// Opens an IVFIndex that Python or C++ saved, searches and edits it, and saves it again.

#include <torch_knn/torch_knn.h>

#include <exception>
#include <iostream>

namespace {

void run(const char* source, const char* target, at::Device device) {
  const auto index = torch_knn::load_index<torch_knn::IVFIndex>(source, device);
  const at::Tensor ids = index->ids().slice(0, 0, 10);
  const at::Tensor found = index->search(index->reconstruct(ids), 1).indices.flatten();
  std::cout << "rows that find themselves: " << found.eq(ids).sum().item<int64_t>() << '\n';

  index->remove(ids);
  index->rebuild();
  torch_knn::save_index(index, target);
  std::cout << "rows saved: " << index->size() << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3 && argc != 4) {
    std::cerr << "usage: serve_index SOURCE TARGET [DEVICE]\n";
    return 2;
  }
  try {
    run(argv[1], argv[2], at::Device(argc == 4 ? argv[3] : "cpu"));
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
