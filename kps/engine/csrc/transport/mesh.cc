#include "transport/mesh.h"

#include <algorithm>

#include "base/clock.h"

namespace kps {
namespace {

// A data link also breaks when its peer gives up because of a third task. The negotiator hears the
// first cause, so its word is awaited this long before the peer is blamed.
constexpr double kGraceSeconds = 0.5;
constexpr double kAbortSeconds = 1;
// Where all data goes through rings, the sockets get a look only this often. That spares a small
// exchange most of its system calls.
constexpr double kSocketSeconds = 25e-6;

}  // namespace

Mesh::Mesh(const Plan& plan, KeptLinks kept, Poller& poller, Receiver& receiver, Counters& counters)
    : plan_(plan),
      poller_(poller),
      receiver_(receiver),
      counters_(counters),
      links_(plan, std::move(kept), poller, *this, counters) {}

Bytes Mesh::landing(Connection& from, const Header& header) {
  Link& link = static_cast<Link&>(from);
  const bool fits = link.up ? header.generation == plan_.generation && header.payload <= kMaxMessage
                            : links_.is_due(link, header);
  if (!fits) {
    link.close();
    on_closed(link, "it sent a frame that does not belong to this job");
    return {};
  }
  if (header.payload == 0) return {};
  const bool is_chunk = header.type == Type::kPush || header.type == Type::kResult;
  return is_chunk && link.up && !close_due_ ? receiver_.landing(link.peer, header)
                                            : Bytes::allocate(header.payload);
}

void Mesh::on_frame(Connection& from, const Header& header, Bytes payload) {
  Link& link = static_cast<Link&>(from);
  if (!link.up) {
    links_.on_frame(link, header, payload);
  } else if (header.type == Type::kBye) {
    link.close();
  } else if (close_due_) {
    if (header.type == Type::kAccount) receiver_.on_frame(link.peer, header, std::move(payload));
  } else if (header.type == Type::kHeartbeat) {
    links_.pass_trial(link);
  } else if (header.type == Type::kFetch || header.type == Type::kDeliver) {
    const Arena* arena = plan_.is_worker(link.peer) ? links_.arena_of(link.peer) : nullptr;
    if (!arena) {
      throw Failure(KPS_INTERNAL, text(plan_.who(link.peer), " has no memory to lend."), link.peer);
    }
    receiver_.on_frame(link.peer, header, arena->at(header.slot, header.length));
  } else {
    receiver_.on_frame(link.peer, header, std::move(payload));
  }
}

void Mesh::on_closed(Connection& which, const std::string& why) {
  Link& link = static_cast<Link&>(which);
  if (close_due_) return;
  if (!link.up) return links_.on_closed(link, why);
  if (link.met_forgery()) {
    throw Failure(
        KPS_PEER_LOST,
        text("Data from ", plan_.who(link.peer), " to ", plan_.who(plan_.self),
             " failed authentication (", why,
             ").\n  Something on the way has altered, replayed or left out a part of it."),
        link.peer);
  }
  lose(link, text("is gone (", why,
                  ").\n  Its own log should say why. If it says nothing, the process was killed, "
                  "perhaps for lack of memory."));
}

void Mesh::lose(const Link& link, const std::string& how) {
  const Failure failure(KPS_PEER_LOST, text(plan_.who(link.peer), " ", how), link.peer);
  if (link.lane == kControl) throw failure;
  if (suspicion_) return;
  suspicion_ = failure;
  suspicion_due_ = running_time() + kGraceSeconds;
}

void Mesh::tick() {
  if (close_due_) return;
  const double time = running_time();
  if (suspicion_ && time > suspicion_due_) throw *suspicion_;
  links_.tick();
  for (const auto& link : links_.all()) {
    if (!link->up || !link->active()) continue;
    if (time - link->last_sent() > plan_.peer_timeout / 5)
      link->send(links_.header_of(Type::kHeartbeat));
    // After this process itself was stopped, signs of life may be waiting unread.
    if (time - link->last_heard() > plan_.peer_timeout) link->read();
    if (link->active() && time - link->last_heard() > plan_.peer_timeout) {
      links_.doubt(link->peer);
      lose(*link, text("has been silent for ", plan_.peer_timeout,
                       " s.\n  It is frozen, or cut off from ", plan_.tasks[plan_.self].name,
                       ", or the link between them drops large packets. If such pauses are normal "
                       "there, raise KPS_PEER_TIMEOUT.",
                       advice_on(*link)));
    }
  }
}

void Mesh::tell(int peer, Type type, Bytes payload) {
  const Header header = links_.header_of(type);
  if (peer == plan_.self || plan_.thread > 0) {
    to_self_.emplace_back(header, std::move(payload));
  } else if (Link* link = links_.to(peer, kControl); link && link->up) {
    // What a quicker thread tells before that is a trace or a dispute, and neither is needed.
    link->send(header, std::move(payload));
  }
}

// Rank 0 also asks tasks that no longer hold tables, to move their rows.
Link& Mesh::data_link(int peer, int lane) {
  Link* const link = links_.to(peer, lane) ? links_.to(peer, lane) : links_.to(peer, kControl);
  if (!link) throw Failure(KPS_INTERNAL, text("There is no link to ", plan_.who(peer), "."));
  return *link;
}

// A link that has broken is reported by `tick`, with the cause.
bool Mesh::reaches(int peer) {
  return peer == plan_.self || suspicion_ || data_link(peer, 0).active();
}

void Mesh::send(int peer, Header header, Bytes payload) {
  if (peer == plan_.self) return receiver_.on_frame(peer, header, std::move(payload));
  header.generation = plan_.generation;
  const bool beside = plan_.same_host(plan_.self, peer);
  Link& link = data_link(peer, beside ? 0 : header.lane % plan_.lanes);
  link.send(header, std::move(payload));
  // Held back, these would make the workers of a host take turns instead of working together.
  if (beside && header.type != Type::kTaken) link.flush();
}

void Mesh::let_go_of(uint64_t exchange) {
  for (const auto& link : links_.all()) link->let_go_of(exchange);
}

void Mesh::lend(int peer, Header header, const Bytes& memory) {
  header.slot = memory.size() > 0 ? links_.arena_of(plan_.self)->slot_of(memory) : 0;
  send(peer, header);
}

bool Mesh::poll(double seconds) {
  const bool may_sleep = seconds > 0;
  for (const auto& [link, ring] : links_.rings()) {
    if (may_sleep && link->active() && !ring->prepare_to_sleep(link->has_output())) seconds = 0;
  }
  bool happened = false;
  if (may_sleep || now() >= sockets_due_) {
    happened = poller_.poll(seconds);
    if (!links_.rings().empty() && plan_.serves_on_one_host())
      sockets_due_ = now() + kSocketSeconds;
  }
  for (const auto& [link, ring] : links_.rings()) {
    if (may_sleep && link->active()) ring->wake_up();
    if (!link->active() || !ring->holds_input()) continue;
    link->read();
    happened = true;
  }
  return happened;
}

bool Mesh::flush() {
  for (const auto& link : links_.all()) link->flush();
  if (to_self_.empty()) return false;
  for (auto& [header, payload] : std::exchange(to_self_, {})) {
    receiver_.on_frame(plan_.self, header, std::move(payload));
  }
  return true;
}

bool Mesh::has_output() const {
  const auto& all = links_.all();
  return std::any_of(all.begin(), all.end(), [](auto& link) { return link->has_output(); });
}

bool Mesh::has_left(int peer) {
  const Link* link = links_.to(peer, kControl);
  return !link || !link->active();
}

void Mesh::say_goodbye() {
  close_due_ = running_time() + plan_.peer_timeout;
  for (const auto& link : links_.all()) {
    link->send(links_.header_of(Type::kBye));
    link->finish();
  }
}

void Mesh::retire(const std::set<int>& doubted) {
  for (int peer : doubted) links_.doubt(peer);
  links_.retire();
}

void Mesh::abort(const Bytes& reason) {
  close_due_ = running_time() + kAbortSeconds;
  for (const auto& link : links_.all()) {
    if (!link->active()) continue;
    tell(link->peer, Type::kAbort, reason);
    link->finish();
  }
  to_self_.clear();
}

bool Mesh::closed() const {
  const auto& all = links_.all();
  const auto active = [](const auto& link) { return link->active(); };
  return close_due_ &&
         (running_time() > *close_due_ || std::none_of(all.begin(), all.end(), active));
}

}  // namespace kps
