#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "exchange/exchange.h"
#include "node/roles.h"

namespace kps {

// The engine's thread, and the only door to it. The first failure sticks: it ends every exchange,
// present and future, and is passed on to the other tasks.
//
// Waking a thread takes longer than a brief exchange. So a caller that waits for one turns the loop
// itself, and the engine's thread stands by until callers have stayed away for a moment.
class Node {
 public:
  Node(const kps_plan& plan, Listeners listeners, KeptLinks kept,
       std::shared_ptr<Counters> counters, std::shared_ptr<Store> store);
  ~Node() { stop(); }

  const Plan& plan() const { return plan_; }
  // With `may_help`, the caller goes on to `help` or to `stop_helping`.
  void submit(std::shared_ptr<Exchange> exchange, bool may_help = false);
  // Turns the loop until `exchange` is over, if that is brief and for as long as anything happens.
  void help(const Exchange& exchange);
  void stop_helping();
  void release(Exchange& held);
  void leave();
  void stay_for_groups() { stays_ = true; }
  void abort(int kind, std::string message);
  void give_notice();
  bool heed_notices(bool heed);
  Board& board() { return board_; }
  const std::shared_ptr<Counters>& counters() const { return counters_; }
  const std::shared_ptr<Store>& store() const { return store_; }
  Chores& chores() { return chores_; }
  void answer(Chore chore);
  void survey(uint8_t detail);
  void stop();
  KeptLinks bequeath();  // Stops it.
  int await_state(int state, double seconds);
  Failure failure() const;
  bool doubts(int task) const;

 private:
  void run();
  void stand_by();
  void wake();
  // Both are for the thread that is `turning_`. The first returns whether anything happened.
  bool turn(double most_seconds);
  bool needs_turning();
  std::shared_ptr<Exchange> take_submitted();
  void take_mail();
  void check_interrupt();
  void fail(Failure failure);
  void set_state(int state);

  const Plan plan_;
  const std::shared_ptr<Counters> counters_;
  const std::shared_ptr<Store> store_;
  Poller poller_;
  Board board_;
  Chores chores_;
  std::atomic<double> helped_until_{0};
  std::atomic<int> helpers_{0};
  std::atomic<bool> last_was_small_{false}, stays_{false};

  std::atomic<bool> turning_{false};  // Whoever has set it may use the next group.
  std::optional<Roles> roles_;
  std::shared_ptr<Exchange> beginning_;  // So that a failure finds it before the roles hold it.
  KeptLinks kept_;
  std::optional<double> interrupted_since_;
  double next_tick_ = 0;
  bool dialled_ = false, running_ = false, failed_ = false, ended_ = false, busy_ = true;

  mutable std::mutex mutex_;  // Guards all below but the thread.
  std::condition_variable changed_, needed_;
  int state_ = KPS_JOINING;
  std::deque<std::shared_ptr<Exchange>> submitted_;
  std::vector<Chore> answers_;
  std::optional<uint8_t> survey_;
  bool leaving_ = false, giving_notice_ = false, heeds_notices_ = false, has_notice_ = false;
  std::optional<Failure> abort_;
  Failure failure_;
  std::set<int> doubted_;

  std::thread thread_;
};

}  // namespace kps
