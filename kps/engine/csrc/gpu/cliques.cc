#include "gpu/cliques.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <future>

#include "base/clock.h"
#include "base/serial.h"

namespace kps {
namespace {

constexpr double kMostCheckSeconds = 60;
// NCCL connects when an algorithm is first used, and chooses that by size.
constexpr uint64_t kCheckBytes[] = {16 << 10, 4 << 20};

struct Report {
  std::string problem, bus_id, nccl_id;

  template <class Io>
  void fields(Io& io) {
    io(problem, bus_id, nccl_id);
  }
};

using Reports = std::map<int, Report>;  // By rank.

Reports gather(Node& node, const Ranks& group, uint64_t count, const Report& own) {
  const auto exchange = std::make_shared<Exchange>();
  Announce& announce = exchange->announce;
  exchange->input = encode(own);
  announce.key = {0, {"\0nccl", 5}, count, group};
  announce.title = "the start of NCCL";
  announce.op = KPS_GATHER;
  announce.bytes = exchange->input.size();
  announce.parties = node.plan().members_of(group);
  node.submit(exchange);
  while (exchange->wait(60) == KPS_PENDING) continue;  // The negotiator keeps the deadline.
  if (exchange->wait(0) == KPS_FAILED) throw exchange->failure();
  Reports reports;
  uint64_t offset = 0;
  for (const Member& member : exchange->members) {
    reports[member.rank] = decode<Report>(exchange->output.slice(offset, member.bytes));
    offset += member.bytes;
  }
  return reports;
}

std::string obstacle(const Plan& plan, const std::vector<int>& ranks, const Reports& reports) {
  if (ranks.size() > kMostInClique) return text("the host has over ", kMostInClique, " workers.");
  std::map<std::string, int> users;
  for (int rank : ranks) {
    const auto [user, is_first] = users.emplace(reports.at(rank).bus_id, rank);
    if (!is_first) return text(plan.names({user->second, rank}), " share a GPU.");
  }
  for (int rank : ranks) {
    if (!reports.at(rank).problem.empty()) {
      return text(plan.who(rank), " has no NCCL (", reports.at(rank).problem, ").");
    }
  }
  return "";
}

// Runs each collective once.
void check_known_answer(Device& device, Communicator& nccl, uint64_t most) {
  const uint64_t slice = most / nccl.size / 64 * 64, bytes = slice * nccl.size;
  const uint64_t count = bytes / sizeof(float);
  static uint8_t* const buffer = device.allocate(kCheckBytes[1]);
  const Bytes staged = device.pinned(bytes);
  auto* values = reinterpret_cast<float*>(staged.data());
  for (uint64_t i = 0; i < count; ++i) values[i] = i % 251 * (nccl.rank + 1);
  const Stream stream = device.new_stream();
  device.copy(buffer, values, bytes, stream);
  nccl.reduce_scatter(buffer, slice, KPS_FLOAT32, KPS_SUM, stream);
  nccl.all_gather(buffer, slice, stream);
  nccl.all_reduce(buffer, bytes, KPS_FLOAT32, KPS_MEAN, stream);
  device.copy(values, buffer, bytes, stream);
  device.finish(stream);
  device.close(stream);
  nccl.check();
  for (uint64_t i = 0; i < count; ++i) {
    const double right = i % 251 * nccl.size * (nccl.size + 1) / 2;
    const bool is_close = std::abs(values[i] - right) <= 1e-5 * right;
    if (!is_close) throw Failure(KPS_INTERNAL, "its sums are wrong.");
  }
}

// On a thread that can be left behind, since NCCL hangs on some hosts and has no deadline.
std::string problem_of(Node& node, Device& device, std::shared_ptr<Communicator> nccl,
                       const std::string& id_bytes) {
  nvidia::UniqueId id{};
  id_bytes.copy(id.bytes, sizeof id.bytes);
  std::packaged_task<std::string()> check([&device, nccl, id]() -> std::string {
    try {
      device.activate();
      nccl->join(id);
      for (uint64_t bytes : kCheckBytes) check_known_answer(device, *nccl, bytes);
      return "";
    } catch (...) {
      return current_failure().message;
    }
  });
  std::future<std::string> problem = check.get_future();
  // NCCL 2.23 to 2.25 keep a pointer into the storage of the thread that made a communicator's
  // first collective, so that thread must outlive the communicator.
  std::thread([check = std::move(check), nccl]() mutable {
    check();
    nccl->wait_until_aborted();
  }).detach();
  const double seconds = std::min(kMostCheckSeconds, node.plan().stall_timeout / 4);
  for (const double due = running_time() + seconds; running_time() < due && !node.failure().kind;) {
    if (problem.wait_for(std::chrono::milliseconds(50)) == std::future_status::ready) {
      return problem.get();
    }
  }
  return text("it did not finish in ", seconds, " s.");
}

void say_once(const Plan& plan, Device& device, const std::string& why) {
  if (!plan.warnings || device.said_why_no_nccl.exchange(true)) return;
  std::fprintf(stderr, "kps: Reducing through host memory, and not NCCL: %s\n", why.c_str());
}

}  // namespace

Cliques form_cliques(Node& node, Device& device, const Ranks& group) {
  const Plan& plan = node.plan();
  const std::vector<int>& beside = plan.workers_beside(plan.self);
  const bool leads = beside[0] == plan.self;
  Report own{"", device.bus_id(), ""};
  try {
    if (beside.size() > 1) device.nccl();
    if (beside.size() > 1 && leads) {
      const nvidia::UniqueId id = Communicator::new_id(device.nccl());
      own.nccl_id.assign(id.bytes, sizeof id.bytes);
    }
  } catch (const Failure& failure) {
    own.problem = failure.message;
  }
  const Reports reports = gather(node, group, 0, own);

  Cliques cliques;
  for (int host = 0; host < plan.task_count(); ++host) {
    const std::vector<int>& ranks = plan.host_workers[host];
    if (ranks.size() < 2 || !reports.count(ranks[0])) continue;
    const std::string why = obstacle(plan, ranks, reports);
    if (why.empty()) cliques.hosts.insert(host);
    if (!why.empty() && ranks[0] == plan.self) say_once(plan, device, why);
  }
  Report checked;
  if (cliques.hosts.count(plan.tasks[plan.self].host)) {
    const int rank = std::find(beside.begin(), beside.end(), plan.self) - beside.begin();
    cliques.own = std::make_shared<Communicator>(device, beside.size(), rank);
    checked.problem = problem_of(node, device, cliques.own, reports.at(beside[0]).nccl_id);
  }
  try {
    const Reports outcomes = gather(node, group, 1, checked);
    const auto failed = std::find_if(outcomes.begin(), outcomes.end(),
                                     [](const auto& each) { return !each.second.problem.empty(); });
    if (failed == outcomes.end()) return cliques;
    if (plan.self == plan.negotiator_of(group)) {
      say_once(plan, device,
               text("its check failed on ", plan.who(failed->first), ": ", failed->second.problem,
                    " NCCL_DEBUG=INFO may tell more. In a container, "
                    "NCCL needs more than the usual 64 MB of /dev/shm."));
    }
  } catch (...) {
    if (cliques.own) cliques.own->abort();
    throw;
  }
  if (cliques.own) cliques.own->abort();
  return {};
}

}  // namespace kps
