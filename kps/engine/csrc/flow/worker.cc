#include "flow/worker.h"

#include <algorithm>
#include <utility>

#include "base/clock.h"
#include "flow/shared_work.h"

namespace kps {

void Worker::run(std::shared_ptr<Exchange> exchange, const std::shared_ptr<const Match>& match) {
  running_[match->id] = {std::move(exchange), match, match->total};
}

Bytes Worker::input(const Header& chunk) const {
  const Running& own = running(chunk);
  const Part& part = own.match->part_at(chunk.offset);
  if (!part.is_from(plan_.self)) return {};
  return own.exchange->input.slice(part.in + chunk.offset - part.range.begin, chunk.length);
}

Bytes Worker::output(const Header& chunk) const {
  const Running& own = running(chunk);
  const Part& part = own.match->part_at(chunk.offset);
  if (!part.is_for(plan_.self)) return {};
  return own.exchange->output.slice(part.out + chunk.offset - part.range.begin, chunk.length);
}

void Worker::on_delivered(const Header& chunk) {
  Running& own = running_.at(chunk.exchange);
  const Match& match = *own.match;
  const double time = now();
  double& since = own.exchange->since;
  if (match.id & kOffered && own.bytes_left == match.total) {  // Only now is the match known here.
    const double matched = std::max(since, time - chunk.age);
    if (timeline_.on()) timeline_.note(kWaiting, match.title, since, matched, match.total);
    since = matched;
  }
  if (match.sole_server < 0) {
    const double seconds = time - std::max(since, std::exchange(counted_until_, time));
    // In the bytes of a sum that would load the links as much.
    const uint64_t length =
        chunk.length / (is_all_to_all(match.op) ? 2 * plan_.worker_hosts : 1 + match.scatters);
    if (!chunk.packed)
      pace_.record(match.codec.encoded_size(length), seconds, transport_.round_trip());
    transport_.counters().chunked_bytes += length;
    transport_.counters().chunked_nanoseconds += seconds * 1e9;
  }
  own.bytes_left -= chunk.length;
  if (own.bytes_left > 0) return;
  if (timeline_.on()) timeline_.note(kExchanging, match.title, since, time, match.total);
  on_done_(chunk.exchange);
  running_.extract(chunk.exchange).mapped().exchange->finish(KPS_DONE);
}

void Worker::on_fetch(int relay, const Header& chunk, const Bytes& memory) {
  // The relay may not have heard yet that the offer is withdrawn.
  const Bytes own = running_.count(chunk.exchange) ? input(chunk) : Bytes();
  copy(transport_.team(), own, memory.slice(0, own.size()));
  transport_.counters().bytes_sent += own.size();
  transport_.send(relay, chunk.as(Type::kFilled));
}

void Worker::on_deliver(int relay, const Header& chunk, const Bytes& memory) {
  copy(transport_.team(), memory, output(chunk));
  transport_.counters().bytes_received += chunk.length;
  transport_.send(relay, chunk.as(Type::kTaken));
  on_delivered(chunk);
}

void Worker::on_copy(const Header& chunk, const Bytes& result) {
  output(chunk).copy_from(result);
  on_delivered(chunk);
}

std::vector<std::shared_ptr<Exchange>> Worker::pending() const {
  std::vector<std::shared_ptr<Exchange>> all;
  for (const auto& entry : running_) all.push_back(entry.second.exchange);
  std::sort(all.begin(), all.end(), [](auto& a, auto& b) { return a->since < b->since; });
  return all;
}

}  // namespace kps
