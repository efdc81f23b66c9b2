#pragma once

#include <map>
#include <unordered_map>

#include "exchange/messages.h"
#include "transport/transport.h"

namespace kps {

// The offers that a relay has from the workers of its host, or a server from the hosts. Those that
// disagree stay until they are withdrawn: the negotiator is told, and decides.
class Offers {
 public:
  using Set = std::map<int, Offer>;  // By rank, or by host.

  explicit Offers(Transport& transport) : transport_(transport) {}

  // Gives up the exchange's offers if the `expected` number have come and agree, and else none.
  Set add(uint64_t id, int from, Offer offer, size_t expected);
  void remove(uint64_t id, int from);

 private:
  struct Open {
    Set set;
    bool is_disputed = false;
  };

  Transport& transport_;
  std::unordered_map<uint64_t, Open> open_;
};

}  // namespace kps
