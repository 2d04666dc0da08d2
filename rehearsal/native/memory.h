// The card's memory, which is host memory under the card's label, and the host's pinned memory. Both can run out.
#pragma once
#include <atomic>
#include <map>

#include "order.h"

namespace rehearsal {
using namespace c10;
const Device kCard(kCUDA, 0);

std::mutex pinned_lock;
std::map<const char*, size_t> pinned_ranges;

extern "C" {  // for ctypes
std::atomic<int64_t> used_bytes{0}, peak_bytes{0}, capacity_bytes{0};
int64_t pinned_bytes = 0, pinnable_bytes = INT64_MAX;
bool error_is_pending = false;  // as on a card, the next kernel's launch raises an error that nobody has fetched

bool pin(const char* start, size_t size) {
  std::scoped_lock guard(pinned_lock);
  if (pinned_bytes + int64_t(size) > pinnable_bytes) return false;
  pinned_bytes += pinned_ranges[start] = size;
  return true;
}

void unpin(const char* start) {
  std::scoped_lock guard(pinned_lock);
  if (auto range = pinned_ranges.extract(start)) pinned_bytes -= range.mapped();
}
}

bool is_pinned(const void* address) {
  std::scoped_lock guard(pinned_lock);
  auto after = pinned_ranges.upper_bound(static_cast<const char*>(address));
  return after != pinned_ranges.begin() && address < std::prev(after)->first + std::prev(after)->second;
}

struct PinnedAllocator : Allocator {
  DataPtr allocate(size_t size) override {
    size = (size | 63) + 1;
    auto* start = static_cast<char*>(std::aligned_alloc(64, size));
    DataPtr memory(start, start, release, Device(kCPU));
    TORCH_CHECK(pin(start, size), "CUDA error: out of memory");
    return memory;
  }
  void copy_data(void* target, const void* source, size_t size) const override {
    default_copy_data(target, source, size);
  }
  static void release(void* start) {
    unpin(static_cast<char*>(start));
    std::free(start);
  }
};

// Behind each storage of the card: the host's storage that it borrows.
struct Block {
  Storage lender;
  History history;

  static void release(void* block) {
    used_bytes -= static_cast<Block*>(block)->lender.nbytes();
    delete static_cast<Block*>(block);
  }
};

Storage labelled(const Storage& storage, void* context, DeleterFnPtr release, Device label) {
  DataPtr memory(const_cast<void*>(storage.data()), context, release, label);
  return Storage(Storage::use_byte_size_t(), storage.nbytes(), std::move(memory), nullptr, false);
}

Storage borrow(const Storage& lender) {
  int64_t size = lender.nbytes();
  TORCH_CHECK_WITH(OutOfMemoryError, used_bytes + size <= capacity_bytes, "CUDA out of memory. Tried to allocate ", size,
                   " bytes, with ", used_bytes.load(), " of ", capacity_bytes.load(), " in use.");
  peak_bytes = std::max<int64_t>(peak_bytes, used_bytes += size);
  return labelled(lender, new Block{lender}, Block::release, kCard);
}

at::Tensor laid_out_like(const at::Tensor& model, at::Tensor tensor) {
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  return tensor;
}

at::Tensor on_card(const at::Tensor& tensor) {
  DispatchKeySet keys(DispatchKey::CUDA);
  return laid_out_like(tensor, at::detail::make_tensor<TensorImpl>(borrow(tensor.storage()), keys, tensor.dtype()));
}

at::Tensor on_host(const at::Tensor& tensor) {
  auto release = [](void* held) { delete static_cast<Storage*>(held); };
  auto storage = labelled(tensor.storage(), new Storage(tensor.storage()), release, kCPU);
  DispatchKeySet keys(DispatchKey::CPU);
  return laid_out_like(tensor, at::detail::make_tensor<TensorImpl>(std::move(storage), keys, tensor.dtype()));
}

// A tensor of the card gets the memory and the shape of one of the host.
void take_over(const at::Tensor& tensor, const at::Tensor& values) {
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(borrow(values.storage()));
  laid_out_like(values, tensor);
}
}  // namespace rehearsal
