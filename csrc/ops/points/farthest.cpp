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
    if (x.is_cpu()) return sample_on_cpu(work, x);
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
