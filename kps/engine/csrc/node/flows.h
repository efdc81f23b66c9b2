#pragma once

#include <map>
#include <memory>
#include <set>

#include "exchange/exchange.h"
#include "node/data_thread.h"
#include "transport/door.h"

namespace kps {

// Hands each exchange to the flows of the data threads that have a part of it, and finishes it when
// they are done. The first flow runs on the engine's thread, which is the one that calls this.
class Flows {
 public:
  // `transport` is the first flow's. `on_done` gets each exchange's match, just before that is
  // finished.
  Flows(const Plan& plan, Listeners listeners, KeptLinks& kept, Poller& poller,
        Transport& transport, std::function<void(const Match&)> on_done);

  Flow& first() { return first_; }
  void dial();
  bool connected() const { return connected_; }

  void offer(const Flow::Shared& match, Offer offer, std::shared_ptr<Exchange> exchange);
  void withdraw(uint64_t id);
  // `own` is null if this task is no member.
  void run(const Flow::Shared& match, std::shared_ptr<Exchange> own);
  // Acts on what the other threads have reported, and so may throw their failures.
  void read_reports();

  bool is_waiting() const { return !running_.empty(); }
  std::vector<std::shared_ptr<Exchange>> pending() const;  // The oldest first.
  // Has the other threads say goodbye, and returns whether all flows are done and those have ended.
  bool wind_up();

  // After a failure: ends the other threads, so that they touch no tensor any more. Returns the
  // peers that any thread doubts.
  std::set<int> stop();
  void give_up() { running_.clear(); }
  KeptLinks take_kept();

 private:
  struct Running {
    std::shared_ptr<Exchange> exchange;
    Flow::Shared match;
    int threads_left;
  };

  DataThread::Reports reports();
  Tensors hold(const Flow::Shared& match, std::shared_ptr<Exchange> exchange);
  void on_part_done(uint64_t id);

  const Plan& plan_;
  Poller& poller_;
  Transport& transport_;
  const std::function<void(const Match&)> on_done_;
  Door door_;
  Flow first_;
  std::map<uint64_t, Running> running_;
  bool connected_ = false, winding_up_ = false;
  Mailbox reports_;
  std::vector<std::unique_ptr<DataThread>> others_;  // Last, so that they end first.
};

}  // namespace kps
