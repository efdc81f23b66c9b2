#pragma once

#include <cmath>
#include <list>
#include <map>

#include "rdma/messenger.h"
#include "transport/mesh.h"

namespace kps {

// The transport with RDMA between hosts. Once a data link has been proved, its ends tell each other
// their addresses and keys, and its frames go on as the fabric's messages. A large payload is cut
// into parcels. Its sender says where in registered memory each one lies, and leaves it there until
// the receiver has read it.
//
// Only the thread's own memory is registered, once. A tensor is copied through it, as TCP copies it
// through the kernel. So no registration can outlive a tensor, and no card can write to one that
// has been given back.
class RdmaMesh final : public Mesh, Poller::Watcher {
 public:
  // Blocks, the copies on the way out, those on the way in, and messages each have a part, so that
  // none can starve the others.
  static constexpr uint64_t kRegisteredBytes = 64 << 20, kCopyBytes = 16 << 20;
  static constexpr uint64_t kBlockBytes =
      kRegisteredBytes - 2 * kCopyBytes - Messenger::kMemoryBytes;

  using Mesh::Mesh;

  void send(int peer, Header header, Bytes payload = {}) override;
  void let_go_of(uint64_t exchange) override;
  Bytes block(uint64_t size) override;

  bool connected() const override;
  bool poll(double seconds) override;
  bool flush() override;
  bool has_output() const override;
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
  struct Peer {
    Link& link;
    Messenger::Stream& stream;
    double met = INFINITY;  // When its access came. Until then, its own links' deadline runs.
    // Each end reads one parcel from the other before the job begins.
    bool has_read = false, has_been_read = false;
    size_t departures = 0;
    std::map<uint64_t, Bytes> uncollected{};  // By id.
    std::deque<Arrival> arrivals{};
  };
  struct Read {
    Peer& peer;
    uint64_t id, from;
    Arrival& arrival;
    Bytes place;
  };

  bool is_far(const Link& link) const;
  bool is_registered(const Bytes& bytes) const;
  bool has_uncollected() const;
  void greet_all();

  void send_parcels();
  bool send_parcel(Departure& departure);  // Returns false if it must wait.

  void on_frame(Connection& from, const Header& header, Bytes payload) override;
  void on_access(Peer& peer, const Bytes& payload);
  void on_parcel(Peer& peer, const Header& header, const Bytes& payload);
  void on_goodbye(Peer& peer);

  void start_reads();
  void on_read(const Read& read, const Bytes& buffer);
  void deliver(Peer& peer);

  double allowed_sleep(double seconds);
  bool progress();
  std::string advice_on(const Link& link) const override;
  void on_ready(bool, bool) override {}  // It has only to end the poller's sleep.

  const Bytes memory_ = map_for_card(kRegisteredBytes);
  Region blocks_{memory_.slice(0, kBlockBytes)};
  Region outgoing_{memory_.slice(kBlockBytes, kCopyBytes)};
  Region incoming_{memory_.slice(kBlockBytes + kCopyBytes, kCopyBytes)};

  std::map<int, Peer> peers_;   // Those on other hosts.
  std::map<int, Bytes> early_;  // Their kAccess, where it came before this task could answer.
  std::deque<Departure> departures_;
  uint64_t last_id_ = 0;
  std::list<Read> unstarted_;
  size_t reading_ = 0;
  double progressed_ = 0;
  bool has_greeted_ = false, is_watching_ = false, is_leaving_ = false, is_retired_ = false;
  std::optional<Messenger> messenger_;
  std::optional<Endpoint> endpoint_;  // Last, so that the card stops before its memory goes.
};

}  // namespace kps
