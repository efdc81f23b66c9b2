#pragma once

#include <cstdint>

#include "exchange/match.h"
#include "transport/transport.h"

namespace kps {

// Finds the window that suits the link. Small stripes fill and drain the pipeline sooner and keep
// queues short; large ones cost less CPU. The aim is that a window lasts a few milliseconds more
// than the round trip of a grant and its chunk.
class Pace {
 public:
  // Results of `bytes` arrived, in the `seconds` for which an exchange was under way.
  void record(uint64_t bytes, double seconds, double round_trip);
  Window window(double round_trip) const;

 private:
  double rate_ = 0;  // Bytes a second. It follows a rise at once and a fall slowly.
  double bytes_ = 0, seconds_ = 0;
};

// These are in proportion to the server's share, so that all get through an exchange together.
uint64_t chunk_size(const Plan& plan, const Match& match, int server);
// Hosts cut what they send unasked alike, whatever their windows: `done` bytes of the share precede
// the chunk. The first are small, so that results begin to flow soon.
uint64_t unasked_chunk_size(const Match& match, int server, uint64_t done);

// The chunks that are under way for one server.
class Load {
 public:
  Load(const Plan& plan, int server) : plan_(plan), server_(server) {}

  void add(const Match& match, const Header& chunk);
  void pass_over(const Match& match, const Header& chunk);  // It is other hosts' to send.
  void remove(const Match& match, const Header& chunk);
  bool has_room_for_all(const Match& match) const;
  bool is_at_most() const { return chunks_ >= kLongWindow; }
  bool fills_window(const Match& match) const;

 private:
  uint64_t weight_of(const Match& match, const Header& chunk) const;

  const Plan& plan_;
  const int server_;
  int chunks_ = 0;
  uint64_t bytes_ = 0;  // As they travel.
};

}  // namespace kps
