#pragma once

#include <condition_variable>
#include <deque>
#include <optional>

#include "exchange/exchange.h"
#include "tables/store.h"
#include "transport/plan.h"
#include "transport/transport.h"

namespace kps {

// A request for this task's Python, or the answer to one.
struct Chore {
  int peer;
  uint64_t id;
  std::string text;
};

class Chores {
 public:
  void post(Chore chore);
  std::optional<Chore> take(double seconds);

 private:
  std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<Chore> open_;
};

// Carries a worker's requests to the tasks that hold tables, and the answers back. Each is between
// two tasks alone, and those from one task to another are served in their order. The
// exceptions are chores, and fetches, for which the task that was asked asks a third in its turn.
class Courier {
 public:
  Courier(const Plan& plan, Transport& transport, Store& store, Chores& chores)
      : plan_(plan), transport_(transport), store_(store), chores_(chores) {}

  void start();  // Called once all of this task's links are made.
  void ask(const std::shared_ptr<Exchange>& exchange);  // A KPS_ASK.
  void answer(const Chore& chore);
  void on_frame(int peer, const Header& header, Bytes payload);
  // Throws if a task that owes an answer has left, or is overdue.
  void tick() const;

  bool idle() const { return asked_.empty() && fetches_.empty(); }
  std::vector<std::shared_ptr<Exchange>> pending() const;
  void give_up();

 private:
  // A KPS_ORDER_FETCH that waits for its block.
  struct Fetch {
    int asker;
    uint64_t id;  // The asker's.
    kps_order order;
    int source;
    double since;
  };

  void send(int peer, Type type, uint64_t id, const Bytes& message);
  void on_ask(int peer, uint64_t id, const Bytes& request);
  void on_fetch(int peer, uint64_t id, Unpacker request);
  void request_block(uint64_t id, const Fetch& fetch);
  void on_block(const Fetch& fetch, const Bytes& block);
  void check(int task, double since, const std::string& title) const;

  const Plan& plan_;
  Transport& transport_;
  Store& store_;
  Chores& chores_;
  bool started_ = false;
  uint64_t last_id_ = 0;  // A request with the id 0 gets no answer.
  std::map<uint64_t, std::pair<std::shared_ptr<Exchange>, double>> asked_;  // And when.
  std::map<uint64_t, Fetch> fetches_;
  std::map<int, Bytes> arriving_;  // By peer: a message of several frames.
};

}  // namespace kps
