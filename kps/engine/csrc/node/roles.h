#pragma once

#include <optional>
#include <vector>

#include "negotiation/announcer.h"
#include "negotiation/negotiations.h"
#include "negotiation/offerer.h"
#include "node/flows.h"
#include "status/witness.h"
#include "tables/courier.h"
#include "transport/transport.h"

namespace kps {

// The parts that one task plays in one generation, and the routing of frames to them.
// One thread at a time touches it.
class Roles : Transport::Receiver {
 public:
  Roles(const Plan& plan, Listeners listeners, KeptLinks kept, Poller& poller, Counters& counters,
        Board& board, Store& store, Chores& chores);

  Transport& transport() { return *transport_; }
  Flows& flows() { return flows_; }
  Witness& witness() { return witness_; }
  Courier& courier() { return courier_; }
  // Of this task's own exchanges. Those whose data is flowing come first.
  bool is_waiting() const;
  std::vector<std::shared_ptr<Exchange>> give_up();

  void start();
  void begin(const std::shared_ptr<Exchange>& exchange);
  void leave(bool stays);
  std::optional<int> gave_notice() const { return gave_notice_; }
  // Does what has become possible, and returns whether more could be done without waiting.
  bool advance();
  // Checks every deadline.
  void tick();

 private:
  // This worker's side of one group's negotiation.
  struct Side {
    Side(const Plan& plan, Transport& transport, Timeline& timeline, const Ranks& group)
        : announcer(plan, transport, timeline), offerer(plan, transport, group) {}

    Announcer announcer;
    Offerer offerer;
  };

  Side& side_in(const Ranks& group);
  Bytes landing(int peer, const Header& header) override;
  void on_frame(int peer, const Header& header, Bytes payload) override;
  void on_match(Verdict verdict);
  std::vector<std::shared_ptr<Exchange>> pending() const;

  const Plan& plan_;
  const std::unique_ptr<Transport> transport_;
  Flows flows_;
  std::map<Ranks, Side> sides_;
  Courier courier_;
  Witness witness_;
  Negotiations negotiations_;
  std::optional<TimelineFile> timeline_file_;

  std::optional<int> gave_notice_;
  bool has_used_group_ = false;  // Since the last tick.
  bool leaving_ = false, released_ = false, said_goodbye_ = false;
};

}  // namespace kps
