#include "tables/keys.h"

#include <cmath>

namespace kps {
namespace {

class Draws {
 public:
  Draws(uint64_t seed, int64_t key) : state_(mix(mix(seed) + mix(key))) {}

  double uniform() { return (mix(state_ += 0x9e3779b97f4a7c15) >> 11) * 0x1p-53; }

  // Marsaglia's polar method.
  double normal() {
    for (;;) {
      const double x = 2 * uniform() - 1, y = 2 * uniform() - 1, square = x * x + y * y;
      if (0 < square && square < 1) return x * std::sqrt(-2 * log_of(square) / square);
    }
  }

 private:
  // The C library's last bit may differ between hosts.
  static double log_of(double x) {
    int exponent;
    const double fraction = std::frexp(x, &exponent), z = (fraction - 1) / (fraction + 1);
    double series = 0;
    for (int n = 17; n > 0; n -= 2) series = series * z * z + 1.0 / n;
    return 2 * z * series + exponent * 0.6931471805599453;
  }

  uint64_t state_;
};

}  // namespace

void write_first_row(const kps_table& table, int64_t key, float* row) {
  Draws draws(table.seed, key);
  for (int i = 0; i < table.width; ++i) {
    double draw;
    do {
      draw = table.distribution == KPS_UNIFORM ? draws.uniform() : draws.normal();
    } while (table.distribution == KPS_TRUNCATED_NORMAL && std::abs(draw) > 2);
    row[i] = table.offset + table.scale * draw;
  }
}

}  // namespace kps
