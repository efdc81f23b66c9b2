#include "tables/optimizers.h"

#include <algorithm>
#include <cmath>

#include "kernels/isa.h"

namespace kps {
namespace {

constexpr size_t kAhead = 8;
using Floats = float* __restrict;

void sgd(const kps_commit& commit, int width, Floats row, Floats gradient) {
  const float rate = commit.rate;
  for (int i = 0; i < width; ++i) row[i] -= gradient[i] * rate;
}

void adagrad(const kps_commit& commit, int width, Floats row, Floats sum, Floats gradient) {
  const float rate = commit.rate, epsilon = commit.options[0];
  for (int i = 0; i < width; ++i) {
    sum[i] += gradient[i] * gradient[i];
    row[i] -= rate * gradient[i] / std::sqrt(sum[i] + epsilon);
  }
}

// The rate has the correction of the bias in it.
void adam(const kps_commit& commit, int width, Floats row, Floats m, Floats v, Floats gradient) {
  const float rate = commit.rate, epsilon = commit.options[2];
  const float one_less_beta_1 = commit.options[0], one_less_beta_2 = commit.options[1];
  for (int i = 0; i < width; ++i) {
    m[i] += (gradient[i] - m[i]) * one_less_beta_1;
    v[i] += (gradient[i] * gradient[i] - v[i]) * one_less_beta_2;
    row[i] -= m[i] * rate / (std::sqrt(v[i]) + epsilon);
  }
}

template <typename Power>
void ftrl(const kps_commit& commit, int width, Floats row, Floats sum, Floats linear,
          Floats gradient, Power power) {
  const float rate = commit.rate, l1 = commit.options[1], shrinkage = commit.options[3];
  const float l2 = commit.options[2] + commit.options[4] / (2 * rate);
  for (int i = 0; i < width; ++i) {
    const float before = power(sum[i]), after = power(sum[i] += gradient[i] * gradient[i]);
    linear[i] += gradient[i] + 2 * shrinkage * row[i] - (after - before) / rate * row[i];
    row[i] = (std::min(std::max(linear[i], -l1), l1) - linear[i]) / (after / rate + 2 * l2);
  }
}

void prefetch(const float* values, int count) {
  for (int i = 0; i < count; i += 16) __builtin_prefetch(values + i, 1);
}

void update(const kps_commit& commit, int width, const Target& target) {
  const auto [row, slots, gradient] = target;
  const float factor = commit.factor, clip = commit.clip, exponent = -commit.options[0];
  for (int i = 0; i < width; ++i) {
    gradient[i] = std::min(std::max(gradient[i] * factor, -clip), clip);
  }
  if (commit.first_accumulator > 0 && slots[0] == 0) {
    std::fill_n(slots, width, commit.first_accumulator);
  }
  if (commit.optimizer == KPS_SGD) return sgd(commit, width, row, gradient);
  if (commit.optimizer == KPS_ADAGRAD) return adagrad(commit, width, row, slots, gradient);
  if (commit.optimizer == KPS_ADAM) return adam(commit, width, row, slots, slots + width, gradient);
  const auto with = [&](auto power) {
    ftrl(commit, width, target.row, target.slots, target.slots + width, target.gradient, power);
  };
  exponent == 0.5f ? with([](float x) { return std::sqrt(x); })
                   : with([=](float x) { return std::pow(x, exponent); });
}

}  // namespace

void optimize(const kps_commit& commit, int width, const Target* targets, size_t count) {
  dispatch(best_isa(), [&](auto) {
    for (size_t i = 0; i < count; ++i) {
      if (i + kAhead < count) {
        prefetch(targets[i + kAhead].row, width);
        prefetch(targets[i + kAhead].slots, width * slots_of(commit.optimizer));
      }
      update(commit, width, targets[i]);
    }
  });
}

}  // namespace kps
