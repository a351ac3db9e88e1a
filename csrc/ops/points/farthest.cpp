#include "kernels/common/spatial/tree.h"
#include "ops/exact/request.h"
#include "ops/points/sampling.h"
#include "support/batch_layout.h"
#include "support/dispatch.h"
#include "support/parallel_for.h"
#include "support/seed.h"

namespace torch_knn {
namespace {

c10::SymDimVector check_sampling(const SearchSide& side, const c10::SymInt& n_samples) {
  c10::SymDimVector shape = check_rows(side.named_rows(), side.named_rows());
  working_dtype(side.named_rows(), side.named_rows());
  side.check();
  TORCH_SYM_CHECK(n_samples.sym_ge(0), "n_samples must be at least 0, got ", n_samples);
  if (side.ptr.defined()) shape.push_back(side.ptr.sym_size(0) - 1);
  shape.push_back(n_samples);
  return shape;
}

// How many samples each item takes, and where they go.
struct Samples {
  at::Tensor indices;
  int64_t most;
  at::Tensor offsets;  // Undefined if all take as many.
};

void sample(const SearchSide& side, Seed seed, bool random_start, const Samples& samples) {
  const at::Tensor& x = side.rows;
  const at::Tensor offsets = side.ptr.defined() ? side.safe_offsets("ptr") : at::Tensor();
  if (samples.indices.numel() == 0) return;
  // Every step reads rows. Converting them there would triple a CPU's time for float16, and delay
  // each of a GPU's short steps in few columns.
  const at::ScalarType dtype = working_dtype({"x", x}, {"x", x});
  const bool converts = x.is_cpu() ? x.scalar_type() == at::kHalf : x.size(-1) <= kWideSpace;
  const at::Tensor rows = (converts ? x.to(dtype) : readable(x, dtype)).contiguous();
  const at::Tensor mask = side.for_each_row(side.mask, at::kBool);
  const int64_t items =
      offsets.defined() ? offsets.numel() - 1 : samples.indices.numel() / samples.most;
  visit_dtype(rows, [&]<class T>(T) {
    const TypedRows<T> view = typed_rows<T>(rows);
    const Buffer<T> gaps(rows, view.rows);
    const Farthest<T> work = {view,
                              {data_or_null<bool>(mask), nullptr},
                              {items, x.size(-2), data_or_null<int64_t>(offsets)},
                              samples.most,
                              seed,
                              random_start,
                              gaps.data(),
                              samples.indices.mutable_data_ptr<int64_t>(),
                              data_or_null<int64_t>(samples.offsets)};
    if (x.is_cpu()) return sample_on_cpu(work, x);
    on_cuda([&](auto device) { sample_on_cuda(work, x, device); });
  });
}

at::Tensor farthest_host(bool is_meta, const at::Tensor& x, c10::SymInt n_samples,
                         const OptionalTensor& ptr, const OptionalTensor& mask, c10::SymInt seed,
                         const OptionalTensor& drawn, bool random_start) {
  const SearchSide side(SearchSide::kGraph, x, ptr, mask);
  const c10::SymDimVector shape = check_sampling(side, n_samples);
  at::Tensor indices = at::empty_symint(shape, x.options().dtype(at::kLong));
  if (is_meta) return indices;
  sample(side, seed_of(seed.expect_int(), drawn, {"x", x}), random_start,
         {indices, indices.size(-1), {}});
  return indices;
}

// torch_cluster's sampling: a count for each item, and no padding. With `drawn`, it starts at
// random.
at::Tensor farthest_by_counts_host(bool /*is_meta*/, const at::Tensor& x, const at::Tensor& ptr,
                                   const at::Tensor& counts, const OptionalTensor& drawn) {
  const SearchSide side(SearchSide::kGraph, x, ptr);
  check_sampling(side, 0);
  check_values({"counts", counts}, at::kLong, ptr.numel() - 1, {"x", x});
  const at::Tensor own = at::constant_pad_nd(counts.flatten().clamp(0, x.size(0)), {1, 0});
  const at::Tensor offsets = own.cumsum(0);
  const at::Tensor sizes = at::stack({offsets[-1], own.max()}).cpu();
  const at::Tensor indices = at::empty({sizes[0].item<int64_t>()}, offsets.options());
  sample(side, seed_of(0, drawn, {"x", x}), drawn.has_value(),
         {indices, sizes[1].item<int64_t>(), offsets});
  return indices.masked_select(indices.ge(0));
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
  define_dynamic<&farthest_by_counts_host>(
      library, "_farthest_by_counts(Tensor x, Tensor ptr, Tensor counts, Tensor? drawn) -> Tensor");
}

}  // namespace torch_knn
