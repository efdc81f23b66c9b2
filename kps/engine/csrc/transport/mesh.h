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
class Mesh : public Transport, Connection::Handler {
 public:
  Mesh(const Plan& plan, KeptLinks kept, Poller& poller, Receiver& receiver, Counters& counters);

  void tell(int peer, Type type, Bytes payload = {}) override;
  void send(int peer, Header header, Bytes payload = {}) override;
  void let_go_of(uint64_t exchange) override;
  Bytes block(uint64_t size) override { return pool_.take(size); }
  Bytes lendable(uint64_t size) override { return links_.arena_of(plan_.self)->take(size); }
  void lend(int peer, Header header, const Bytes& memory) override;
  bool has_left(int peer) override;
  bool reaches(int peer) override;
  double round_trip() const override { return links_.round_trip(); }
  Counters& counters() override { return counters_; }

  void dial() override { links_.dial(); }
  void admit(Fd fd, bool is_tcp) override { links_.admit(std::move(fd), is_tcp); }
  bool connected() const override { return links_.connected(); }
  bool poll(double seconds) override;
  bool flush() override;
  bool has_output() const override;
  void tick() override;
  std::set<int> doubted() const override { return links_.doubted(); }
  void retire(const std::set<int>& doubted) override;
  void say_goodbye() override;
  void abort(const Bytes& reason) override;
  bool closed() const override;
  KeptLinks take_kept() override { return links_.take_kept(); }

 protected:
  virtual std::string advice_on(const Link&) const { return ""; }  // On one that is silent.
  bool is_closing() const { return close_due_.has_value(); }
  void lose(const Link& link, const std::string& how);

  Bytes landing(Connection& from, const Header& header) override;
  void on_frame(Connection& from, const Header& header, Bytes payload) override;
  void on_closed(Connection& which, const std::string& why) override;

  const Plan& plan_;
  Poller& poller_;
  Receiver& receiver_;
  Counters& counters_;
  BlockPool pool_{kMaxChunk};  // Before the links, whose frames hold its blocks.
  Links links_;

 private:
  Link& data_link(int peer, int lane);

  std::deque<std::pair<Header, Bytes>> to_self_;
  double sockets_due_ = 0;
  std::optional<Failure> suspicion_;
  double suspicion_due_ = 0;
  std::optional<double> close_due_;
};

}  // namespace kps
