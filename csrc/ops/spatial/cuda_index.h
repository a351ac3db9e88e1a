#pragma once

#include "kernels/cuda/spatial/spatial.h"
#include "ops/spatial/spatial.h"

namespace torch_knn {

template <int kAxes, class T>
SpatialIndex<T, kAxes> cuda_index(const TypedRows<T>& rows, Labels labels, const Partition& parts,
                                  const at::Tensor& like, cuda::Device device) {
  return {rows, labels, parts, like, cuda::kSpatialFanBits, [&](Point<T, kAxes>* points) {
            const Buffer<char> room(like, cuda::ordering_bytes<T, kAxes>(parts));
            cuda::order_points(points, parts, room.data(), device);
          }};
}

}  // namespace torch_knn
