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

  bool is_from(int rank) const { return source < 0 || source == rank; }
  bool is_for(int rank) const { return target < 0 || target == rank; }
};

// In order, and none of them empty.
std::vector<Part> parts_of(const Verdict& verdict);

// A verdict, or offers that agree, with what follows: who sends which bytes, and how they combine.
// Sums run in rank order within each host, and then in the order of the hosts.
struct Match : Verdict {
  struct Group {
    int host;
    std::vector<int> ranks;
    // A relay knows only its own host's counts. So it weighs the members against each other,
    std::vector<double> factors;
    double factor = 1;  // and the server weighs the hosts.
    int weight = 0;     // How many workers they stand for.
  };

  Match(const Plan& plan, Verdict verdict);
  // Among all workers. `by_host` has the offers whose counts are known here.
  Match(const Plan& plan, uint64_t id, const std::map<int, Offer>& by_host);
  // As much as a worker needs to know of its own offer, which is no groups.
  Match(const Plan& plan, uint64_t id, const Offer& own);

  Range share_of(const Plan& plan, int server) const;
  const Group* group_on(int host) const;
  const Part& part_at(uint64_t offset) const;
  bool is_for_host(const Plan& plan, int host, uint64_t offset) const;

  // Neither step is needed where it has a single input.
  Reduction within(const Group& group) const;
  Reduction across_hosts() const;

  // For a codec. `own` tells apart those that encode one chunk.
  Seed seed(uint64_t offset, int own) const { return {id, offset, uint64_t(own)}; }
  int weight() const;

  std::vector<Part> parts = parts_of(*this);
  std::vector<Group> groups;
  int sole_server = -1;  // If not negative, it sums all.
  double since = now();
};

}  // namespace kps
