#include "kernels/reduce.h"

#include <algorithm>
#include <cstring>
#include <type_traits>

namespace kps {
namespace {

// Elements combined at a time. The running sums stay in the first-level cache.
constexpr size_t kBlock = 512;

// A format says how elements are stored and in which type they are combined.
template <typename T>
struct Plain {
  using Stored = T;
  using Wide = T;
  static const T* widen(const T* in, size_t, T*) { return in; }
  static void narrow(const T* in, size_t n, T* out) {
    if (in != out) std::memmove(out, in, n * sizeof(T));
  }
};

struct Add {
  template <typename T>
  static T apply(T a, T b) {
    if constexpr (std::is_integral_v<T>) {
      return static_cast<std::make_unsigned_t<T>>(a) + b;  // Wraps around, as NumPy's sum does.
    } else {
      return a + b;
    }
  }
};
// Both let a NaN through.
struct Least {
  template <typename T>
  static T apply(T a, T b) {
    return (b < a) | (b != b) ? b : a;
  }
};
struct Greatest {
  template <typename T>
  static T apply(T a, T b) {
    return (b > a) | (b != b) ? b : a;
  }
};

struct Job {
  const Reduction& how;
  const std::vector<const uint8_t*>& inputs;
  uint8_t* output;
  uint64_t bytes;
};

template <typename Format, typename Op>
void run_blocks(const Job& job) {
  using Stored = typename Format::Stored;
  using Wide = typename Format::Wide;
  alignas(64) Wide sums[kBlock], scratch[kBlock];
  const std::vector<double>& weights = job.how.weights;
  const bool weighted = std::is_floating_point_v<Wide> && !weights.empty();
  const size_t count = job.bytes / sizeof(Stored);
  for (size_t at = 0; at < count; at += kBlock) {
    const size_t n = std::min(kBlock, count - at);
    const auto load = [&](size_t k, Wide* room) {
      // What counts for nothing may not be finite, as a mean over no positions is.
      static constexpr Wide kZeros[kBlock] = {};
      if (weighted && weights[k] == 0) return static_cast<const Wide*>(kZeros);
      return Format::widen(reinterpret_cast<const Stored*>(job.inputs[k]) + at, n, room);
    };
    const auto weight = [&](size_t k) { return Wide(weighted ? weights[k] : 1); };
    Stored* const output = reinterpret_cast<Stored*>(job.output) + at;
    Wide* last = sums;  // Only once all inputs are read may the output, often one of them, change.
    if constexpr (std::is_same_v<Stored, Wide>) last = output;
    const Wide* so_far = load(0, sums);
    if (const Wide factor = weight(0); factor != 1) {
#pragma GCC ivdep
      for (size_t i = 0; i < n; ++i) sums[i] = factor * so_far[i];
      so_far = sums;
    }
    for (size_t k = 1; k < job.inputs.size(); ++k) {
      const Wide* next = load(k, scratch);
      Wide* const to = k + 1 < job.inputs.size() ? sums : last;
      if (const Wide factor = weight(k); factor != 1) {
#pragma GCC ivdep
        for (size_t i = 0; i < n; ++i) to[i] = so_far[i] + factor * next[i];
      } else {
#pragma GCC ivdep
        for (size_t i = 0; i < n; ++i) to[i] = Op::apply(so_far[i], next[i]);
      }
      so_far = to;
    }
    if constexpr (std::is_floating_point_v<Wide>) {
      if (job.how.divisor != 1) {
        const Wide divisor = job.how.divisor;
#pragma GCC ivdep
        for (size_t i = 0; i < n; ++i) last[i] = so_far[i] / divisor;
        so_far = last;
      }
    }
    Format::narrow(so_far, n, output);
  }
}

template <typename Format>
void run_op(const Job& job) {
  if (job.how.op == KPS_MIN) return run_blocks<Format, Least>(job);
  if (job.how.op == KPS_MAX) return run_blocks<Format, Greatest>(job);
  run_blocks<Format, Add>(job);
}

template <typename Float16>
void run(const Job& job) {
  switch (job.how.dtype) {
    case KPS_FLOAT16: return run_op<Float16>(job);
    case KPS_BFLOAT16: return run_op<Bfloat16>(job);
    case KPS_FLOAT32: return run_op<Plain<float>>(job);
    case KPS_FLOAT64: return run_op<Plain<double>>(job);
    case KPS_INT32: return run_op<Plain<int32_t>>(job);
    case KPS_INT64: return run_op<Plain<int64_t>>(job);
    default: std::memmove(job.output, job.inputs[0], job.bytes);
  }
}

}  // namespace

int size_of(int dtype) {
  if (dtype == KPS_FLOAT64 || dtype == KPS_INT64) return 8;
  if (dtype == KPS_FLOAT32 || dtype == KPS_INT32) return 4;
  return is_half(dtype) ? 2 : 1;
}

void reduce(const Reduction& how, const std::vector<Bytes>& inputs, const Bytes& output, Isa isa) {
  std::vector<const uint8_t*> starts(inputs.size());
  for (uint64_t done = 0; done < output.size();) {
    Span to = output.piece_at(done);
    for (size_t k = 0; k < inputs.size(); ++k) {
      const Span from = inputs[k].piece_at(done);
      starts[k] = from.data;
      to.size = std::min(to.size, from.size);
    }
    dispatch(isa, [&](auto float16) { run<decltype(float16)>({how, starts, to.data, to.size}); });
    done += to.size;
  }
}

}  // namespace kps
