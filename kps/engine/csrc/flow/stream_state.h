// What relays and servers keep for a stream from one exchange to the next.
#pragma once

#include <map>

#include "exchange/match.h"
#include "transport/frame.h"

namespace kps {

// What compression has left out so far, and adds to the next exchange.
class Residuals {
 public:
  explicit Residuals(const Plan& plan) : plan_(plan) {}

  // Those of a chunk of this server's share, or null if the codec has none.
  float* of(const Match& match, int server, const Header& chunk);

 private:
  struct Kept {
    std::vector<float> values;
    uint64_t used = 0;  // What `shares_` was at its last use.
  };

  const Plan& plan_;
  std::map<std::pair<uint64_t, int>, Kept> kept_;  // By stream and server.
  uint64_t shares_ = 0;                            // How many it has been used for.
};

// This server's share of the weights that asynchronous workers update.
class Weights {
 public:
  explicit Weights(const Plan& plan) : plan_(plan) {}

  void seed(const Match& match, const Header& chunk, const Bytes& mean);
  // Adds one worker's part of `change`, and overwrites that with the weights.
  void update(const Match& match, const Header& chunk, const Bytes& change);

 private:
  struct Kept {
    Bytes values;
    int workers = 0;
    uint32_t round = 0;
  };

  Bytes part_of(const Kept& kept, const Match& match, const Header& chunk) const;

  const Plan& plan_;
  std::map<uint64_t, Kept> kept_;  // By stream.
};

}  // namespace kps
