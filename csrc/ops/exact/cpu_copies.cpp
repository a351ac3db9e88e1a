#include "ops/exact/cpu_copies.h"

#include <algorithm>

#include "kernels/common/exact/copies.h"
#include "support/parallel_for.h"

namespace torch_knn {
namespace {

// Masking takes about as long as this many queries do.
constexpr int64_t kLeastQueriesForCopies = 32;
constexpr int64_t kCopySample = 512;

// It finds a row that makes up about a hundredth of the corpus.
template <class T>
bool sample_has_triples(const Copies<T>& copies) {
  const int64_t count = copies.rows.rows;
  const int64_t stride = golden_stride(static_cast<uint32_t>(count));
  std::vector<uint64_t> hashes;
  for (int64_t i = 0; i < kCopySample; ++i) {
    const int64_t row = i * stride % count;
    if (copies.labels.takes_part(row)) hashes.push_back(copies.hash(row, OneThread{}));
  }
  std::ranges::sort(hashes);
  for (size_t i = 2; i < hashes.size(); ++i) {
    if (hashes[i] == hashes[i - 2]) return true;
  }
  return false;
}

}  // namespace

template <class T>
at::Tensor mask_without_copies(const Search<T>& search) {
  Copies<T> copies = Copies<T>::of(search);
  const int64_t count = search.corpus.rows;
  if (search.items.output.mean_size() < kLeastQueriesForCopies || count < 4 * kCopySample ||
      count > Copies<T>::kMaxRows || !sample_has_triples(copies)) {
    return {};
  }
  at::Tensor kept = at::empty({count}, at::kBool);
  const Buffer<int32_t> bucket_of(kept, count);
  const Buffer<CopyBucket> buckets(kept, count);
  const Buffer<int32_t> witnesses(kept, count);
  CopyCounts counts = {};
  copies.bucket_of = bucket_of.data();
  copies.buckets = buckets.data();
  copies.witnesses = witnesses.data();
  copies.kept = kept.mutable_data_ptr<bool>();
  copies.counts = &counts;
  const int64_t width = search.corpus.width;
  parallel_for_on_cpu(count, 2, ClearCopies<T>{copies});
  parallel_for_on_cpu(count, 8 * width, HashCopies<T>{copies}, OneThread{});
  parallel_for_on_cpu(count, width, WitnessCopies<T>{copies}, OneThread{});
  parallel_for_on_cpu(count, copies.needed, MaskCopies<T>{copies});
  // A mask ends a graph's sharing of each pair between its rows, so it must spare as much.
  const bool pays = search.is_self_search() ? kept.count_nonzero().item<int64_t>() < count / 50 * 49
                                            : counts.masked >= CopyCounts::kEnough;
  return pays ? kept : at::Tensor();
}

TORCH_KNN_INSTANTIATE(mask_without_copies);

}  // namespace torch_knn
