// Hopper's tensor memory accelerator, which copies boxes of an array to shared memory. Whatever lies outside
// the array arrives as zeros. Only the wgmma kernels use it, so it too is compiled for sm_90a alone.
#pragma once

#include <cuda.h>

#include "device/ptx.cuh"
#include "device/tile_shape.h"

namespace paddle_ops {

// [batches, rows, columns], with strides in elements. The address and the strides are multiples of 16 bytes.
struct BoxedArray {
  const void* data;
  int64_t columns, rows, row_stride;
  int64_t batches = 1, batch_stride = 0;
};

// A tensor map for swizzled boxes of `box_rows` by kBoxRowBytes. float32 is rounded to TF32 on the way.
CUtensorMap make_tensor_map(const BoxedArray& array, DType dtype, int box_rows = kBoxRows);

// Gives a whole warp one value, in a way that lets the compiler use the uniform registers, which TMA and
// wgmma instructions read. Moving their operands there at each step made the step 500 cycles long.
__device__ inline int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

template <class T>
__device__ T* uniform_shared(T* pointer) {
  return static_cast<T*>(__cvta_shared_to_generic(uint32_t(uniform(shared_address(pointer)))));
}

// True in one lane of a warp, whose values the compiler may then treat as uniform.
__device__ inline bool is_elected() {
  uint32_t elected = 0;
  PADDLE_OPS_SM90A_ASM("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

struct Box {
  const CUtensorMap* map;  // a PADDLE_OPS_GRID_CONSTANT parameter
  int column, row, batch = 0;

  // The bytes are credited to `mbarrier`.
  __device__ void copy_to(void* shared, Mbarrier& mbarrier) const {
    PADDLE_OPS_SM90A_ASM(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, "
        "%5}], [%2];" ::"r"(shared_address(shared)),
        "l"(map), "r"(shared_address(&mbarrier)), "r"(column), "r"(row), "r"(batch) : "memory");
  }

  // This may come before `await_previous_kernel`, as `prefetch_to_l2` may.
  __device__ void prefetch() const {
    PADDLE_OPS_SM90A_ASM("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(map),
                         "r"(column), "r"(row), "r"(batch));
  }
};

__device__ inline void prefetch_map(const CUtensorMap& map) {
  PADDLE_OPS_SM90A_ASM("prefetch.tensormap [%0];" ::"l"(&map));
}

}  // namespace paddle_ops
