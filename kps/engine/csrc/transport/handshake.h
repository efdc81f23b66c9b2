// How the two ends of a new connection show that they hold the job's key, without sending it:
//
//   dialler  -> kHello, with a random challenge
//   listener -> kHello, with another
//   dialler  -> kProof
//   listener -> kProof, only if that one was right
#pragma once

#include <cstring>
#include <random>

#include "base/serial.h"
#include "base/siphash.h"

namespace kps {

struct Hello {
  int32_t task = -1, lane = 0;
  uint64_t challenge = 0;
  int32_t thread = 0;

  static Hello from(int task, int lane, int thread) {
    thread_local std::random_device random;
    return {task, lane, uint64_t{random()} << 32 | random(), thread};
  }
  // No task has the number of a hello that is malformed.
  static Hello parse(const Bytes& payload) {
    return payload.size() == encode(Hello()).size() ? decode<Hello>(payload) : Hello();
  }

  template <class Io>
  void fields(Io& io) {
    io(task, lane, challenge, thread);
  }
};

// It covers both hellos in the prover's order, so it is of no use in the other direction.
inline uint64_t proof_of(const SecretKey& key, Hello prover, Hello verifier) {
  Writer both;
  both(prover, verifier);
  return siphash(key, both.written());
}

}  // namespace kps
