#include "ops/index/host_header.h"

#include <ATen/ops/empty.h>

#include <mutex>
#include <unordered_map>
#include <utility>

#ifdef TORCH_KNN_WITH_CUDA
#include <c10/cuda/CUDAGraphsC10Utils.h>

#include "support/cuda_context.h"
#endif

namespace torch_knn {
namespace {

struct Knowledge {
  // Keeps the address from being used again, but not the memory.
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  // A header that is a view, or that was overwritten, differs in these.
  const void* data;
  uint32_t version;
  at::Tensor fields = {};
  Tensors upgrade = {};
  bool has_spare_slots = false;
};

// Calls `use` with what is known of the header, under a lock.
template <class Use>
auto with_knowledge(const at::Tensor& header, const Use& use) {
  struct Registry {
    std::mutex mutex;
    std::unordered_map<const c10::StorageImpl*, Knowledge> entries;
    size_t living = 0;
  };
  // Never destroyed, since at exit its tensors could outlive their allocator.
  static auto* const registry = new Registry();
  const c10::VariableVersion& counter = header.unsafeGetTensorImpl()->version_counter();
  Knowledge blank = {header.storage().getWeakStorageImpl(), header.const_data_ptr(),
                     counter.enabled() ? counter.current_version() : 0};
  const std::scoped_lock lock(registry->mutex);
  auto& entries = registry->entries;
  if (entries.size() > 2 * registry->living + 16) {
    std::erase_if(entries, [](const auto& entry) { return entry.second.storage.expired(); });
    registry->living = entries.size();
  }
  Knowledge& known =
      entries.try_emplace(header.storage().unsafeGetStorageImpl(), blank).first->second;
  if (known.data != blank.data || known.version != blank.version) known = std::move(blank);
  return use(known);
}

at::Tensor copy_from_device(const at::Tensor& header) {
#ifdef TORCH_KNN_WITH_CUDA
  // torch.compile's CUDA graphs copy their inputs just before they capture, so the header is new.
  if (c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None &&
      header.is_contiguous()) {
    const c10::cuda::CUDAStreamCaptureModeGuard beside(cudaStreamCaptureModeRelaxed);
    at::Tensor copy = at::empty(header.sizes(), header.options().device(at::kCPU));
    check_cuda(cudaMemcpyAsync(copy.mutable_data_ptr(), header.const_data_ptr(), header.nbytes(),
                               cudaMemcpyDeviceToHost, cudaStreamPerThread));
    check_cuda(cudaStreamSynchronize(cudaStreamPerThread));
    return copy;
  }
#endif
  return header.cpu().contiguous();
}

}  // namespace

at::Tensor header_on_host(const at::Tensor& header) {
  if (header.is_cpu()) return header.contiguous();
  at::Tensor fields = with_knowledge(header, [](const Knowledge& known) { return known.fields; });
  if (fields.defined()) return fields;
  fields = copy_from_device(header);
  with_knowledge(header, [&](Knowledge& known) { known.fields = fields; });
  return fields;
}

at::Tensor make_header(const void* fields, size_t size, at::Device device) {
  at::Tensor values = at::empty({static_cast<int64_t>(size / sizeof(int64_t))}, at::kLong);
  std::memcpy(values.mutable_data_ptr(), fields, size);
  if (device.is_cpu()) return values;
  at::Tensor header = values.to(device, at::kLong, /*non_blocking=*/false);
  with_knowledge(header, [&](Knowledge& known) { known.fields = values; });
  return header;
}

Tensors remembered_upgrade(const at::Tensor& header, c10::function_ref<Tensors()> make) {
  Tensors upgrade = with_knowledge(header, [](const Knowledge& known) { return known.upgrade; });
  if (!upgrade.empty()) return upgrade;
  upgrade = make();
  with_knowledge(header, [&](Knowledge& known) { known.upgrade = upgrade; });
  return upgrade;
}

bool take_spare_slots(const at::Tensor& header) {
  return with_knowledge(
      header, [](Knowledge& known) { return std::exchange(known.has_spare_slots, false); });
}

void give_spare_slots(const at::Tensor& header) {
  with_knowledge(header, [](Knowledge& known) { known.has_spare_slots = true; });
}

}  // namespace torch_knn
