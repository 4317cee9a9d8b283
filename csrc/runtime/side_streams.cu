#include <map>
#include <mutex>

#include "runtime/cuda_context.cuh"
#include "runtime/side_streams.h"

namespace paddle_ops {
namespace {

// Each stream has side streams of its own, since they stay in its capture until that ends.
std::vector<cudaStream_t> side_streams_of(const Context& context, size_t count) {
  static std::mutex mutex;
  static std::map<std::pair<int, cudaStream_t>, std::vector<cudaStream_t>> known;
  const std::lock_guard lock(mutex);
  std::vector<cudaStream_t>& streams = known[{context.device.context_number, context.stream}];
  while (streams.size() < count) {
    cudaStream_t stream;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "stream creation");
    streams.push_back(stream);
  }
  return {streams.begin(), streams.begin() + count};
}

}  // namespace

SideStreams::SideStreams(Context& context, int count) : context_(context), own_stream_(context.stream) {
  {
    const CurrentContext scope(context_of(own_stream_));
    streams_ = side_streams_of(context, count);
    check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "event creation");
  }
  check(cudaEventRecord(event_, own_stream_), "event record");
  for (cudaStream_t stream : streams_) check(cudaStreamWaitEvent(stream, event_), "stream wait");
}

// These calls fail only after an error that the next launch reports too.
SideStreams::~SideStreams() {
  for (cudaStream_t stream : streams_) {
    cudaEventRecord(event_, stream);
    cudaStreamWaitEvent(own_stream_, event_);
  }
  cudaEventDestroy(event_);
  context_.stream = own_stream_;
}

void SideStreams::continue_on(int index) {
  check(cudaEventRecord(event_, context_.stream), "event record");
  switch_to(index);
  check(cudaStreamWaitEvent(context_.stream, event_), "stream wait");
}

}  // namespace paddle_ops
