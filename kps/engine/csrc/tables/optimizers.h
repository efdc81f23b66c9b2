// Keras's optimizers, on just the rows that a step has used.
#pragma once

#include <cstddef>

#include "kps_tables.h"

namespace kps {

// How many more rows it keeps for each row. They are zero until that row's first update.
inline int slots_of(int optimizer) {
  return optimizer == KPS_ADAGRAD ? 1 : optimizer >= KPS_ADAM ? 2 : 0;
}

struct Target {
  float *row, *slots, *gradient;
};

// It overwrites the gradients.
void optimize(const kps_commit& commit, int width, const Target* targets, size_t count);

}  // namespace kps
