// The card's kernels. Each runs the operator's CPU kernel on the same memory, under the host's label.
#pragma once
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "memory.h"

namespace rehearsal {
using Names = const std::set<std::string, std::less<>>;
Names kTakesHostIndices{"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index"};
// The host needs the result, or its shape.
Names kWaits{"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2", "unique_consecutive"};
// A card sums these in fp32, and most CPUs are very slow at them in 16 bits.
Names kProducts{"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_", "_grouped_mm"};
const DispatchKeySet kOnCpu(DispatchKey::CPU);

// Queues an operation on the current stream.
void launch(std::string name, at::TensorList reads, at::TensorList writes) {
  std::scoped_lock guard(order_lock);
  ++clocks[current_stream][current_stream];
  for (bool is_write : {false, true})
    for (auto& tensor : is_write ? writes : reads)
      if (auto* block = tensor.storage().data_ptr().cast_context<Block>(Block::release))
        block->history.add(Access(name, tensor, is_write));
}

void host_waits() { wait_for(kHost, clock_of(current_stream)); }

template <typename Change>
IValue each_tensor(const IValue& value, Change change) {
  if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  auto list = value.toList().copy();
  for (size_t at = 0; at < list.size(); ++at) list.set(at, each_tensor(list.get(at), change));
  return list;
}

void compute(const OperatorHandle& op, torch::jit::Stack* stack) {
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  auto& schema = op.schema();
  std::string name = schema.name().substr(std::strlen("aten::"));
  TORCH_CHECK(name.starts_with("empty") || !std::exchange(error_is_pending, false), "CUDA error: out of memory");

  std::vector<at::Tensor> given, twins, written;
  std::vector<size_t> changing;
  std::optional<ScalarType> product_dtype;
  bool waits = kWaits.contains(name);
  size_t first = stack->size() - schema.arguments().size();
  for (size_t at = 0; at < schema.arguments().size(); ++at) {
    IValue& argument = (*stack)[first + at];
    auto* alias = schema.arguments()[at].alias_info();
    bool writes = alias && alias->isWrite();
    argument = argument.isDevice() ? IValue(Device(kCPU)) : each_tensor(argument, [&](const at::Tensor& tensor) {
      if (!tensor.is_cuda()) {
        bool is_index = at == 1 && kTakesHostIndices.contains(name);
        TORCH_CHECK(is_index || (tensor.dim() == 0 && !writes), "Expected all tensors to be on the same device, but ",
                    name, " got cuda:0 and ", tensor.device());
        return tensor;
      }
      waits |= name == "index" && at == 1 && tensor.scalar_type() == kBool;
      at::Tensor twin = tensor.numel() ? on_host(tensor) : on_host(tensor).clone();  // an empty `out` must grow
      if (kProducts.contains(name) && tensor.is_floating_point()) {
        product_dtype = product_dtype.value_or(tensor.scalar_type());
        TORCH_CHECK(tensor.scalar_type() == product_dtype, name, " got ", *product_dtype, " and ", tensor.scalar_type());
        if (tensor.itemsize() < 4) twin = twin.to(kFloat);
      }
      if (writes) changing.push_back(given.size());
      given.push_back(tensor);
      return twins.emplace_back(twin);
    });
  }

  op.redispatchBoxed(kOnCpu, stack);

  for (size_t at : changing) {
    if (twins[at].sizes() != given[at].sizes()) take_over(given[at], twins[at].to(given[at].scalar_type()));
    else if (twins[at].dtype() != given[at].dtype()) on_host(given[at]).copy_(twins[at]);
    written.push_back(given[at]);
  }
  for (size_t at = first; at < stack->size(); ++at) {
    (*stack)[at] = each_tensor((*stack)[at], [&](const at::Tensor& result) {
      for (size_t known = 0; known < twins.size(); ++known)
        if (result.is_same(twins[known])) return given[known];
      return written.emplace_back(on_card(product_dtype ? result.to(*product_dtype) : result));
    });
  }
  launch(name, given, written);
  if (waits) host_waits();
}

// Views look at no values, so their CPU kernels serve as they are.
void view(const OperatorHandle& op, torch::jit::Stack* stack) { op.redispatchBoxed(kOnCpu, stack); }

at::Tensor& copy(at::Tensor& target, const at::Tensor& source, bool non_blocking) {
  if (target.is_meta()) return target;
  TORCH_CHECK_NOT_IMPLEMENTED(!source.is_meta(), "Cannot copy out of meta tensor; no data!");
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  launch("copy_", source, target);
  if (target.is_cuda() && source.is_cuda()) {
    on_host(target).copy_(on_host(source));
    return target;
  }
  std::unique_lock guard(order_lock);
  Access at_host("copy_", target.is_cuda() ? source : target, true);
  guard.unlock();
  deliver_if([&](const Access& earlier) {
    if (at_host.clashes_with(earlier)) at_host.require_after(earlier);
    return at_host.clashes_with(earlier);
  });
  on_host(target).copy_(on_host(source));
  if (source.is_cuda() && non_blocking && is_pinned(at_host.start)) {
    guard.lock();
    downloads.push_back({at_host, target.storage()});
    std::fill(at_host.start, at_host.stop, 0xFF);
  } else if (source.is_cuda() || !non_blocking) {
    host_waits();
  }
  return target;
}
}  // namespace rehearsal
