// Exchanges among some of the workers.
#include <chrono>
#include <deque>
#include <random>
#include <thread>

#include "job.h"

using namespace std::chrono_literals;
using Ranks = std::vector<int32_t>;

namespace {

std::vector<Ranks> all_groups_of(int workers) {
  std::vector<Ranks> groups((1 << workers) - 1);
  for (size_t i = 0; i < groups.size(); ++i) {
    for (int rank = 0; rank < workers; ++rank) {
      if ((i + 1) >> rank & 1) groups[i].push_back(rank);
    }
  }
  return groups;
}

bool has(const Ranks& group, int rank) { return std::count(group.begin(), group.end(), rank); }

struct Summed : Call {
  Summed(Job& job, int rank, const Ranks& group, size_t size)
      : Call(job.engines[rank], KPS_SUM, ramp(size, rank + 1), "", 0, 0, 0, 1, group) {
    for (int member : group) scale += member + 1;
  }
  bool is_right() { return wait() == KPS_DONE && values == ramp(values.size(), scale); }

  float scale = 0;
};

}  // namespace

TEST_CASE("all groups run at once, whatever order their members start them in") {
  for (const Layout& layout : kLayouts) {
    Job job(layout);
    for (size_t size : {size_t{0}, size_t{5}, size_t{150'001}}) {
      std::deque<Summed> calls;
      for (int rank = 0; rank < job.workers; ++rank) {
        std::vector<Ranks> groups = all_groups_of(job.workers);
        std::shuffle(groups.begin(), groups.end(), std::mt19937(rank));
        for (const Ranks& group : groups) {
          if (has(group, rank)) calls.emplace_back(job, rank, group, size);
        }
      }
      for (Summed& call : calls) CHECK(call.is_right());
    }
    job.finish();
  }
}

TEST_CASE("a group within a host uses no other host, and has rounds of its own") {
  Job job({{0, 1, 1, 1, 4, 5}, {0, 0, 0, 0, 1, 1}, 4, /*threads=*/2});
  const Ranks host{1, 2, 3};
  for (int round = 0; round < 2; ++round) {
    std::deque<Call> barriers;
    barriers.emplace_back(job.engines[1], KPS_BARRIER, Floats{0}, "", KPS_GO_ON, 0, 0, 1, host);
    Summed second(job, 2, host, kLarge), third(job, 3, host, kLarge);
    second.scale = third.scale = 3 + 4;
    CHECK((second.is_right() && third.is_right()));
    for (int rank : {2, 3}) {
      barriers.emplace_back(job.engines[rank], KPS_BARRIER, Floats{0}, "", 0, 0, 0, 1, host);
    }
  }
  for (int task : {0, 4, 5}) {
    kps_stats stats;
    kps_read_stats(job.engines[task], &stats);
    CHECK(stats.bytes_served + stats.negotiated == 0);
  }
  job.finish();
}

TEST_CASE("a worker that has finished stays for a group that needs it, or is named") {
  for (bool stays : {true, false}) {
    for (const Ranks& group : {Ranks{0, 2}, Ranks{2, 3}}) {
      Job job({{0, 0, 2, 2}, {1, 1, 1, 1}, 4});
      if (stays) kps_stay_for_groups(job.engines[1]);
      kps_leave(job.engines[1]);
      CHECK((kps_await_state(job.engines[1], KPS_CLOSED, stays ? 0.1 : kPatience) < KPS_CLOSED) ==
            stays);
      Summed one(job, group[0], group, kLarge), other(job, group[1], group, kLarge);
      if (stays || group[0] == 2) {
        CHECK((one.is_right() && other.is_right()));
        job.finish();
        continue;
      }
      CHECK(one.wait() == KPS_FAILED);
      CHECK(one.error().culprit == 1);
      CHECK(std::string(one.error().message).find("Call kps.group") != std::string::npos);
    }
  }
}

TEST_CASE("a member that has finished is named at once") {
  for (const Ranks& group : {Ranks{0, 2}, Ranks{3, 2}, Ranks{2, 1}}) {
    Job job({{0, 1, 1, 1}, {3, 1, 1, 1}, 4});
    kps_leave(job.engines[group[1]]);  // Rank 1 is the negotiator of its host.
    Summed call(job, group[0], {std::min(group[0], group[1]), std::max(group[0], group[1])}, 9000);
    CHECK(call.wait() == KPS_FAILED);
    CHECK(call.error().culprit == group[1]);
  }
}
