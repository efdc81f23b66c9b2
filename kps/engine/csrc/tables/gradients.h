#pragma once

#include <map>

#include "tables/index.h"

namespace kps {

// The gradients of a table's lookups, from the backward pass until the optimizer's turn.
//
// The framework sees only a receipt for each: a vector that is zero but for the gradient's norm, in
// a place of its own. Receipts are the gradient of the layer's one weight. So what reaches the
// optimizer tells which gradients are meant, by what they were scaled, and whether all are finite.
// A small echo of the norm, in a second place, shows if they were changed in any other way.
class Gradients {
 public:
  // `numbers` says for each of the rows which of the distinct keys it is for.
  void keep(const std::vector<int64_t>& distinct, const std::vector<uint32_t>& numbers,
            const float* rows, int width, float* receipt);
  // What that sum of receipts stands for, as rows and their factor. It forgets all.
  std::pair<KeyedRows&, float> redeem(const float* receipts, const kps_table& table);

 private:
  struct Kept {
    KeyedRows rows;
    float norm = 0;
  };

  std::vector<Kept> kept_;
  uint64_t count_ = 0;
  KeyedRows sum_;
};

}  // namespace kps
