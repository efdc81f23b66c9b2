#include "transport/links.h"

#include <algorithm>
#include <map>

#include "base/clock.h"
#include "base/serial.h"
#include "transport/tls.h"
#include "transport/transport.h"

namespace kps {
namespace {

// In a trial, all tasks are known to be ready. Each link carries more than any one packet holds.
constexpr double kTrialSeconds = 5;
constexpr size_t kTrialBytes = 20 << 10;

}  // namespace

Links::Links(const Plan& plan, KeptLinks kept, Poller& poller, Connection::Handler& handler,
             Counters& counters)
    : plan_(plan),
      inherited_(plan.tries_links ? KeptLinks() : std::move(kept)),
      poller_(poller),
      handler_(handler),
      counters_(counters),
      arenas_(plan.worker_count),
      by_peer_(plan.task_count(), std::vector<Link*>(1 + plan.lanes)),
      started_(running_time()) {
  if (plan.tls_key) TlsChannel::check_library();
  const int self = plan.self, host = plan.tasks[self].host;
  std::vector<int> relayed(plan.task_count());  // By worker of this host: for how many servers.
  for (int server : plan.shares->servers) {
    if (const int relay = plan.relay_for(server, host); relay >= 0) ++relayed[relay];
  }
  for (int peer = 0; peer < plan.task_count(); ++peer) {
    const bool relays = plan.relay_for(peer, host) == self;
    if (peer == self) continue;
    const bool is_first = plan.thread == 0;
    if (is_first && plan.has_control_link(self, peer)) expected_.emplace_back(peer, kControl);
    const bool serves = relays || plan.relay_for(self, plan.tasks[peer].host) == peer;
    const bool asks = is_first && (plan.asks(self, peer) || plan.asks(peer, self));
    const int lanes =
        plan.share_memory(self, peer)
            ? plan.may_relay(self) || plan.may_relay(peer) || relayed[self] || relayed[peer] || asks
        : serves ? plan.lanes
                 : asks;
    for (int lane = 0; lane < lanes; ++lane) expected_.emplace_back(peer, lane);
  }
  // For each server: chunks being fetched from every worker, and chunks on their way back. As many
  // as its window may be under way unasked. One more server is for the groups within this host.
  const int workers_here = plan.workers_beside(self).size();
  if (plan.is_worker(self) && workers_here > 1) {
    const int chunks = plan.serves_on_one_host() ? kWindow : 2 * kLongWindow;
    arenas_[self] = std::make_unique<Arena>(
        workers_here, (relayed[self] * chunks + kWindow) * (workers_here + 3 + plan.lanes));
  }
}

void Links::dial() {
  inherit();
  for (const auto& [peer, lane] : expected_) {
    if (peer < plan_.self && !to(peer, lane)) dial(peer, lane);
  }
  if (connected()) turn_away_strangers();
}

// The dialler of a kept link chooses whether to use it. To the other end it is like one accepted.
void Links::inherit() {
  std::map<std::pair<std::string_view, int>, int> to_dial;
  for (const auto& [peer, lane] : expected_) {
    if (peer < plan_.self) to_dial[{plan_.tasks[peer].incarnation, lane}] = peer;
  }
  for (KeptLink& kept : std::exchange(inherited_, {})) {
    const auto found = to_dial.find({kept.incarnation, kept.link->lane});
    if (kept.is_dialler && found == to_dial.end()) continue;
    Link& link = *links_.emplace_back(std::move(kept.link));
    link.resume(poller_, handler_, counters_);
    link.peer = -1;
    link.theirs.reset();
    link.up = false;
    link.is_inherited = true;
    if (!kept.is_dialler) continue;
    assign(link, found->second, link.lane);
    greet(link, link.lane);
  }
}

void Links::dial(int peer, int lane) try {
  const Plan::Task& task = plan_.tasks[peer];
  const bool is_tcp = !plan_.same_host(plan_.self, peer);
  Link& link = add(is_tcp ? dial_tcp(task.ip, task.port) : dial_local(task.local_name), is_tcp,
                   /*dials=*/true);
  assign(link, peer, lane);
  greet(link, lane);
} catch (const std::system_error& error) {
  if (!plan_.tries_links) throw unreachable(peer, error.code().message());
}

void Links::assign(Link& link, int peer, int lane) {
  link.peer = peer;
  link.lane = lane;
  by_peer_[peer][lane + 1] = &link;
}

Link& Links::add(Fd fd, bool is_tcp, bool dials) {
  std::unique_ptr<Channel> channel;
  if (is_tcp && plan_.tls_key) {
    channel = std::make_unique<TlsChannel>(std::move(fd), *plan_.tls_key, dials);
  } else {
    channel = std::make_unique<Channel>(std::move(fd));
  }
  if (dials) channel->begin_with(plan_.thread);
  return *links_.emplace_back(
      std::make_shared<Link>(std::move(channel), poller_, handler_, counters_));
}

void Links::admit(Fd fd, bool is_tcp) {
  if (!admits_) return;
  add(std::move(fd), is_tcp, /*dials=*/false);
  // Silent strangers must not use up the descriptors. The oldest go first.
  size_t room = expected_.size() + kMostStrangers;
  for (auto link = links_.rbegin(); link != links_.rend(); ++link) {
    if ((*link)->peer >= 0 || !(*link)->active()) continue;
    room > 0 ? void(--room) : (*link)->close();
  }
}

void Links::turn_away_strangers() {
  admits_ = false;
  for (const auto& link : links_) {
    if (link->peer < 0) link->close();
  }
}

Header Links::header_of(Type type) const {
  Header header = Header().as(type);
  header.generation = plan_.generation;
  return header;
}

void Links::greet(Link& link, int lane) {
  link.ours = Hello::from(plan_.self, lane, plan_.thread);
  link.send(header_of(Type::kHello), encode(*link.ours));
}

void Links::prove(Link& link) {
  const bool shares_memory = link.lane != kControl && plan_.share_memory(plan_.self, link.peer);
  if (shares_memory) link.channel().attach(arenas_[plan_.self]->fd());
  link.send(header_of(Type::kProof), encode(proof_of(plan_.key, *link.ours, *link.theirs)));
}

bool Links::is_due(const Link& link, const Header& header) const {
  // What was under way when the last generation ended.
  if (header.generation < plan_.generation) {
    return link.is_inherited && !link.theirs && header.payload <= kMaxMessage;
  }
  return header.generation == plan_.generation && header.payload <= kMaxHello &&
         header.type == (link.theirs ? Type::kProof : Type::kHello);
}

void Links::on_frame(Link& link, const Header& header, const Bytes& payload) {
  if (header.generation < plan_.generation) return;
  if (link.theirs ? on_proof(link, payload) : on_hello(link, payload)) return;
  link.close();
  on_closed(link, "a task of another job answered");
}

void Links::on_closed(Link& link, const std::string& why) {
  if (link.peer < 0 || plan_.tries_links) return;
  if (!link.is_inherited) throw unreachable(link.peer, why);
  dial(std::exchange(link.peer, -1), link.lane);  // The other end did not keep it.
}

bool Links::on_hello(Link& link, const Bytes& payload) {
  const Hello& hello = link.theirs.emplace(Hello::parse(payload));
  const std::pair<int, int> claim(hello.task, hello.lane);
  if (hello.thread != plan_.thread) return false;
  if (link.peer >= 0) {
    if (claim != std::pair(link.peer, link.lane)) return false;
    prove(link);
  } else {
    if (std::find(expected_.begin(), expected_.end(), claim) == expected_.end()) return false;
    greet(link, hello.lane);
  }
  return true;
}

bool Links::on_proof(Link& link, const Bytes& payload) {
  const Hello& hello = *link.theirs;
  if (payload.size() != sizeof(uint64_t) ||
      decode<uint64_t>(payload) != proof_of(plan_.key, hello, *link.ours)) {
    return false;
  }
  if (link.peer < 0) {
    if (to(hello.task, hello.lane)) return false;
    assign(link, hello.task, hello.lane);
    prove(link);
  }
  if (link.lane != kControl && plan_.share_memory(plan_.self, link.peer)) move_to_rings(link);
  round_trip_ = std::max(round_trip_, least_round_trip(link.channel().fd()));
  leave_bbr_if_near(link.channel().fd());
  link.up = true;
  link.on_trial = plan_.tries_links && !plan_.same_host(plan_.self, link.peer);
  if (link.on_trial) {
    link.send(header_of(Type::kHeartbeat), Bytes::copy_of(std::string(kTrialBytes, '\0')));
  } else {
    count_as_made();
  }
  return true;
}

void Links::pass_trial(Link& link) {
  if (std::exchange(link.on_trial, false)) count_as_made();
}

void Links::count_as_made() {
  ++made_;
  if (connected()) turn_away_strangers();
}

// Each worker's arena has a ring to every other.
void Links::move_to_rings(Link& link) {
  const std::vector<int>& here = plan_.workers_beside(plan_.self);
  const auto place = [&](int rank) {
    return std::find(here.begin(), here.end(), rank) - here.begin();
  };
  link.flush();  // The proof still goes over the socket.
  arenas_[link.peer] = std::make_unique<Arena>(here.size(), link.channel().take_attached());
  auto rings = std::make_unique<RingChannel>(std::move(link.channel()),
                                             arenas_[plan_.self]->ring(place(link.peer)),
                                             arenas_[link.peer]->ring(place(plan_.self)));
  rings_.emplace_back(&link, rings.get());
  link.replace(std::move(rings));
}

Failure Links::unreachable(int peer, const std::string& why) {
  doubted_.insert(peer);
  const Plan::Task& task = plan_.tasks[peer];
  return {KPS_PEER_LOST,
          text(plan_.who(peer), " joined the job, but ", plan_.tasks[plan_.self].name,
               " cannot reach its data port ", task.port, " on ", task.ip, " (", why,
               ").\n  If that task is still running, a firewall is in the way: open one more port "
               "and name it in KPS_DATA_PORT."),
          peer};
}

double Links::joining_seconds() const {
  return plan_.tries_links ? std::min(plan_.peer_timeout, kTrialSeconds) : plan_.peer_timeout;
}

// A trial that another task cut short shows nothing.
std::set<int> Links::doubted() const {
  if (!plan_.tries_links || connected()) return doubted_;
  std::set<int> peers;
  for (const auto& [peer, lane] : expected_) {
    const Link* link = to(peer, lane);
    if (!link || !link->up || link->on_trial) peers.insert(peer);
  }
  return running_time() - started_ > joining_seconds() / 2 ? peers : std::set<int>();
}

void Links::tick() {
  const auto dropped = [](const auto& link) { return link->peer < 0 && !link->active(); };
  links_.erase(std::remove_if(links_.begin(), links_.end(), dropped), links_.end());
  if (connected()) return;
  // Whoever dials gives up first, because it can say more.
  const double waited = running_time() - started_;
  for (const auto& [peer, lane] : expected_) {
    const Link* link = to(peer, lane);
    if (link && (!link->up || link->on_trial) && waited > joining_seconds()) {
      throw unreachable(peer, link->up ? "large packets get no answer" : "no answer");
    }
    if (!link && waited > joining_seconds() + 1) {
      doubted_.insert(peer);
      throw Failure(KPS_PEER_LOST,
                    text(plan_.who(peer), " joined the job, but did not connect to data port ",
                         plan_.tasks[plan_.self].port, " of ", plan_.who(plan_.self),
                         ".\n  If that task is still running, a firewall is in the way: open one "
                         "more port and name it in KPS_DATA_PORT."),
                    peer);
    }
  }
}

void Links::retire() {
  turn_away_strangers();
  for (const auto& link : links_) {
    if (link->up && link->lane == kControl) continue;
    const bool is_good = link->up && !link->on_trial && !doubted_.count(link->peer);
    is_good && !plan_.same_host(plan_.self, link->peer) && !plan_.rdma ? link->suspend()
                                                                       : link->freeze();
  }
}

KeptLinks Links::take_kept() {
  KeptLinks kept;
  for (auto& link : links_) {
    if (!link->is_suspended()) continue;
    const int peer = link->peer;
    kept.push_back(
        {std::move(link), plan_.tasks[peer].incarnation, peer < plan_.self, plan_.thread});
  }
  return kept;
}

}  // namespace kps
