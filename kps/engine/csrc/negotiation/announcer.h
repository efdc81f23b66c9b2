#pragma once

#include <map>
#include <memory>
#include <unordered_map>

#include "exchange/exchange.h"
#include "exchange/match.h"
#include "exchange/timeline.h"
#include "transport/transport.h"

namespace kps {

// A worker's side of one group's negotiation: it names and announces its exchanges, and follows
// verdicts.
class Announcer {
 public:
  Announcer(const Plan& plan, Transport& transport, Timeline& timeline)
      : plan_(plan), transport_(transport), timeline_(timeline) {}

  // Gives it its key. Returns false if it is over already.
  bool name(Exchange& exchange);
  void announce(const std::shared_ptr<Exchange>& exchange);
  // One that was on offer, and whose verdict has come.
  void adopt(std::shared_ptr<Exchange> exchange);
  // Null if this worker has announced no such exchange.
  const Announce* announced(const Key& key) const;
  // Returns this worker's exchange if its data is now to flow in chunks, and else null.
  std::shared_ptr<Exchange> on_match(const Match& match);

  // Those that have no verdict yet.
  std::vector<std::shared_ptr<Exchange>> pending() const;
  bool idle() const { return announced_.empty(); }
  void give_up() { announced_.clear(); }

 private:
  const Plan& plan_;
  Transport& transport_;
  Timeline& timeline_;
  uint32_t round_ = 0;
  std::unordered_map<std::string, uint64_t> counts_;
  // For each stream whose weights the servers have in this round and in the last: its updates.
  std::map<int64_t, int64_t> updates_, earlier_updates_;
  uint64_t lone_count_ = 0;
  std::map<Key, std::shared_ptr<Exchange>> announced_;
  uint64_t small_bytes_ = 0;  // Sent along with announcements that have no verdict yet.
};

}  // namespace kps
