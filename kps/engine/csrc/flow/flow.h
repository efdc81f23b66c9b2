#pragma once

#include <optional>
#include <tuple>

#include "flow/relay.h"
#include "flow/server.h"
#include "flow/worker.h"

namespace kps {

// One data thread's part of every exchange, from the tensors to the sum and back. Flows share
// nothing but the matches, which never change.
class Flow {
 public:
  using Shared = std::shared_ptr<const Match>;

  // `on_done` gets the id of each of this task's own exchanges, once this part of it is done.
  Flow(const Plan& plan, Transport& transport, std::function<void(uint64_t)> on_done);

  Window window() const { return wide_.pace.window(transport_.round_trip()); }
  Timeline& timeline() { return timeline_; }

  // An exchange begins in one of two ways. A task that is no member has no `own` tensors.
  void offer(const Shared& match, Offer offer, Tensors own);
  void run(const Shared& match, std::optional<Tensors> own);
  // Takes back an offer. Its tensors are not read after this.
  void withdraw(const Match& match);

  Bytes landing(const Header& header);
  void on_frame(int peer, const Header& header, Bytes payload);
  void grant() { on_host_.server.grant(), wide_.server.grant(); }
  bool can_grant() const { return on_host_.server.can_grant() || wide_.server.can_grant(); }
  bool idle() const { return on_host_.idle() && wide_.idle(); }
  // Throws if an exchange has stood still for too long.
  void tick();
  void note_progress() { progressed_ = running_time(); }

 private:
  // Groups within a host have a route of their own, so that they never queue behind a slow link,
  // and their speed is not taken for that link's.
  struct Route {
    Route(const Plan& plan, Transport& transport, Timeline& timeline,
          std::function<void(uint64_t)> on_done)
        : worker(plan, transport, timeline, pace, std::move(on_done)),
          relay(plan, transport, worker),
          server(plan, transport, timeline) {}

    bool is_passing_data() const { return !relay.idle() || !server.idle(); }
    bool idle() const { return worker.idle() && !is_passing_data(); }

    Pace pace;
    Worker worker;
    Relay relay;
    Server server;
  };

  Route& route_of(uint64_t id) { return id & kOnHost ? on_host_ : wide_; }
  // Sends them what `make` gives, and returns whether this task is one too.
  bool to_other_relays(const Match& match, Type type, const std::function<Bytes()>& make);

  const Plan& plan_;
  Transport& transport_;
  Timeline timeline_;
  Route wide_, on_host_;
  std::map<uint64_t, uint64_t> last_ids_;              // By the bits above their count.
  std::vector<std::tuple<int, Header, Bytes>> early_;  // Requests that overtook their verdict.
  double progressed_ = running_time();
};

}  // namespace kps
