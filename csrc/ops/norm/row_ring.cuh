// A thread's next rows of a norm's backward pass, on their way through shared memory. Only the thread
// itself touches its slots, so nothing synchronises. The statistics come this way too: a plain load would
// return only after the copies ahead of it.
#pragma once

#include "ops/norm/gradients.cuh"

namespace paddle_ops::norm {

template <class In, class Out, class Slice, int kStageCount, class Real = Accumulator<In>>
class RowRing {
 public:
  static constexpr PersistentThread kThread{Slice::kWidth, Slice::kPacks, Slice::kRagged};
  static constexpr int kStages = kStageCount;

  __device__ RowRing(const BackwardParams& params, const Slice& first, int64_t row_step)
      : params_(params),
        ahead_(first),
        row_step_(row_step),
        packs_(dynamic_shared() + threadIdx.x * kPackBytes),
        scalars_(dynamic_shared() + threadIdx.x * sizeof(Real)) {}

  // Refills the current stage with the next row, and turns the ring: the oldest stage becomes current.
  __device__ void fetch() {
    if (ahead_.exists()) {
      copy_element_async(scalar(stage_, kMean), static_cast<const Real*>(params_.mean) + ahead_.row);
      copy_element_async(scalar(stage_, kVariance), static_cast<const Real*>(params_.variance) + ahead_.row);
      fetch<In>(kInput, params_.input);
      fetch<Out>(kGradOutput, params_.grad_output);
      if (params_.grad_sum) fetch<In>(kGradSum, params_.grad_sum);
    }
    commit_copies();
    ahead_.skip(row_step_);
    if constexpr (!kHasAsyncCopy) {
      ahead_.prefetch(static_cast<const In*>(params_.input));
      ahead_.prefetch(static_cast<const Out*>(params_.grad_output));
      if (params_.grad_sum) ahead_.prefetch(static_cast<const In*>(params_.grad_sum));
    }
    stage_ = after(stage_);
  }

  // Waits for the current stage's row or the one after it, which `slice` is on, and prepares it.
  template <bool kNext = false, class Gradients>
  __device__ auto read(const Slice& slice, const Gradients& gradients) const {
    const int stage = kNext ? after(stage_) : stage_;
    await_copies<kStages - 1 - kNext>();
    return gradients.prepare(slice, read<In>(stage, kInput, params_.input, slice),
                             read<Out>(stage, kGradOutput, params_.grad_output, slice),
                             slice.exists() ? *scalar(stage, kMean) : 0,
                             slice.exists() ? *scalar(stage, kVariance) : 0);
  }

  // Reads a part of the sum's gradient, in the current stage, after `read`.
  __device__ auto grad_sum(const Slice& slice) const {
    return [&](int part) { return read<In>(stage_, kGradSum, params_.grad_sum, slice, part); };
  }

 private:
  // A stage has the statistics, and then each tensor's packs and edges. Each of those is a slot for every
  // thread.
  enum Tensor { kInput, kGradOutput, kGradSum, kTensors };
  enum Scalar { kMean, kVariance };

  __device__ int after(int stage) const {
    const int bytes = blockDim.x * bytes_before(params_.grad_sum ? kTensors : kGradSum);
    return stage == (kStages - 1) * bytes ? 0 : stage + bytes;
  }

  template <class T>
  __device__ void fetch(Tensor which, const void* data) {
    const T* tensor = static_cast<const T*>(data);
#pragma unroll
    for (int part = 0; part < Slice::kPacks; ++part) {
      if (ahead_.owns(part))
        copy_async<Slice::kWidth * sizeof(T)>(pack<T>(stage_, which, part), ahead_.at(tensor, part));
    }
    for (int e = 0; Slice::kRagged && e < Slice::kEdges; ++e) {
      if (!ahead_.owns(Slice::kPacks, e)) continue;
      const T* element = ahead_.at(tensor, Slice::kPacks, e);
      const int64_t count = params_.problem.outer * params_.problem.length;
      // The last of an odd count of 16-bit elements has no neighbour to fill the word of a copy.
      if (sizeof(T) == 2 && element == tensor + (count & -2)) {
        *reinterpret_cast<T*>(edge(stage_, which, e)) = *element;
      } else {
        copy_element_async(edge(stage_, which, e), element);
      }
    }
  }

  template <class T>
  __device__ typename Slice::Parts<T> read(int stage, Tensor which, const void* data,
                                           const Slice& slice) const {
    typename Slice::Parts<T> parts;
#pragma unroll
    for (int part = 0; part < Slice::kParts; ++part) parts[part] = read<T>(stage, which, data, slice, part);
    return parts;
  }

  template <class T>
  __device__ Pack<T, Slice::kWidth> read(int stage, Tensor which, const void* data, const Slice& slice,
                                         int part) const {
    Pack<T, Slice::kWidth> loaded{};
    if (part < Slice::kPacks && slice.holds(part))
      loaded = load_pack<Slice::kWidth>(pack<T>(stage, which, part));
    for (int e = 0; part == Slice::kPacks && e < Slice::kEdges; ++e) {
      const int upper =
          sizeof(T) == 2 && reinterpret_cast<uintptr_t>(slice.at(static_cast<const T*>(data), part, e)) & 2;
      if (slice.holds(part, e)) loaded.set(e, reinterpret_cast<const T*>(edge(stage, which, e))[upper]);
    }
    return loaded;
  }

  template <class T>
  __device__ T* pack(int stage, Tensor which, int part) const {
    return packs_.at<T>(stage + (bytes_before(which) + part * kPackBytes) * blockDim.x);
  }
  __device__ Real* scalar(int stage, Scalar which) const {
    return scalars_.at<Real>(stage + which * blockDim.x * sizeof(Real));
  }
  __device__ Real* edge(int stage, Tensor which, int e) const {
    return scalars_.at<Real>(stage + (bytes_before(which) + Slice::kPacks * kPackBytes + e * sizeof(Real)) *
                                         blockDim.x);
  }
  __device__ static int bytes_before(Tensor which) {
    constexpr PersistentThread thread = kThread;
    return thread.stage_bytes(which);
  }

  const BackwardParams& params_;
  Slice ahead_;
  int64_t row_step_;
  PinnedShared packs_, scalars_;
  int stage_ = 0;
};

}  // namespace paddle_ops::norm
