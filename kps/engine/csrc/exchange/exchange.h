#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>

#include "base/counters.h"
#include "base/failure.h"
#include "exchange/match.h"
#include "kernels/rows.h"

namespace kps {

// One worker's side of one exchange. The public fields belong to the engine's thread from
// Node::submit until `finish`, and to the caller before and after.
class Exchange {
 public:
  // One that is only a part of another is not counted.
  explicit Exchange(std::shared_ptr<Counters> counters = std::make_shared<Counters>())
      : counters_(std::move(counters)) {}

  // Throws if the request cannot run.
  void prepare(const kps_request& request, const Plan& plan);
  // Once the input is in host memory: finds out whether the codec can carry it, and copies it if
  // results could arrive over parts that are still to be sent.
  void inspect_input();
  // Has an asynchronous update send its changes, and not its weights.
  void go_alone(int64_t update);
  void go_dense();
  void keep_input();                             // The result of a cancelled exchange.
  void make_room(const Match& match, int rank);  // For the result, and takes any that came along.
  // The mean of KPS_ROWS, as indices and as values.
  std::pair<Bytes, Bytes> mean_rows();

  void finish(int outcome, Failure failure = {});
  bool is_over() const { return outcome_ != KPS_PENDING; }
  // Calls `help` first.
  int wait(double seconds, const std::function<void()>& help = {});
  void when_over(std::function<void()> callback);
  Failure failure() const;

  Announce announce;
  Bytes input, output;
  std::vector<Member> members;
  double dilution = 1;    // The part of those who count in a mean that are present.
  double since = 0;       // When it began, and later when it was matched.
  bool is_brief = false;  // Set by Node::submit, and then left alone.
  // While its input is on its way from a GPU, it only keeps its place among the submitted.
  std::atomic<bool> is_held{false};

 private:
  void prepare_rows(const kps_request& request);
  void prepare_splits(const kps_request& request, int worker_count);
  void prepare_spans(const kps_request& request, int worker_count);
  void count_wait(double since);

  const std::shared_ptr<Counters> counters_;
  int rank_ = 0, place_ = 0;  // This worker's, in the job and in the group.
  Bytes changes_;
  Table table_;
  std::optional<std::pair<Bytes, Bytes>> mean_rows_;

  mutable std::mutex mutex_;
  std::condition_variable over_;
  std::atomic<int> outcome_{KPS_PENDING};
  Failure failure_;
  std::function<void()> callback_;
  double awaited_since_ = 0;
};

}  // namespace kps
