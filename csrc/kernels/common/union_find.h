#pragma once

// A lock-free union-find. A tree's root is its lowest vertex, whatever the order of the unions.

#include "kernels/common/atomics.h"

namespace torch_knn {

TORCH_KNN_PORTABLE inline int32_t find_root(int32_t* parents, int32_t vertex) {
  for (;;) {
    const int32_t parent = load_atomically(parents + vertex);
    const int32_t grandparent = load_atomically(parents + parent);
    if (parent == grandparent) return parent;
    replace_atomically(parents + vertex, parent, grandparent);
    vertex = grandparent;
  }
}

// Returns a vertex near the root of the joined tree.
TORCH_KNN_PORTABLE inline int32_t unite(int32_t* parents, int32_t own, int32_t other) {
  for (;;) {
    own = find_root(parents, own);
    other = find_root(parents, other);
    if (own == other || (own < other ? replace_atomically(parents + other, other, own)
                                     : replace_atomically(parents + own, own, other))) {
      return own;
    }
  }
}

}  // namespace torch_knn
