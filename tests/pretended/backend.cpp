// Gives a CPU build of PyTorch a "cuda" device whose tensors have shapes, sizes and addresses, but no contents.
// Only what Python cannot do is here: the allocator, the device's registration, and views. The rest is operations.py.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/copy_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <mutex>

extern "C" {
int64_t pretended_capacity = INT64_MAX;
int64_t pretended_allocated = 0;
int64_t pretended_peak = 0;
}

namespace {

const c10::Device GPU(c10::kCUDA, 0);
const c10::DispatchKeySet KEYS(c10::DispatchKey::CUDA);
constexpr int64_t BLOCK = 512;  // as PyTorch's own allocator rounds
constexpr int64_t MANY_NUMBERS = 1 << 19;

struct CountingAllocator final : c10::Allocator {
  static inline std::mutex lock;
  static inline int64_t next_address = int64_t(1) << 56;  // never mapped, and never used twice

  c10::DataPtr allocate(size_t wanted) override {
    int64_t size = (wanted + BLOCK - 1) / BLOCK * BLOCK;
    std::lock_guard held(lock);
    TORCH_CHECK_WITH(OutOfMemoryError, size <= pretended_capacity - pretended_allocated,
        "CUDA out of memory. Tried to allocate ", size >> 20, " MiB beside ", pretended_allocated >> 20, " MiB.");
    pretended_allocated += size;
    pretended_peak = std::max(pretended_peak, pretended_allocated);
    next_address += size;
    return {size ? reinterpret_cast<void*>(next_address - size) : nullptr, reinterpret_cast<void*>(size), release, GPU};
  }

  static void release(void* size) {
    std::lock_guard held(lock);
    pretended_allocated -= reinterpret_cast<int64_t>(size);
  }

  void copy_data(void*, const void*, size_t) const override {}
} allocator;

struct OneDevice final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return GPU; }
  c10::Device exchangeDevice(c10::Device) const override { return GPU; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::Stream getStream(c10::Device) const override { return c10::Stream(c10::Stream::DEFAULT, GPU); }
  c10::Stream getDefaultStream(c10::Device) const override { return getStream(GPU); }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
} guard;

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
};

at::Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
    std::optional<at::Device>, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, &allocator, KEYS, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype,
    std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, &allocator, KEYS, c10::dtype_or_default(dtype));
}

// For the operations that only change a tensor's description, and so are the same on every device.
void as_on_a_cpu(const c10::OperatorHandle& operation, torch::jit::Stack* stack) {
  operation.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

// Weights pass through the host on their way in. Left unwritten, their copies there take no time and no memory.
at::Tensor& copy_unless_weights(at::Tensor& target, const at::Tensor& source, bool non_blocking) {
  bool is_weight = target.numel() >= MANY_NUMBERS && target.is_floating_point() && target.element_size() <= 4;
  return is_weight ? target : at::native::copy_(target, source, non_blocking);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  for (auto name : {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "resize_",
           "set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor", "is_set_to"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<as_on_a_cpu>());
  }
}

TORCH_LIBRARY_IMPL(aten, CPU, library) {
  library.impl("copy_", copy_unless_weights);
}

extern "C" void pretended_install() {
  c10::SetAllocator(c10::kCUDA, &allocator);
  c10::impl::registerDeviceGuard(c10::kCUDA, &guard);
  // PyTorch chose its hooks for good when it was imported, so ours are built over them.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks();
}

extern "C" void pretended_swap(c10::StorageImpl* one, c10::StorageImpl* other) {
  size_t size = one->nbytes();
  other->set_data_ptr_noswap(one->set_data_ptr(std::move(other->mutable_data_ptr())));
  one->set_nbytes(other->nbytes());
  other->set_nbytes(size);
}
