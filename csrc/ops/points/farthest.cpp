#include "kernels/common/points/farthest.h"

#include <vector>

#include "kernels/cuda/points/points.h"
#include "ops/exact/request.h"
#include "support/batch_layout.h"
#include "support/dispatch.h"
#include "support/parallel_for.h"
#include "support/progress.h"
#include "support/seed.h"

namespace torch_knn {
namespace {

// An item is shared among threads, or blocks, only where each gets this many values a step.
constexpr int64_t kCpuShare = 1 << 14;
constexpr int64_t kGpuShare = 1 << 14;
// Below this, a launch for each step costs more than sharing saves.
constexpr int64_t kLeastGpuShares = 6;

template <class T>
void sample_on_cpu(const Farthest<T>& work) {
  const bool shares_items = work.items.count < at::get_num_threads() / 2 + 1;
  Progress progress("samples", work.items.count * work.samples);
  const auto sample = [&](int64_t item) {
    const int64_t size = work.items.span(item).size;
    const int64_t most_shares = shares_items ? at::get_num_threads() : 1;
    std::vector<Candidate<T>> bests(
        std::clamp<int64_t>(size * work.rows.width / kCpuShare, 1, most_shares));
    const int64_t share_size = ceil_div(size, std::ssize(bests));
    Candidate<T> last = Candidate<T>::padding();
    for (int64_t step = 0; step < work.samples; ++step) {
      progress.update(item * work.samples + step);
      parallel_tasks(std::ssize(bests), [&](int64_t share) {
        const Farthest<T> own = work;
        bests[share] = own.best_of(item, step, last, {share * share_size, share_size}, 1);
      });
      last = *std::min_element(bests.begin(), bests.end());
      work.write(item, step, last);
    }
  };
  if (shares_items) {
    for (int64_t item = 0; item < work.items.count; ++item) sample(item);
  } else {
    parallel_tasks(work.items.count, sample);
  }
  progress.finish();
}

template <class T>
void sample_on_cuda(const Farthest<T>& work, const at::Tensor& like, cuda::Device device) {
  const int64_t wanted = work.items.mean_size() * work.rows.width / kGpuShare;
  const int64_t shares = wanted < kLeastGpuShares
                             ? 1
                             : std::clamp<int64_t>(2L * device.multiprocessors / work.items.count,
                                                   1, std::min<int64_t>(wanted, 1024));
  const Buffer<Candidate<T>> bests(like, shares > 1 ? 2 * shares * work.items.count : 0);
  cuda::launch_farthest(work, static_cast<int>(shares), bests.data(), device);
}

c10::SymDimVector check_sampling(const SearchSide& side, const c10::SymInt& n_samples) {
  c10::SymDimVector shape = check_rows(side.named_rows(), side.named_rows());
  working_dtype(side.named_rows(), side.named_rows());
  side.check();
  TORCH_SYM_CHECK(n_samples.sym_ge(0), "n_samples must be at least 0, got ", n_samples);
  if (side.ptr.defined()) shape.push_back(side.ptr.sym_size(0) - 1);
  shape.push_back(n_samples);
  return shape;
}

at::Tensor farthest_host(bool is_meta, const at::Tensor& x, c10::SymInt n_samples,
                         const OptionalTensor& ptr, const OptionalTensor& given_mask,
                         c10::SymInt seed, const OptionalTensor& drawn, bool random_start) {
  const SearchSide side(SearchSide::kGraph, x, ptr, given_mask);
  const c10::SymDimVector shape = check_sampling(side, n_samples);
  at::Tensor indices = at::empty_symint(shape, x.options().dtype(at::kLong));
  if (is_meta) return indices;
  const at::Tensor offsets = ptr ? side.safe_offsets("ptr") : at::Tensor();
  if (indices.numel() == 0) return indices;
  // Every step reads all rows, and a CPU takes three times as long if it must convert float16.
  const at::ScalarType dtype = working_dtype({"x", x}, {"x", x});
  const at::Tensor rows =
      (x.is_cpu() && x.scalar_type() == at::kHalf ? x.to(dtype) : readable(x, dtype)).contiguous();
  const at::Tensor mask = side.for_each_row(side.mask, at::kBool);
  visit_dtype(rows, [&]<class T>(T) {
    const TypedRows<T> view = typed_rows<T>(rows);
    const Buffer<T> gaps(rows, view.rows);
    const Farthest<T> work = {
        view,
        {data_or_null<bool>(mask), nullptr},
        {indices.numel() / indices.size(-1), x.size(-2), data_or_null<int64_t>(offsets)},
        indices.size(-1),
        seed_of(seed.expect_int(), drawn, {"x", x}),
        random_start,
        gaps.data(),
        indices.mutable_data_ptr<int64_t>()};
    if (x.is_cpu()) return sample_on_cpu(work);
    on_cuda([&](auto device) { sample_on_cuda(work, x, device); });
  });
  return indices;
}

at::Tensor farthest(const at::Tensor& x, c10::SymInt n_samples, const OptionalTensor& ptr,
                    const OptionalTensor& mask, OptionalSeed seed, bool random_start) {
  check_sampling({SearchSide::kGraph, x, ptr, mask}, n_samples);
  if (!random_start) seed = 0;
  const SeedArguments arguments(seed, x);
  return call_operator<"_farthest_points">(x.detach(), n_samples, ptr, mask, arguments.given,
                                           arguments.drawn, random_start);
}

}  // namespace

at::Tensor farthest_points(const at::Tensor& x, c10::SymInt n_samples, const OptionalTensor& ptr,
                           const OptionalTensor& mask, const OptionalSeed& seed,
                           bool random_start) {
  return call_operator<"farthest_points">(x, n_samples, ptr, mask, seed, random_start);
}

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_composite<&farthest>(
      library,
      "farthest_points(Tensor x, SymInt n_samples, Tensor? ptr=None, Tensor? mask=None, "
      "SymInt? seed=None, bool random_start=True) -> Tensor");
  define_operator<&farthest_host>(
      library,
      "_farthest_points(Tensor x, SymInt n_samples, Tensor? ptr, Tensor? mask, SymInt seed, "
      "Tensor? drawn, bool random_start=True) -> Tensor");
}

}  // namespace torch_knn
