#pragma once

#include <set>
#include <vector>

#include "exchange/match.h"

namespace kps {

// Whether an exchange is one piece among all workers, whoever takes part and whichever have NCCL.
bool is_one_plain_piece(const Plan& plan, const Announce& announce);

// How one device exchange crosses the network. Every member works out the same.
class Pieces {
 public:
  struct Piece {
    Range range;
    std::vector<int32_t> parties;
  };

  // `cliques` are the hosts that could use NCCL. One does so only if all its workers take part.
  Pieces(const Plan& plan, const Match& match, const Announce& announce,
         const std::set<int>& cliques);

  bool uses_nccl() const { return slice_ > 0; }
  bool needs_only_nccl() const { return only_nccl_; }
  // With NCCL, each worker of this host stands for all of them in a slice of this size.
  uint64_t slice() const { return slice_; }
  const std::vector<Piece>& own() const { return own_; }

 private:
  uint64_t slice_ = 0;
  bool only_nccl_ = false;
  std::vector<Piece> own_;
};

}  // namespace kps
