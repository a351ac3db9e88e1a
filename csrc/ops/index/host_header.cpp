#include "ops/index/host_header.h"

#include <mutex>
#include <unordered_map>
#include <utility>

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

// What is known of one header, under a lock.
class Entry {
 public:
  explicit Entry(const at::Tensor& header) : lock_(registry().mutex) {
    auto& [mutex, entries, living] = registry();
    if (entries.size() > 2 * living + 16) {
      std::erase_if(entries, [](const auto& entry) { return entry.second.storage.expired(); });
      living = entries.size();
    }
    const c10::VariableVersion& counter = header.unsafeGetTensorImpl()->version_counter();
    Knowledge blank = {header.storage().getWeakStorageImpl(), header.const_data_ptr(),
                       counter.enabled() ? counter.current_version() : 0};
    known_ = &entries.try_emplace(header.storage().unsafeGetStorageImpl(), blank).first->second;
    if (known_->data != blank.data || known_->version != blank.version) *known_ = std::move(blank);
  }

  Knowledge* operator->() const { return known_; }

 private:
  struct Registry {
    std::mutex mutex;
    std::unordered_map<const c10::StorageImpl*, Knowledge> entries;
    size_t living = 0;
  };

  static Registry& registry() {
    // Never destroyed, since at exit its tensors could outlive their allocator.
    static auto* const only = new Registry();
    return *only;
  }

  std::scoped_lock<std::mutex> lock_;
  Knowledge* known_ = nullptr;
};

}  // namespace

at::Tensor header_on_host(const at::Tensor& header) {
  if (header.is_cpu()) return header.contiguous();
  at::Tensor fields = Entry(header)->fields;
  if (fields.defined()) return fields;
  fields = header.cpu().contiguous();
  Entry(header)->fields = fields;
  return fields;
}

at::Tensor make_header(const void* fields, size_t size, at::Device device) {
  at::Tensor values = at::empty({static_cast<int64_t>(size / sizeof(int64_t))}, at::kLong);
  std::memcpy(values.mutable_data_ptr(), fields, size);
  if (device.is_cpu()) return values;
  at::Tensor header = values.to(device, at::kLong, /*non_blocking=*/false);
  Entry(header)->fields = std::move(values);
  return header;
}

Tensors remembered_upgrade(const at::Tensor& header, c10::function_ref<Tensors()> make) {
  Tensors upgrade = Entry(header)->upgrade;
  if (!upgrade.empty()) return upgrade;
  upgrade = make();
  Entry(header)->upgrade = upgrade;
  return upgrade;
}

bool take_spare_slots(const at::Tensor& header) {
  return std::exchange(Entry(header)->has_spare_slots, false);
}

void give_spare_slots(const at::Tensor& header) { Entry(header)->has_spare_slots = true; }

}  // namespace torch_knn
