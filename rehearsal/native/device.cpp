// Registers one CUDA device with a CPU build of torch, and what Python calls as `torch.ops.rehearsal`.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include "kernels.h"

namespace rehearsal {
// torch's own C++ sees one stream, which is always idle. Those that Python makes are in order.h.
struct Guard : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return 1; }
  Device getDevice() const override { return kCard; }
  Device exchangeDevice(Device) const override { return kCard; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  Stream getStream(Device) const override { return Stream(Stream::DEFAULT, kCard); }
  Stream getDefaultStream(Device) const override { return getStream(kCard); }
  Stream exchangeStream(Stream) const override { return getStream(kCard); }
  bool queryStream(const Stream&) const override { return true; }
  bool queryEvent(void*) const override { return true; }
  void record(void**, const Stream&, DeviceIndex, EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  void synchronizeStream(const Stream&) const override {}
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(DeviceIndex) const override {}
};

void give_kernel(std::string name, bool is_view) {
  using torch::CppFunction;
  static auto* aten = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  if (name == "aten::copy_") aten->impl(name.c_str(), copy);
  else if (is_view) aten->impl(name.c_str(), CppFunction::makeFromBoxedFunction<view>());
  else aten->impl(name.c_str(), CppFunction::makeFromBoxedFunction<compute>());
}

TORCH_LIBRARY(rehearsal, library) {
  library.def("give_kernel", give_kernel).def("launch", launch);
  library.def("on_card", on_card).def("on_host", on_host).def("take_over", take_over);
  library.def("new_stream", new_stream).def("switch_stream", switch_stream);
  library.def("clock_of", clock_of).def("wait_for", wait_for).def("take_races", take_races);
}
}  // namespace rehearsal

C10_REGISTER_GUARD_IMPL(CUDA, rehearsal::Guard);

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return 1; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex current_device() const override { return 0; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  Device getDeviceFromPtr(void*) const override { return rehearsal::kCard; }
  bool isPinnedPtr(const void* address) const override { return rehearsal::is_pinned(address); }
  Allocator* getPinnedMemoryAllocator() const override {
    static rehearsal::PinnedAllocator allocator;
    return &allocator;
  }
  const Generator& getDefaultGenerator(DeviceIndex) const override { return detail::getDefaultCPUGenerator(); }
  Generator getNewGenerator(DeviceIndex) const override { return detail::createCPUGenerator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at
