#pragma once

#include <optional>
#include <vector>

#include "negotiation/announcer.h"
#include "negotiation/negotiator.h"
#include "negotiation/offerer.h"
#include "node/flows.h"
#include "status/witness.h"
#include "tables/courier.h"
#include "transport/mesh.h"

namespace kps {

// The parts that one task plays in one generation, and the routing of frames to them.
// One thread at a time touches it.
class Roles : Transport::Receiver {
 public:
  Roles(const Plan& plan, Listeners listeners, KeptLinks kept, Poller& poller, Counters& counters,
        Board& board, Store& store, Chores& chores);

  Mesh& mesh() { return mesh_; }
  Flows& flows() { return flows_; }
  Witness& witness() { return witness_; }
  Courier& courier() { return courier_; }
  // Of this task's own exchanges. Those whose data is flowing come first.
  bool is_waiting() const { return !announcer_.idle() || flows_.is_waiting() || !courier_.idle(); }
  std::vector<std::shared_ptr<Exchange>> give_up();

  void start();
  void begin(const std::shared_ptr<Exchange>& exchange);
  void leave(bool holds_tables);
  std::optional<int> gave_notice() const { return gave_notice_; }
  // Does what has become possible, and returns whether more could be done without waiting.
  bool advance();
  // Checks every deadline.
  void tick();

 private:
  Bytes landing(int peer, const Header& header) override;
  void on_frame(int peer, const Header& header, Bytes payload) override;
  void on_match(Verdict verdict);
  std::vector<std::shared_ptr<Exchange>> pending() const;

  const Plan& plan_;
  BlockPool pool_{kMaxChunk};  // Before the mesh, whose frames hold its blocks.
  Mesh mesh_;
  Flows flows_;
  Announcer announcer_;
  Offerer offerer_;
  Courier courier_;
  Witness witness_;
  std::optional<Negotiator> negotiator_;
  std::optional<TimelineFile> timeline_file_;

  std::optional<int> gave_notice_;
  bool leaving_ = false, released_ = false, said_goodbye_ = false;
};

}  // namespace kps
