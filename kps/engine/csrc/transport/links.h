#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/failure.h"
#include "transport/arena.h"
#include "transport/connection.h"
#include "transport/handshake.h"
#include "transport/kept_links.h"
#include "transport/plan.h"
#include "transport/socket.h"

namespace kps {

constexpr int kControl = -1;  // In place of a lane.

struct Link : Connection {
  using Connection::Connection;
  int peer = -1, lane = kControl;  // An accepted link has no peer until it is proved.
  std::optional<Hello> ours, theirs;
  bool up = false, on_trial = false;  // On trial until a large frame has come over it.
  bool is_inherited = false;          // From an earlier generation.
};

// Makes all connections of one thread, and owns them. The later task of a pair dials. A kept link
// takes the place of a new one, and is proved in the same way.
class Links {
 public:
  Links(const Plan& plan, KeptLinks kept, Poller& poller, Connection::Handler& handler,
        Counters& counters);

  void dial();
  void admit(Fd fd, bool is_tcp);  // From the door.
  bool connected() const { return made_ == expected_.size(); }
  // Throws if a link is overdue.
  void tick();
  // The peers to which a link could not be made, or has been doubted.
  std::set<int> doubted() const;
  void doubt(int peer) { doubted_.insert(peer); }

  const std::vector<std::shared_ptr<Link>>& all() const { return links_; }
  Link* to(int peer, int lane) const { return by_peer_[peer][lane + 1]; }
  const std::vector<std::pair<Link*, RingChannel*>>& rings() const { return rings_; }
  Arena* arena_of(int rank) const { return arenas_[rank].get(); }
  double round_trip() const { return round_trip_; }  // To the farthest peer.
  double joining_seconds() const;
  Header header_of(Type type) const;

  // What a handler passes on, of a link that is not up.
  bool is_due(const Link& link, const Header& header) const;
  void on_frame(Link& link, const Header& header, const Bytes& payload);
  void on_closed(Link& link, const std::string& why);
  void pass_trial(Link& link);

  // Accepts no more links, and stops all but the control links that are up.
  void retire();
  KeptLinks take_kept();  // After that. Nothing else may be called then.

 private:
  void inherit();
  void dial(int peer, int lane);
  Link& add(Fd fd, bool is_tcp, bool dials);
  void assign(Link& link, int peer, int lane);
  void greet(Link& link, int lane);
  void prove(Link& link);
  // Both return whether the other end is still believed.
  bool on_hello(Link& link, const Bytes& payload);
  bool on_proof(Link& link, const Bytes& payload);
  void move_to_rings(Link& link);
  void count_as_made();
  void turn_away_strangers();
  Failure unreachable(int peer, const std::string& why);

  const Plan& plan_;
  KeptLinks inherited_;
  Poller& poller_;
  Connection::Handler& handler_;
  Counters& counters_;

  std::vector<std::unique_ptr<Arena>> arenas_;  // Before the links, whose frames hold its slots.
  std::vector<std::shared_ptr<Link>> links_;
  std::vector<std::vector<Link*>> by_peer_;
  std::vector<std::pair<int, int>> expected_;  // Peer and lane.
  size_t made_ = 0;
  bool admits_ = true;
  std::vector<std::pair<Link*, RingChannel*>> rings_;  // A channel ends with its link.

  const double started_;
  std::set<int> doubted_;
  double round_trip_ = 0;
};

}  // namespace kps
