#include "transport/plan.h"

#include <algorithm>
#include <set>

#include "base/failure.h"

namespace kps {

// Each relay needs a link to every worker of its host.
constexpr size_t kMostRelays = 16;

Shares::Shares(const std::vector<double>& by_task) {
  for (size_t task = 0; task < by_task.size(); ++task) {
    cuts_.push_back(cuts_.back() + by_task[task]);
    if (by_task[task] > 0) servers.push_back(task);
  }
  const double whole = cuts_.back();
  for (double& cut : cuts_) cut /= whole;
}

Range Shares::range_of(int server, uint64_t total) const {
  // Cuts fall on cache lines, and so never inside an element.
  const auto cut = [&](double at) { return at >= 1 ? total : uint64_t(at * total) / 64 * 64; };
  return {cut(cuts_[server]), cut(cuts_[server + 1])};
}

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
      rdma(plan.rdma),
      timeline(plan.timeline ? plan.timeline : "") {
  std::copy_n(plan.key, key.size(), key.begin());
  if (plan.tls_key) std::copy_n(plan.tls_key, 32, tls_key.emplace().begin());
  bool valid = 0 < worker_count && worker_count <= plan.task_count && 0 <= self &&
               self < plan.task_count && peer_timeout > 0 && stall_timeout > 0 &&
               !(rdma && tls_key);
  std::vector<double> by_task;
  for (int i = 0; valid && i < plan.task_count; ++i) {
    const kps_task& task = plan.tasks[i];
    valid = 0 <= task.host && task.host < plan.task_count && task.share >= 0;
    tasks.push_back({task.name, task.incarnation, task.address, task.ip, task.local_name, task.port,
                     task.host, task.share, task.holds_tables != 0});
    by_task.push_back(task.share);
  }
  shares = std::make_shared<Shares>(by_task);
  const std::vector<int>& servers = shares->servers;
  if (!valid || servers.empty()) throw Failure(KPS_CONFIG, "The job's plan is not valid.");

  for (int task = 0; task < task_count(); ++task) {
    if (is_worker(task)) everyone.push_back(task);
    if (tasks[task].holds_tables) holders.push_back(task);
  }
  // One connection often cannot fill a link. With many servers there are enough of them anyway.
  const int connections = servers.size() <= 2 ? 4 : servers.size() <= 3 ? 2 : 1;
  lanes = rdma ? 1 : (connections + threads - 1) / threads;
  host_workers.resize(tasks.size());
  for (int rank = 0; rank < worker_count; ++rank) host_workers[tasks[rank].host].push_back(rank);
  for (const std::vector<int>& ranks : host_workers) worker_hosts += !ranks.empty();
}

bool Plan::serves_on_one_host() const {
  const auto is_beside = [&](int server) { return same_host(server, 0); };
  return worker_hosts == 1 &&
         std::all_of(shares->servers.begin(), shares->servers.end(), is_beside);
}

int Plan::count_on(int host, const Ranks& group) const {
  const auto is_there = [&](int rank) { return tasks.at(rank).host == host; };
  return group.empty() ? host_workers[host].size()
                       : std::count_if(group.begin(), group.end(), is_there);
}

int Plan::hosts_of(const Ranks& group) const {
  std::set<int> hosts;
  for (int rank : group) hosts.insert(tasks.at(rank).host);
  return group.empty() ? worker_hosts : hosts.size();
}

int Plan::place_in(const Ranks& group, int rank) const {
  const Ranks& members = members_of(group);
  const auto found = std::lower_bound(members.begin(), members.end(), rank);
  return found != members.end() && *found == rank ? found - members.begin() : -1;
}

bool Plan::has_control_link(int a, int b) const {
  const int lower = std::min(a, b);
  return lower == kNegotiator || (share_memory(a, b) && workers_beside(a)[0] == lower);
}

bool Plan::may_relay(int rank) const {
  const std::vector<int>& workers = workers_beside(rank);
  return is_worker(rank) && rank <= workers[std::min(workers.size(), kMostRelays) - 1];
}

// Within a host its members sum. Between hosts, the workers of the other hosts are left out.
std::shared_ptr<const Shares> Plan::shares_of(const Ranks& group) const {
  if (group.empty()) return shares;
  std::vector<double> by_task(task_count());
  if (stays_on_host(group)) {
    for (int rank : group) by_task[rank] = may_relay(rank);
    if (!may_relay(group[0])) by_task[negotiator_of(group)] = 1;
  } else {
    for (int server : shares->servers) {
      const bool is_near = !is_worker(server) || count_on(tasks[server].host, group) > 0;
      by_task[server] = is_near * tasks[server].share;
    }
  }
  const auto made = std::make_shared<const Shares>(by_task);
  return made->servers.empty() ? shares : made;
}

bool Plan::helps(int task, const Ranks& group) const {
  const int host = tasks[task].host;
  const auto is_needed = [&](int server) {
    return server == task || (relay_for(server, host) == task && count_on(host, group) > 0);
  };
  const auto own = shares_of(group);
  return task == negotiator_of(group) ||
         std::any_of(own->servers.begin(), own->servers.end(), is_needed);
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

int Plan::relay_for(int server, int host) const {
  const std::vector<int>& workers = host_workers[host];
  if (is_worker(server) && tasks[server].host == host) return server;
  if (workers.empty() || tasks[server].share == 0) return -1;
  return workers[server % std::min(workers.size(), kMostRelays)];
}

}  // namespace kps
