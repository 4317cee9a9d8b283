// Copy on write, in which the reader moves and the writer stays.
//
// torch's own `_lazy_clone` moves the writer, whose old address a CUDA graph or another library may hold. It
// also copies on the default stream, whichever is current, and makes `record_stream` do nothing.
#include "binding/common/snapshot.h"

#include <ATen/ops/record_stream_ops.h>
#include <c10/core/impl/COWDeleter.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/library.h>

#include <mutex>
#include <unordered_map>

#include "binding/common/context.h"
#include "binding/common/torch_internals.h"

// Later versions of torch call a function of ours before a storage is written. Earlier ones have no such
// hook, but ask a storage's allocator for a copy if the storage looks like a lazy clone.
#define PADDLE_OPS_HAS_WRITE_HOOK __has_include(<c10/core/StorageMaterializer.h>)

namespace paddle_ops::binding {
namespace {

// Owns a storage's memory while a snapshot reads it. The memory goes back to the lender when the snapshot
// is freed, or just before the lender is written.
class Loan final : c10::Allocator {
 public:
  // The snapshot's storage, or null if this memory cannot be lent.
  static c10::Storage borrow(c10::Storage lender) {
    const std::lock_guard lock(mutex_);
    if (Loan* loan = find(lender.data())) return loan->snapshot_.lock();
    // Memory with a context of its own is a lazy clone, or belongs to another library.
    if (!lender.allocator() || !lender.data() || lender.data_ptr().get_context() != lender.data()) return {};

    Loan* loan = new Loan(std::move(lender));
    c10::DataPtr shared(
        loan->memory_.get(), loan, [](void* own) { delete static_cast<Loan*>(own); }, loan->memory_.device());
    auto snapshot = c10::make_intrusive<c10::StorageImpl>(c10::StorageImpl::use_byte_size_t(), loan->bytes_,
                                                          std::move(shared), loan->allocator_, false);
    loan->snapshot_ = snapshot;
    return snapshot;
  }

  // The allocator knows only the pointer that owns the memory, and ignores the lender's and the snapshot's.
  static void record_stream(const void* address, c10::Stream stream) {
    const std::lock_guard lock(mutex_);
    if (Loan* loan = find(address))
      c10::impl::VirtualGuardImpl(stream.device_type()).recordDataPtrOnStream(loan->memory_, stream);
  }

  ~Loan() {
    const std::lock_guard lock(mutex_);
    if (!memory_) return;
    const bool is_owed = is_shared();
    c10::DataPtr memory = close();
    if (is_owed) lender_.set_data_ptr_noswap(std::move(memory));
  }

 private:
  explicit Loan(c10::Storage lender)
      : lender_(std::move(lender)), allocator_(lender_.allocator()), bytes_(lender_.nbytes()) {
    void* address = lender_.mutable_data();
    open_loans_[address] = this;
#if PADDLE_OPS_HAS_WRITE_HOOK
    memory_ = lender_.set_data_ptr({address, lender_.device()});
    lender_.unsafeGetStorageImpl()->set_materializer([](c10::StorageImpl* written) {
      const std::lock_guard lock(mutex_);
      if (Loan* loan = find(written->data())) written->set_data_ptr_noswap(loan->recall());
    });
#else
    namespace cow = c10::impl::cow;
    auto* sharers = new cow::COWDeleterContext({nullptr, c10::detail::deleteNothing});
    sharers->increment_refcount();
    second_sharer_ = {address, sharers, cow::cow_deleter, lender_.device()};
    memory_ = lender_.set_data_ptr({address, sharers, cow::cow_deleter, lender_.device()});
    lender_.unsafeGetStorageImpl()->set_allocator(this);
#endif
  }

  static Loan* find(const void* address) {
    const auto found = open_loans_.find(address);
    return found == open_loans_.end() ? nullptr : found->second;
  }

  // False once the lender has been resized, and so has other memory or none.
  bool is_shared() const { return memory_ && lender_.data() == memory_.get(); }

  c10::DataPtr close() {
    open_loans_.erase(memory_.get());
    lender_.unsafeGetStorageImpl()->set_allocator(allocator_);
#if PADDLE_OPS_HAS_WRITE_HOOK
    if (is_shared()) lender_.unsafeGetStorageImpl()->clear_materializer();
#endif
    return std::exchange(memory_, {});
  }

  // Gives the snapshot a copy, and returns the lender's memory.
  c10::DataPtr recall() {
    if (const auto snapshot = snapshot_.lock()) {
      c10::DataPtr copy = allocate_copy();
      // torch still calls this allocator after we return, so the loan is deleted at the thread's next recall.
      thread_local c10::DataPtr last_recalled;
      last_recalled = snapshot->set_data_ptr(std::move(copy));
    }
    c10::DataPtr memory = close();
    lender_ = {};
    return memory;
  }

  c10::DataPtr allocate_copy() const {
    if (!memory_.device().is_cuda()) return allocator_->clone(memory_.get(), bytes_);
    c10::DataPtr copy;
    run_with_context(memory_.device(), [&](Context& context) {
      copy = allocator_->allocate(bytes_);
      kernels().copy_bytes(context, copy.get(), memory_.get(), bytes_);
    });
    return copy;
  }

  // ---- The lender's allocator, where torch has no hook. The "copy" that it gives is the memory itself.

  c10::DataPtr allocate(size_t bytes) override {
    const std::lock_guard lock(mutex_);
    if (bytes != bytes_ || !is_shared()) return allocator_->allocate(bytes);
    // torch has already dropped the lender's share, which must survive if there is no memory for a copy.
    auto* sharers = static_cast<c10::impl::cow::COWDeleterContext*>(second_sharer_.get_context());
    sharers->increment_refcount();
    c10::DataPtr memory = recall();
    sharers->decrement_refcount();
    return memory;
  }

  void copy_data(void* to, const void* from, size_t) const override { TORCH_INTERNAL_ASSERT(to == from); }

  static inline std::recursive_mutex mutex_;
  static inline std::unordered_map<const void*, Loan*> open_loans_;  // by the memory's address

  c10::Storage lender_;
  c10::Allocator* allocator_;
  size_t bytes_;
  c10::DataPtr memory_, second_sharer_;
  c10::weak_intrusive_ptr<c10::StorageImpl> snapshot_{c10::intrusive_ptr<c10::StorageImpl>()};
};

// A compiler removes writes in place from its graphs by itself.
bool is_compiled(const Tensor& tensor) { return !internals::is_real(tensor) || internals::is_making_graph(); }

// The alias counts its versions apart from the tensor's, so that autograd takes no notice of a write.
Tensor alias_or_copy(const Tensor& tensor) {
  // A write anywhere in the storage would copy all of it.
  if (2 * tensor.nbytes() < tensor.storage().nbytes()) return tensor.clone();
  c10::Storage storage = tensor.is_meta() ? tensor.storage() : Loan::borrow(tensor.storage());
  if (!storage) return tensor.clone();
  Tensor alias =
      at::detail::make_tensor<c10::TensorImpl>(std::move(storage), tensor.key_set(), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                     tensor.storage_offset());
  if (tensor.requires_grad())
    torch::autograd::impl::set_gradient_edge(alias, torch::autograd::impl::gradient_edge(tensor));
  return alias;
}

void record_stream(c10::DispatchKeySet keys, Tensor& tensor, c10::Stream stream) {
  if (tensor.has_storage()) Loan::record_stream(tensor.storage().data(), stream);
  at::_ops::record_stream::redispatch(keys.remove(c10::DispatchKey::BackendSelect), tensor, stream);
}

}  // namespace

Tensor snapshot(const Tensor& input) {
  if (is_compiled(input)) return input;
  // A tensor outside autograd may be the output of a CUDA graph, whose replays write without telling torch.
  return input.requires_grad() ? alias_or_copy(input) : input.clone();
}

Tensor snapshot_of_result(const Tensor& result) {
  return is_compiled(result) ? result : alias_or_copy(result);
}

TORCH_LIBRARY_IMPL(aten, BackendSelect, library) { library.impl("record_stream", TORCH_FN(record_stream)); }

}  // namespace paddle_ops::binding
