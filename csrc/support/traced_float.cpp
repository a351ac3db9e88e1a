#include "support/traced_float.h"

namespace torch_knn {

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  // Its kernel is in Python, which alone can compute with a symbolic float.
  define_schema(library, "_scalar_as_tensor(Scalar value) -> Tensor");
}

}  // namespace torch_knn
