#include "device/tma.cuh"
#include "runtime/driver.cuh"

namespace paddle_ops {
namespace {

CUtensorMapDataType element_type(DType dtype) {
  if (dtype == DType::Float32) return CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
  return dtype == DType::Float16 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT16 : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
}

}  // namespace

CUtensorMap make_tensor_map(const BoxedArray& array, DType dtype, int box_rows) {
  static const auto encode = PADDLE_OPS_DRIVER_FUNCTION(cuTensorMapEncodeTiled, kCuda12);
  const cuuint64_t size = size_of(dtype);
  const cuuint64_t sizes[] = {cuuint64_t(array.columns), cuuint64_t(array.rows), cuuint64_t(array.batches)};
  const cuuint64_t strides[] = {array.row_stride * size,
                                (array.batches > 1 ? array.batch_stride : array.row_stride) * size};
  const cuuint32_t box[] = {cuuint32_t(kBoxRowBytes / size), cuuint32_t(box_rows), 1}, steps[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult status = encode(&map, element_type(dtype), 3, const_cast<void*>(array.data), sizes, strides,
                                 box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  check(status, "tensor map");
  return map;
}

}  // namespace paddle_ops
