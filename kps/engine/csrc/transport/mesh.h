#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "base/failure.h"
#include "transport/links.h"
#include "transport/transport.h"

namespace kps {

// The transport over TCP between hosts, and over shared memory within one. It carries frames over
// one thread's links, watches that their peers live, and ends them. A task's first thread also has
// a control link to the negotiator, so that an announcement never queues behind data.
class Mesh final : public Transport, Connection::Handler {
 public:
  Mesh(const Plan& plan, KeptLinks kept, Poller& poller, Receiver& receiver, Counters& counters);

  Links& links() { return links_; }
  bool connected() const { return links_.connected(); }

  // What is told to this very task arrives in `flush`, as does all that a later thread tells.
  void tell(int peer, Type type, Bytes payload = {}) override;
  void send(int peer, Header header, Bytes payload = {}) override;
  void let_go_of(uint64_t exchange) override;
  Bytes lendable(uint64_t size) override { return links_.arena_of(plan_.self)->take(size); }
  void lend(int peer, Header header, const Bytes& memory) override;
  bool has_left(int peer) override;
  bool reaches(int peer) override;
  double round_trip() const override { return links_.round_trip(); }
  Counters& counters() override { return counters_; }

  // Waits at most `seconds` for frames or for a wake-up, and returns whether anything happened.
  bool poll(double seconds);
  // Returns whether it delivered frames to this task, which may have queued more.
  bool flush();
  bool has_output() const;
  // Sends heartbeats, and throws if a peer is lost.
  void tick();

  // Two ways to end. Both then wait, for a bounded time, until `closed`.
  void say_goodbye();
  void abort(const Bytes& reason);
  bool closed() const;

 private:
  Link& data_link(int peer, int lane);
  void lose(const Link& link, const std::string& how);

  Bytes landing(Connection& from, const Header& header) override;
  void on_frame(Connection& from, const Header& header, Bytes payload) override;
  void on_closed(Connection& which, const std::string& why) override;

  const Plan& plan_;
  Poller& poller_;
  Receiver& receiver_;
  Counters& counters_;
  Links links_;

  std::deque<std::pair<Header, Bytes>> to_self_;
  double sockets_due_ = 0;
  std::optional<Failure> suspicion_;
  double suspicion_due_ = 0;
  std::optional<double> close_due_;
};

}  // namespace kps
