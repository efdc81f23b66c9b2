#pragma once

#include <map>
#include <memory>

#include "exchange/match.h"
#include "exchange/pace.h"
#include "flow/stream_state.h"
#include "flow/worker.h"
#include "negotiation/offers.h"
#include "transport/transport.h"

namespace kps {

// Speaks to some of the servers for all workers of this host, so that the host sends and receives
// each byte once. With one worker on the host, chunks go straight between tensors and sockets.
class Relay {
 public:
  Relay(const Plan& plan, Transport& transport, Worker& worker)
      : plan_(plan), transport_(transport), worker_(worker), residuals_(plan), offers_(transport) {
    for (int server = 0; server < plan.task_count(); ++server) loads_.emplace_back(plan, server);
  }

  void on_match(const std::shared_ptr<const Match>& match);
  // Once all workers of the host have offered the same, it passes that on, and data after it.
  void on_offer(int rank, uint64_t id, Offer offer);
  void on_withdraw(int rank, uint64_t id);

  // The life of a chunk, in order.
  void on_grant(int server, const Header& header);
  void on_filled(const Header& header);
  Bytes landing(const Header& header);
  void on_result(const Header& header, const Bytes& result);
  void on_taken(const Header& header);

  bool idle() const { return jobs_.empty(); }
  double longest_timeout() const { return longest_timeout_; }  // Of any offer so far.

 private:
  struct Job {
    std::shared_ptr<const Match> match;
    const Match::Host* here;
    std::vector<int> servers;
    uint64_t bytes_left = 0;
    Offers::Set offers = {};  // They may hold the data.
    bool is_matched = false;  // Until then an offer may be withdrawn.
  };
  struct Chunk {
    int server;
    Header header;
    Job* job;                // Null once it is withdrawn.
    std::vector<int> ranks;  // The members on this host that it concerns.
    std::vector<Bytes> inputs = {};
    Bytes slot = {};  // Holds the host's sum, and later the result.
    int awaited = 0;
    bool by_copy = false;  // The data came with the offers, and the result goes back in a frame.
    std::vector<float> residuals =
        {};  // As they were before it was encoded, if it may be withdrawn.
  };

  Chunk& chunk_of(const Header& header) { return chunks_.at({header.exchange, header.offset}); }
  void sum_for_self(uint64_t id, Offers::Set& all);
  void offer_to(int server, const Match& match, Offer offer);
  void push(Chunk& chunk);
  Bytes encoded(Chunk& chunk, const Bytes& sum);
  Bytes place_of_result(Chunk& chunk);
  void retire(const Chunk& chunk);

  const Plan& plan_;
  Transport& transport_;
  Worker& worker_;
  Residuals residuals_;
  Offers offers_;
  std::vector<Load> loads_;  // By server.
  double longest_timeout_ = 0;
  std::map<uint64_t, Job> jobs_;
  std::map<std::pair<uint64_t, uint64_t>, Chunk> chunks_;
};

}  // namespace kps
