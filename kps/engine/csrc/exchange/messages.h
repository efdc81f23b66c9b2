// What tasks say to each other about an exchange.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "kernels/codec.h"
#include "transport/plan.h"

namespace kps {

// With the generation in each frame's header, this names one exchange on every worker.
struct Key {
  uint32_t round = 0;
  std::string name;
  uint64_t count = 0;
  Ranks group = {};

  bool operator<(const Key& other) const {
    return std::tie(round, name, count, group) <
           std::tie(other.round, other.name, other.count, other.group);
  }
  template <class Io>
  void fields(Io& io) {
    io(round, name, count, group);
  }
};

struct TensorInfo {
  std::string form;   // "float32 (3, 4)". Workers must agree on it.
  std::string label;  // They need not agree on this.

  template <class Io>
  void fields(Io& io) {
    io(form, label);
  }
};

// As kps_span.
struct Holding {
  uint64_t bytes = 0;
  int32_t owner = 0, second = -1;

  bool is_held_by(int rank) const { return owner == rank || second == rank; }
  template <class Io>
  void fields(Io& io) {
    io(bytes, owner, second);
  }
};

// How much data should be under way at once, for all servers together.
struct Window {
  uint64_t stripe = 0;  // One chunk from each.
  uint64_t ahead = 0;   // What a long link holds, beyond the usual number of stripes.

  void widen(const Window& other) {
    stripe = std::max(stripe, other.stripe);
    ahead = std::max(ahead, other.ahead);
  }
  template <class Io>
  void fields(Io& io) {
    io(stripe, ahead);
  }
};

// An exchange is small when all workers' data together is a light load for the negotiator's link.
constexpr uint64_t kSmallExchange = 64 << 10;

// A worker has started an exchange, and tells the negotiator.
struct Announce {
  Key key;
  std::string title;
  int32_t op = 0, dtype = 0, priority = 0;
  int64_t argument = 0;
  std::vector<TensorInfo> tensors;
  uint64_t bytes = 0;           // This worker's.
  int64_t rows = 0;             // This worker's, where they are gathered or divided.
  std::vector<int32_t> splits;  // In an all-to-all, how many of them go to each rank.
  uint64_t dense_bytes = 0;     // The size of the table, for KPS_ROWS.
  Window window;                // What this worker thinks suits the link.
  uint8_t has_data = 0;         // A small exchange brings its data along.
  std::string data;
  uint8_t on_device = 0;
  Ranks parties;  // Only in a part of a GPU's exchange: just these take part, and `key` is given.
  int32_t weight = 1;  // How many workers its data stands for.
  double count = 1;    // As in kps_start_weighted.
  int64_t stream = 0;
  Codec codec;
  uint8_t encodable = 0;  // Whether the codec may be used on this worker's data.
  int64_t update = 0;     // If not 0, it runs alone, and this counts its stream's updates.
  uint64_t digest = 0;    // If not 0, it is on offer to the servers, with this digest.
  double timeout = 0;     // As in kps_request.
  std::vector<Holding> holdings;

  template <class Io>
  void fields(Io& io) {
    io(key, title, op, dtype, priority, argument, tensors, bytes, rows, splits, dense_bytes, window,
       has_data, data, on_device, parties, weight, count, stream, codec, encodable, update, digest,
       timeout, holdings);
  }
  const Ranks& among() const { return parties.empty() ? key.group : parties; }
  bool is_even() const { return op == KPS_GATHER && argument == KPS_EVEN; }
  bool is_poll() const { return op == KPS_GATHER && argument == KPS_POLL; }
  bool is_last_words() const { return is_poll() && key.name.rfind(KPS_LAST_WORDS, 0) == 0; }
  bool scatters() const { return op <= KPS_MAX && argument == KPS_SCATTER; }
  bool has_a_part_for_each() const {
    return op == KPS_ALLTOALL || op == KPS_ALLTOALLV || scatters() || is_even();
  }
  // Whether the workers may give different numbers of rows, and all get to know them.
  bool has_own_size() const { return (op == KPS_GATHER && argument == 0) || op == KPS_ALLTOALLV; }
  bool is_of_owners() const { return key.name.rfind(KPS_OWNERS, 0) == 0; }
  bool is_small(int workers) const { return holdings.empty() && bytes * workers <= kSmallExchange; }
};

// What one worker gives, where every task must know that before it sends anything.
struct Size {
  uint64_t bytes = 0;
  int64_t rows = 0;
  std::vector<int32_t> splits;
  double count = 1;

  bool operator==(const Size& other) const {
    return std::tie(bytes, rows, splits, count) ==
           std::tie(other.bytes, other.rows, other.splits, other.count);
  }
  template <class Io>
  void fields(Io& io) {
    io(bytes, rows, splits, count);
  }
};

// A worker has started an exchange, or all workers of a host have, and tell those who sum it.
struct Offer {
  // As in Announce.
  struct Voice {
    double count = 1;
    int32_t weight = 1;

    template <class Io>
    void fields(Io& io) {
      io(count, weight);
    }
  };

  uint64_t digest = 0;  // Of the key, and of all that workers must agree on.
  // These are as in Verdict.
  int32_t op = 0, dtype = 0, priority = 0, root = 0;
  uint8_t scatters = 0;
  uint64_t total = 0, stream = 0, nonce = 0;
  Codec codec;
  Window window;
  std::string title;

  int32_t sole_server = -1;
  uint8_t is_for_each = 0;  // Every worker gets all offers, with their data, and sums them itself.
  Ranks group, parties;     // As in Key and Announce.
  std::vector<Size> sizes;  // Each member's, or one for all. Empty if none are needed.
  std::vector<Voice> voices;  // Those of the workers, in rank order.
  std::string data;           // A worker's, if it is small.
  uint64_t unasked = 0;       // How much of the server's share a host sends without a grant.
  double timeout = 0;
  std::vector<Holding> holdings;

  const Ranks& among() const { return parties.empty() ? group : parties; }
  template <class Io>
  void fields(Io& io) {
    io(digest, op, dtype, priority, root, scatters, total, stream, nonce, codec, window, title,
       sole_server, is_for_each, group, parties, sizes, voices, data, unasked, timeout, holdings);
  }
};

// The id of an offer is a hash of its key, with the first of these bits set. That of a verdict is
// its negotiator's rank, and below that a count from 1.
constexpr uint64_t kOffered = uint64_t{1} << 63, kOnHost = uint64_t{1} << 62;
constexpr int kCountBits = 42;

// The payload of kDispute and kRecall.
struct Recall {
  Ranks group;
  uint64_t id = 0;  // Of one offer, or 0 for all of the group's.

  template <class Io>
  void fields(Io& io) {
    io(group, id);
  }
};

// How far a worker has come in a round. It goes ahead of a barrier, a poll and a farewell.
struct Progress {
  Ranks group;
  std::vector<Key> next;  // For each name under which it has made offers.

  template <class Io>
  void fields(Io& io) {
    io(group, next);
  }
};

struct Member {
  int32_t rank = 0;
  uint64_t bytes = 0;
  int64_t rows = 0;
  int32_t weight = 1;
  double count = 1;
  std::vector<int32_t> splits = {};

  template <class Io>
  void fields(Io& io) {
    io(rank, bytes, rows, weight, count, splits);
  }
};

enum Ruling : uint8_t {
  kChunked,    // The servers take it from here.
  kAnswered,   // `data` is the result.
  kCancelled,  // A worker has ended the round.
  kGoDense,    // The rows would be more bytes than their table: announce that instead.
};

// What the servers do with the weights of the stream.
enum WeightsUse : uint8_t { kNoWeights, kSeed, kUpdate };

// The negotiator's answer, once every worker has announced the exchange or is absent.
struct Verdict {
  Key key;
  uint8_t ruling = kChunked;
  uint64_t id = 0;  // Of a chunked exchange.
  int32_t op = 0, dtype = 0, priority = 0, root = 0;
  uint64_t total = 0;  // The size of the result or, where each has its own, of them all.
  uint8_t scatters = 0;
  int32_t zeros = 0;  // How many workers are absent with KPS_AS_ZEROS.
  Window window;
  std::string title;  // Only for the timeline.
  std::vector<Member> members;
  std::string data;
  uint64_t stream = 0;
  Codec codec;  // The one that is in fact used.
  uint8_t weights_use = kNoWeights;
  uint64_t nonce = 0;  // Follows from the key alone, so it is the same in every run.
  std::vector<Holding> holdings;

  template <class Io>
  void fields(Io& io) {
    io(key, ruling, id, op, dtype, priority, root, total, scatters, zeros, window, title, members,
       data, stream, codec, weights_use, nonce, holdings);
  }
};

// What a task is doing. One task asks in a kSurvey, and each answers in a kAccount.
struct Account {
  enum Detail : uint8_t { kBrief, kFull, kLast };  // The last is given unasked, on a failure.

  int32_t asker = 0, task = 0;
  uint8_t detail = kBrief;
  std::string json;

  template <class Io>
  void fields(Io& io) {
    io(asker, task, detail, json);
  }
};

// The payload of kAbort.
struct Reason {
  int32_t kind = 0, culprit = -1;
  std::string message;

  template <class Io>
  void fields(Io& io) {
    io(kind, culprit, message);
  }
};

}  // namespace kps
