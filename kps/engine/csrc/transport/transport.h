#pragma once

#include <memory>
#include <set>

#include "base/counters.h"
#include "base/memory.h"
#include "transport/frame.h"
#include "transport/kept_links.h"
#include "transport/plan.h"
#include "transport/poller.h"

namespace kps {

// Chunks that one server may have granted and not yet summed: on a short link, and on any.
constexpr int kWindow = 4, kLongWindow = 24;

// How one thread's frames reach other tasks. The rest of the engine sees only this, and so knows
// nothing of sockets, shared memory or RDMA. Frames from one task to another on one lane keep their
// order.
class Transport {
 public:
  struct Receiver {
    virtual ~Receiver() = default;
    // For kPush and kResult. Earlier frames may still be on their way.
    virtual Bytes landing(int peer, const Header& header) = 0;
    // For a frame from `lend`, `payload` is the lender's own memory.
    virtual void on_frame(int peer, const Header& header, Bytes payload) = 0;
  };

  // The one that the plan asks for.
  static std::unique_ptr<Transport> make(const Plan& plan, KeptLinks kept, Poller& poller,
                                         Receiver& receiver, Counters& counters);
  virtual ~Transport() = default;

  // What negotiation and data flow call.

  // To a negotiator or from one, past any data. What is told to this very task arrives in `flush`,
  // as does all that a later thread tells.
  virtual void tell(int peer, Type type, Bytes payload = {}) = 0;
  // A frame for this very task arrives before the call returns.
  virtual void send(int peer, Header header, Bytes payload = {}) = 0;
  // Copies what is still to be sent of an exchange, so that its tensors can be given back.
  virtual void let_go_of(uint64_t exchange) = 0;

  // Memory for a chunk, of the kind that is cheapest to send and to receive.
  virtual Bytes block(uint64_t size) = 0;
  // Memory for a chunk that can be lent to the other workers on this host.
  virtual Bytes lendable(uint64_t size) = 0;
  // A kFetch or kDeliver, with which the peer may write or read that memory until it answers.
  virtual void lend(int peer, Header header, const Bytes& memory) = 0;

  // Whether the other end of a control link has said goodbye.
  virtual bool has_left(int peer) = 0;
  virtual bool reaches(int peer) = 0;     // Whether what `send` is given can still arrive.
  virtual double round_trip() const = 0;  // To the farthest peer.
  virtual Counters& counters() = 0;

  // What the thread's loop calls, in the order of a generation's life.

  virtual void dial() = 0;
  virtual void admit(Fd fd, bool is_tcp) = 0;  // From the door.
  virtual bool connected() const = 0;

  // Waits at most `seconds` for frames or for a wake-up, and returns whether anything happened.
  virtual bool poll(double seconds) = 0;
  // Returns whether it delivered frames to this task, which may have queued more.
  virtual bool flush() = 0;
  // Whether a peer waits for this thread to go on polling.
  virtual bool has_output() const = 0;
  // Sends heartbeats, and throws if a peer is lost.
  virtual void tick() = 0;

  // The peers to which a link could not be made, or has failed while they seemed to live.
  virtual std::set<int> doubted() const = 0;
  // After a failure: touches no tensor any more, and keeps no link to a peer that is `doubted`.
  virtual void retire(const std::set<int>& doubted) = 0;
  // Two ways to end, of which the second follows `retire`. Both then wait, for a bounded time,
  // until `closed`.
  virtual void say_goodbye() = 0;
  virtual void abort(const Bytes& reason) = 0;
  virtual bool closed() const = 0;
  virtual KeptLinks take_kept() = 0;  // Nothing else may be called after it.
};

}  // namespace kps
