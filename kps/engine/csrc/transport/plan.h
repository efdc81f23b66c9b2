#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/siphash.h"
#include "kps.h"

namespace kps {

// Rank 0 matches the exchanges of all workers.
constexpr int kNegotiator = 0;

struct Range {
  uint64_t begin, end;
  uint64_t size() const { return end - begin; }
};

using Ranks = std::vector<int32_t>;  // Rising. As a group, none stands for all workers.

// Who sums which part of a group's exchanges.
class Shares {
 public:
  explicit Shares(const std::vector<double>& by_task);

  double of(int server) const { return cuts_[server + 1] - cuts_[server]; }
  // The bytes that `server` sums of an exchange of `total` bytes.
  Range range_of(int server, uint64_t total) const;

  std::vector<int> servers;  // The tasks that have a share.

 private:
  std::vector<double> cuts_{0};  // Running sum of the shares, from 0 to 1.
};

// The tasks of one generation, and who sums what. It never changes, and is the same on all tasks.
struct Plan {
  struct Task {
    std::string name, incarnation, address, ip, local_name;
    int port, host;
    double share;
    bool holds_tables;
  };

  explicit Plan(const kps_plan& plan);

  int task_count() const { return tasks.size(); }
  bool is_worker(int task) const { return task < worker_count; }
  bool same_host(int a, int b) const { return tasks[a].host == tasks[b].host; }
  const std::vector<int>& workers_beside(int task) const { return host_workers[tasks[task].host]; }
  bool share_memory(int a, int b) const { return same_host(a, b) && is_worker(a) && is_worker(b); }
  bool asks(int a, int b) const {
    return tasks[b].holds_tables && (is_worker(a) || generation > 1);
  }
  bool serves_on_one_host() const;  // Whether all workers and servers share one.

  const Ranks& members_of(const Ranks& group) const { return group.empty() ? everyone : group; }
  int count_of(const Ranks& group) const { return members_of(group).size(); }
  int count_on(int host, const Ranks& group) const;
  int hosts_of(const Ranks& group) const;
  int place_in(const Ranks& group, int rank) const;  // Or -1.
  // Such a group's exchanges use no link to another host, not even for their negotiation.
  bool stays_on_host(const Ranks& group) const { return !group.empty() && hosts_of(group) == 1; }
  int negotiator_of(const Ranks& group) const {
    return stays_on_host(group) ? workers_beside(group[0])[0] : kNegotiator;
  }
  bool has_control_link(int a, int b) const;
  std::shared_ptr<const Shares> shares_of(const Ranks& group) const;
  // Whether a task negotiates, sums or relays for a group, of which it need not be a member.
  bool helps(int task, const Ranks& group) const;
  bool may_relay(int rank) const;

  // "worker 1 at node-b:2222"
  std::string who(int task) const;
  std::string names(const std::vector<int>& some) const;

  // The worker that speaks to `server` for all workers of `host`, or -1.
  int relay_for(int server, int host) const;

  std::vector<Task> tasks;
  int worker_count, self;
  uint32_t generation;
  SecretKey key;
  std::optional<std::array<uint8_t, 32>> tls_key;
  int threads;     // The data threads, of which every task has as many.
  int thread = 0;  // The one that uses this copy.
  double peer_timeout, stall_timeout;
  bool warnings, tracing, tries_links, rdma;
  std::string timeline;
  Ranks everyone;
  std::shared_ptr<const Shares> shares;  // Those of the whole job.
  std::vector<int> holders;              // The tasks that hold tables.
  int worker_hosts = 0;
  int lanes;  // A thread's connections between a server and a relay on another host.
  std::vector<std::vector<int>> host_workers;  // Ranks by host, rising.
};

}  // namespace kps
