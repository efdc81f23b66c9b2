#pragma once

#include "base/counters.h"
#include "base/memory.h"
#include "transport/frame.h"

namespace kps {

// Chunks that one server may have granted and not yet summed: on a short link, and on any.
constexpr int kWindow = 4, kLongWindow = 24;

// How frames reach other tasks. Negotiation and data flow see only this, and so know nothing of
// sockets or of shared memory. Frames from one task to another on one lane keep their order.
class Transport {
 public:
  struct Receiver {
    virtual ~Receiver() = default;
    virtual Bytes landing(int peer, const Header& header) = 0;  // For kPush and kResult.
    // For a frame from `lend`, `payload` is the lender's own memory.
    virtual void on_frame(int peer, const Header& header, Bytes payload) = 0;
  };

  virtual ~Transport() = default;

  // To a negotiator or from one, past any data. It may be for this very task.
  virtual void tell(int peer, Type type, Bytes payload = {}) = 0;
  // A frame for this very task arrives before the call returns.
  virtual void send(int peer, Header header, Bytes payload = {}) = 0;
  // Copies what is still to be sent of an exchange, so that its tensors can be given back.
  virtual void let_go_of(uint64_t exchange) = 0;

  // Memory for a chunk that can be lent to the other workers on this host.
  virtual Bytes lendable(uint64_t size) = 0;
  // A kFetch or kDeliver, with which the peer may write or read that memory until it answers.
  virtual void lend(int peer, Header header, const Bytes& memory) = 0;

  // Whether the other end of a control link has said goodbye.
  virtual bool has_left(int peer) = 0;
  virtual bool reaches(int peer) = 0;     // Whether what `send` is given can still arrive.
  virtual double round_trip() const = 0;  // To the farthest peer.
  virtual Counters& counters() = 0;
};

}  // namespace kps
