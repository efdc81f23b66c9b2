#include "transport/plan.h"

#include <algorithm>
#include <set>

#include "base/failure.h"

namespace kps {

// Each relay needs a link to every worker of its host.
constexpr size_t kMostRelays = 16;

Plan::Plan(const kps_plan& plan)
    : worker_count(plan.worker_count),
      self(plan.self),
      generation(plan.generation),
      threads(std::clamp(plan.threads, 1, 255)),
      peer_timeout(plan.peer_timeout),
      stall_timeout(plan.stall_timeout),
      warnings(plan.warnings),
      tracing(plan.tracing),
      tries_links(plan.tries_links),
      timeline(plan.timeline ? plan.timeline : ""),
      cuts_{0} {
  std::copy_n(plan.key, key.size(), key.begin());
  if (plan.tls_key) std::copy_n(plan.tls_key, 32, tls_key.emplace().begin());
  bool valid = 0 < worker_count && worker_count <= plan.task_count && 0 <= self &&
               self < plan.task_count && peer_timeout > 0 && stall_timeout > 0;
  for (int i = 0; valid && i < plan.task_count; ++i) {
    const kps_task& task = plan.tasks[i];
    valid = 0 <= task.host && task.host < plan.task_count && task.share >= 0;
    tasks.push_back({task.name, task.incarnation, task.address, task.ip, task.local_name, task.port,
                     task.host, task.share, task.holds_tables != 0});
    cuts_.push_back(cuts_.back() + task.share);
  }
  if (!valid || !(cuts_.back() > 0)) throw Failure(KPS_CONFIG, "The job's plan is not valid.");

  const double whole = cuts_.back();
  for (double& cut : cuts_) cut /= whole;
  for (int task = 0; task < task_count(); ++task) {
    if (tasks[task].share > 0) servers.push_back(task);
    if (tasks[task].holds_tables) holders.push_back(task);
  }
  // One connection often cannot fill a link. With many servers there are enough of them anyway.
  const int connections = servers.size() <= 2 ? 4 : servers.size() <= 3 ? 2 : 1;
  lanes = (connections + threads - 1) / threads;
  host_workers.resize(tasks.size());
  for (int rank = 0; rank < worker_count; ++rank) host_workers[tasks[rank].host].push_back(rank);
  for (const std::vector<int>& ranks : host_workers) worker_hosts += !ranks.empty();
}

bool Plan::serves_on_one_host() const {
  const auto is_beside = [&](int server) { return same_host(server, 0); };
  return worker_hosts == 1 && std::all_of(servers.begin(), servers.end(), is_beside);
}

int Plan::count_of(const std::vector<int32_t>& parties) const {
  return parties.empty() ? worker_count : parties.size();
}

int Plan::count_on(int host, const std::vector<int32_t>& parties) const {
  const auto is_there = [&](int rank) { return tasks.at(rank).host == host; };
  return parties.empty() ? host_workers[host].size()
                         : std::count_if(parties.begin(), parties.end(), is_there);
}

int Plan::hosts_of(const std::vector<int32_t>& parties) const {
  std::set<int> hosts;
  for (int rank : parties) hosts.insert(tasks.at(rank).host);
  return parties.empty() ? worker_hosts : hosts.size();
}

std::string Plan::who(int task) const {
  return text(tasks[task].name, " at ", tasks[task].address);
}

std::string Plan::names(const std::vector<int>& some) const {
  constexpr size_t kMost = 8;
  std::string list;
  for (size_t i = 0; i < some.size() && i < kMost; ++i) list += (i ? ", " : "") + who(some[i]);
  return some.size() > kMost ? text(list, " and ", some.size() - kMost, " more") : list;
}

Range Plan::range_of(int server, uint64_t total) const {
  // Cuts fall on cache lines, and so never inside an element.
  const auto cut = [&](double at) { return at >= 1 ? total : uint64_t(at * total) / 64 * 64; };
  return {cut(cuts_[server]), cut(cuts_[server + 1])};
}

int Plan::relay_for(int server, int host) const {
  const std::vector<int>& workers = host_workers[host];
  if (workers.empty() || tasks[server].share == 0) return -1;
  if (is_worker(server) && tasks[server].host == host) return server;
  return workers[server % std::min(workers.size(), kMostRelays)];
}

}  // namespace kps
