#pragma once

#include <functional>
#include <map>
#include <memory>

#include "exchange/exchange.h"
#include "exchange/match.h"
#include "exchange/pace.h"
#include "exchange/timeline.h"
#include "transport/transport.h"

namespace kps {

// This task's own exchanges once they have matched or are on offer: it lends out their tensors by
// chunk.
class Worker {
 public:
  // `on_done` gets the id of each exchange, just before that is finished.
  Worker(const Plan& plan, Transport& transport, Timeline& timeline, Pace& pace,
         std::function<void(uint64_t)> on_done)
      : plan_(plan),
        transport_(transport),
        timeline_(timeline),
        pace_(pace),
        on_done_(std::move(on_done)) {}

  void run(std::shared_ptr<Exchange> exchange, const std::shared_ptr<const Match>& match);
  void drop(uint64_t id) { running_.erase(id); }

  // Empty if the chunk is not from this worker, or not for it.
  Bytes input(const Header& chunk) const;
  Bytes output(const Header& chunk) const;
  void on_delivered(const Header& chunk);

  // From the relay of this host, with memory that it lends.
  void on_fetch(int relay, const Header& chunk, const Bytes& memory);
  void on_deliver(int relay, const Header& chunk, const Bytes& memory);
  void on_copy(const Header& chunk, const Bytes& result);

  std::vector<std::shared_ptr<Exchange>> pending() const;  // The oldest first.
  bool idle() const { return running_.empty(); }
  void give_up() { running_.clear(); }

 private:
  struct Running {
    std::shared_ptr<Exchange> exchange;
    std::shared_ptr<const Match> match;
    uint64_t bytes_left;
  };

  const Running& running(const Header& chunk) const { return running_.at(chunk.exchange); }

  const Plan& plan_;
  Transport& transport_;
  Timeline& timeline_;
  Pace& pace_;
  const std::function<void(uint64_t)> on_done_;
  double counted_until_ = 0;  // The time under way that `pace_` has been told of.
  std::map<uint64_t, Running> running_;
};

}  // namespace kps
