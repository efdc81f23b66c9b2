// Lossy encodings of float32. Each works on blocks, and a block's encoding has a fixed size, so
// that any run of whole blocks can travel and be summed on its own.
#pragma once

#include <cstdint>

#include "base/memory.h"
#include "kernels/isa.h"
#include "kps.h"

namespace kps {

constexpr uint64_t kCodecBlockBytes = 32 << 10;

// Where random numbers come from. RandomK's positions follow from `shared` and the offset alone, so
// that all tasks choose the same. Dithering also takes `own`, so that their noise is independent.
struct Seed {
  uint64_t shared, offset, own;
};

struct Codec {
  int32_t kind = KPS_UNCOMPRESSED;
  double parameter = 0;

  explicit operator bool() const { return kind != KPS_UNCOMPRESSED; }
  bool is_valid() const;
  bool has_feedback() const { return kind == KPS_ONE_BIT || kind == KPS_TOP_K; }
  // Whether an encoding is just floats, which can be summed as they are.
  bool is_linear() const { return kind == KPS_RANDOM_K; }
  uint64_t encoded_size(uint64_t bytes) const;
  bool saves() const { return encoded_size(kCodecBlockBytes) < kCodecBlockBytes; }
  // False if a value is not finite, or so large that encoding or summing could overflow.
  bool can_encode(const Bytes& values) const;

  // Encodes `factor` * `values` + `residual`, and leaves there what was lost. It may be null.
  void encode(const Bytes& values, float factor, float* residual, Seed seed, uint8_t* encoded,
              Isa isa = best_isa()) const;
  // Sets `values` to `factor` times the decoded ones, or adds that to them.
  void decode(const uint8_t* encoded, float factor, bool add, Seed seed, const Bytes& values,
              Isa isa = best_isa()) const;

  template <class Io>
  void fields(Io& io) {
    io(kind, parameter);
  }
};

}  // namespace kps
