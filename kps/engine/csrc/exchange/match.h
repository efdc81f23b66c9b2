#pragma once

#include <map>
#include <vector>

#include "base/clock.h"
#include "exchange/messages.h"
#include "kernels/reduce.h"
#include "transport/plan.h"

namespace kps {

// The engine holds the result of these, since the workers' sizes may differ.
inline bool gathers(int op) {
  return op == KPS_GATHER || op == KPS_ROWS || op == KPS_BARRIER || op == KPS_ALLTOALLV;
}
inline bool is_all_to_all(int op) { return op == KPS_ALLTOALL || op == KPS_ALLTOALLV; }
inline bool reduces(int op) { return op <= KPS_MAX; }

// On each member's data, in a weighted mean. Equal counts leave all at 1, and so the bits of a
// plain mean.
std::vector<double> factors_of(const std::vector<Member>& members);

// A run of an exchange's bytes that have one source and one target. Either is a rank, or -1 for
// all.
struct Part {
  int source, target;
  Range range;
  uint64_t in, out;  // Where it begins in the source's input, and in the target's output.
  int second = -1;   // One more target.

  bool is_from(int rank) const { return source < 0 || source == rank; }
  bool is_for(int rank) const { return target < 0 || target == rank || second == rank; }
  // Whether that worker hears of its chunks within a server's share. All hear of a share's first
  // part, so that none is done before its offer has reached every server.
  bool concerns(int rank, Range share) const {
    return is_from(rank) || is_for(rank) || range.begin <= share.begin;
  }
};

uint64_t nonce_of(const Key& key);

// In order, and none of them empty.
std::vector<Part> parts_of(const Plan& plan, const Verdict& verdict);

// A verdict, or offers that agree, with what follows: who sends which bytes, and how they combine.
// Sums run in rank order within each host, and then in the order of the hosts.
struct Match : Verdict {
  // The members that share one.
  struct Host {
    int number;
    std::vector<int> ranks;
    // A relay knows only its own host's counts. So it weighs the members against each other,
    std::vector<double> factors;
    double factor = 1;  // and the server weighs the hosts.
    int weight = 0;     // How many workers they stand for.
  };

  Match(const Plan& plan, Verdict verdict);
  // `by_host` has the offers whose counts are known here.
  Match(const Plan& plan, uint64_t id, const std::map<int, Offer>& by_host);
  // As much as a worker needs to know of its own offer, which is no hosts.
  Match(const Plan& plan, uint64_t id, const Offer& own);

  // The bytes that one server sums on the plan's thread.
  Range share_of(const Plan& plan, int server) const;
  bool runs_on(const Plan& plan, int thread) const { return place_of(plan, thread) < threads; }
  // Whether the plan's thread has the end of each share, and so always has some bytes.
  bool ends_on(const Plan& plan) const { return place_of(plan, plan.thread) == threads - 1; }
  const Host* host_at(int host) const;
  const Part& part_at(uint64_t offset) const;
  bool is_for_host(const Plan& plan, int host, uint64_t offset) const;
  bool concerns(const Host& host, Range share, uint64_t offset) const;
  // How many of those bytes lie in parts for which `holds`.
  template <typename Condition>
  uint64_t bytes_where(Range range, Condition holds) const {
    uint64_t bytes = 0;
    for (uint64_t at = range.begin, end; at < range.end; at = end) {
      const Part& part = part_at(at);
      end = std::min(part.range.end, range.end);
      bytes += holds(part) ? end - at : 0;
    }
    return bytes;
  }

  // Neither step is needed where it has a single input.
  Reduction within(const Host& host) const;
  Reduction across_hosts() const;

  // For a codec. `own` tells apart those that encode one chunk.
  Seed seed(uint64_t offset, int own) const { return {nonce, offset, uint64_t(own)}; }
  int weight() const;

  std::vector<Part> parts;
  std::shared_ptr<const Shares> shares;
  std::vector<Host> hosts;
  int sole_server = -1;      // If not negative, it sums all.
  bool is_for_each = false;  // As in Offer.
  int threads = 1;           // How many data threads have a part of it.
  double since = now();

 private:
  void lay_out(const Plan& plan);
  int place_of(const Plan& plan, int thread) const {
    return (thread + plan.threads - first_thread_) % plan.threads;
  }

  int first_thread_ = 0;
};

}  // namespace kps
