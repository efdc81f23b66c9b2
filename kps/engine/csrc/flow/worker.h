#pragma once

#include <functional>
#include <map>
#include <memory>

#include "exchange/match.h"
#include "exchange/pace.h"
#include "exchange/timeline.h"
#include "transport/transport.h"

namespace kps {

// What a flow needs of one of this task's own exchanges.
struct Tensors {
  Bytes input, output;
  double since;  // When it began, and later when it was matched.
};

// This task's own exchanges once they have matched or are on offer: it lends out their tensors by
// chunk.
class Worker {
 public:
  Worker(const Plan& plan, Transport& transport, Timeline& timeline, Pace& pace,
         std::function<void(uint64_t)> on_done)
      : plan_(plan),
        transport_(transport),
        timeline_(timeline),
        pace_(pace),
        on_done_(std::move(on_done)) {}

  void run(const std::shared_ptr<const Match>& match, Tensors tensors);
  void drop(uint64_t id) { running_.erase(id); }

  // Empty if the chunk is not from this worker, or not for it.
  Bytes input(const Header& chunk) const;
  Bytes output(const Header& chunk) const;
  void on_delivered(const Header& chunk);

  // From the relay of this host, with memory that it lends.
  void on_fetch(int relay, const Header& chunk, const Bytes& memory);
  void on_deliver(int relay, const Header& chunk, const Bytes& memory);
  void on_copy(const Header& chunk, const Bytes& result);

  bool idle() const { return running_.empty(); }

 private:
  struct Running : Tensors {
    std::shared_ptr<const Match> match;
    uint64_t bytes, bytes_left;  // Of the chunks that it hears of.
  };

  const Running& running(const Header& chunk) const { return running_.at(chunk.exchange); }
  void measure(const Running& own, const Header& chunk, double time);

  const Plan& plan_;
  Transport& transport_;
  Timeline& timeline_;
  Pace& pace_;
  const std::function<void(uint64_t)> on_done_;
  double counted_until_ = 0;  // The time under way that `pace_` has been told of.
  std::map<uint64_t, Running> running_;
};

}  // namespace kps
