#pragma once

#include <list>
#include <map>

#include "rdma/endpoint.h"
#include "rdma/region.h"
#include "transport/mesh.h"

namespace kps {

// The transport with RDMA between hosts. The mesh's proved links carry the headers, and so keep the
// order of frames and tell of a death. A large payload is cut into parcels. Its sender says where
// in registered memory each one lies, and leaves it there until the receiver has read it.
//
// Only the thread's own memory is registered, once. A tensor is copied through it, as TCP copies it
// through the kernel. So no registration can outlive a tensor, and no card can write to one that
// has been given back.
class RdmaMesh final : public Mesh, Poller::Watcher {
 public:
  // For blocks, and for what is copied on the way out and on the way in. Each has its own, so that
  // none can starve the others.
  static constexpr uint64_t kBlockBytes = 32 << 20, kCopyBytes = 16 << 20;
  static constexpr uint64_t kRegisteredBytes = kBlockBytes + 2 * kCopyBytes;

  using Mesh::Mesh;

  void send(int peer, Header header, Bytes payload = {}) override;
  void let_go_of(uint64_t exchange) override;
  Bytes block(uint64_t size) override;

  bool connected() const override { return has_greeted_ && trials_left_ == 0; }
  bool poll(double seconds) override;
  bool flush() override;
  bool has_output() const override { return is_busy() || Mesh::has_output(); }
  void tick() override;
  void retire(const std::set<int>& doubted) override;
  void say_goodbye() override { is_leaving_ = true; }  // Once all its parcels have been read.

 private:
  struct Departure {
    int peer;
    Header header;
    Bytes payload;
    uint64_t parcelled = 0;
  };
  struct Arrival {
    Header header;
    Bytes payload;
    uint64_t missing;
  };
  struct Read : ofi::Context {
    int peer;
    uint64_t id, from;
    Arrival* arrival;
    Bytes place, buffer;  // The card writes to the second, which may be the first.
    double since = 0;     // When it was first put to the card.
  };
  struct Peer {
    Link* link = nullptr;  // Set once it has been given access.
    std::optional<Endpoint::Remote> remote;
    size_t departures = 0;
    std::deque<Arrival> arrivals;  // The first is incomplete.
    bool has_been_read = false;
    std::string fault;
    double faulted = 0, answered = 0;
  };

  bool is_far(const Link& link) const;
  bool is_busy() const;
  bool is_registered(const Bytes& bytes) const;
  void open(Link& link);
  void greet(Link& link);

  void send_parcels();
  bool send_parcel(Departure& departure);  // Returns false if there is no room for its copy.

  void on_frame(Connection& from, const Header& header, Bytes payload) override;
  void on_access(Link& link, const Bytes& payload);
  void on_parcel(Link& link, const Header& header, const Bytes& payload);
  void on_collected(int peer, uint64_t id);
  void forget_departures_to(int peer);

  void start_reads();
  bool finish_reads();  // Returns whether there were any.
  void deliver(Peer& peer);
  void note_fault(int peer, const std::string& why);
  void on_ready(bool, bool) override {}  // It has only to end the poller's sleep.

  const Bytes memory_ = map_for_card(kRegisteredBytes);
  Region blocks_{memory_.slice(0, kBlockBytes)};
  Region outgoing_{memory_.slice(kBlockBytes, kCopyBytes)};
  Region incoming_{memory_.slice(kBlockBytes + kCopyBytes, kCopyBytes)};

  std::vector<Peer> peers_ = std::vector<Peer>(plan_.task_count());
  int trials_left_ = 0;  // Each end of a link reads one parcel from the other.
  std::deque<Departure> departures_;
  std::map<std::pair<int, uint64_t>, Bytes> uncollected_;  // By peer and id.
  uint64_t last_id_ = 0;
  std::list<Read> unstarted_, started_;
  bool has_greeted_ = false, is_watching_ = false, is_leaving_ = false, is_retired_ = false;
  std::optional<Endpoint> endpoint_;  // Last, so that the card stops before its memory goes.
};

}  // namespace kps
