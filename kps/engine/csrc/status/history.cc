#include "status/history.h"

#include <set>

#include "base/json.h"
#include "exchange/match.h"
#include "negotiation/agreement.h"

namespace kps {

constexpr uint64_t kBefore = 4, kAfter = 4;

void History::note(const Announce& announce) {
  if (!announce.among().empty() || announce.is_poll()) return;  // Not all workers make those.
  Entry& entry = entries_[count_++ % kKept];
  entry.key = announce.key;
  entry.title = announce.title;
  entry.op = announce.op;
  entry.tensors = announce.tensors.size();
  entry.bytes = announce.bytes;
  entry.tensors ? void(entry.first_form = announce.tensors[0].form) : entry.first_form.clear();
}

std::string History::around(const std::vector<std::shared_ptr<Exchange>>& pending) const {
  std::set<Key> open;
  for (const auto& exchange : pending) {
    Key key = exchange->announce.key;
    key.name = key.name.substr(0, key.name.find(std::string("\0dense", 6)));
    open.insert(key);
  }
  const uint64_t oldest = count_ - std::min(count_, kKept);
  uint64_t middle = oldest;
  while (middle < count_ && !open.count(entries_[middle % kKept].key)) ++middle;

  std::vector<std::string> items;
  const uint64_t end = std::min(middle + kAfter, count_);
  for (uint64_t i = middle - std::min(middle - oldest, kBefore); i < end; ++i) {
    const Entry& entry = entries_[i % kKept];
    Announce announce;
    announce.key = entry.key;
    announce.title = entry.title;
    announce.op = entry.op;
    std::string form = entry.op == KPS_BARRIER ? "" : entry.first_form;
    if (entry.tensors > 1) {
      form = text(entry.tensors, " tensors",
                  gathers(entry.op) ? "" : text(", ", entry.bytes, " bytes in all"));
    }
    items.push_back(text(R"({"round":)", entry.key.round, R"(,"name":)", in_quotes(entry.key.name),
                         R"(,"count":)", entry.key.count, R"(,"what":)",
                         in_quotes(describe(announce)), R"(,"form":)", in_quotes(form),
                         R"(,"done":)", open.count(entry.key) ? "false" : "true", "}"));
  }
  return listed(items);
}

}  // namespace kps
