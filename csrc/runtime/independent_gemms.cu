#include <algorithm>
#include <deque>
#include <optional>

#include "runtime/independent_gemms.h"
#include "runtime/side_streams.h"

namespace paddle_ops {

void IndependentGemms::add(const MatrixView& a, const MatrixView& b, const MatrixView& result,
                           const GemmOptions& options) {
  const bool is_empty = a.rows == 0 || a.columns == 0 || b.columns == 0;
  if (options.dtype != DType::Float64 || is_empty) return multiply(context_, a, b, result, options);
  waiting_.push_back({a, b, result, options});
}

void IndependentGemms::finish() {
  if (waiting_.empty()) return;
  constexpr int kMostStreams = 8;  // as many as CUDA runs side by side
  const ScratchScope workspaces(context_);
  std::deque<Gemm> gemms;
  std::vector<int> chains;  // of GEMMs with one result
  for (const auto& [a, b, result, options] : waiting_) {
    gemms.emplace_back(context_, a, b, result, options);
    chains.push_back(chains.empty() ? 0 : chains.back() + !options.accumulate);
  }
  waiting_.clear();

  const int streams = std::min(chains.back() + 1, kMostStreams);
  std::optional<SideStreams> side_streams;
  if (streams > 1) side_streams.emplace(context_, streams - 1);
  for (int stream = 0; stream < streams; ++stream) {
    if (stream > 0) side_streams->switch_to(stream - 1);
    for (size_t i = 0; i < gemms.size(); ++i) {
      if (chains[i] % streams == stream) gemms[i].run();
    }
  }
}

}  // namespace paddle_ops
