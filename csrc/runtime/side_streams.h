#pragma once

#include <vector>

#include "api/context.h"

struct CUevent_st;

namespace paddle_ops {

// Streams that branch off a context's own, and rejoin it when this goes. A CUDA graph captures them with it.
//
// Take no scratch meanwhile: the allocator orders its memory by the context's own stream alone.
class SideStreams {
 public:
  SideStreams(Context& context, int count);
  SideStreams(const SideStreams&) = delete;
  ~SideStreams();

  // The context's next launches go to this stream.
  void switch_to(int index) { context_.stream = streams_[index]; }
  // They also wait for all that is queued on the stream before.
  void continue_on(int index);

 private:
  Context& context_;
  CUstream_st* own_stream_;
  std::vector<CUstream_st*> streams_;
  CUevent_st* event_;
};

}  // namespace paddle_ops
