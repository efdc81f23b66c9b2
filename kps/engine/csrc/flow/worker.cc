#include "flow/worker.h"

#include <algorithm>
#include <utility>

#include "base/clock.h"

namespace kps {

void Worker::run(const std::shared_ptr<const Match>& match, Tensors tensors) {
  uint64_t bytes = 0;
  for (int server : match->shares->servers) {
    const Range share = match->share_of(plan_, server);
    bytes += match->bytes_where(share,
                                [&](const Part& part) { return part.concerns(plan_.self, share); });
  }
  if (bytes == 0) return on_done_(match->id);
  running_[match->id] = {std::move(tensors), match, bytes, bytes};
}

Bytes Worker::input(const Header& chunk) const {
  const Running& own = running(chunk);
  const Part& part = own.match->part_at(chunk.offset);
  if (!part.is_from(plan_.self)) return {};
  return own.input.slice(part.in + chunk.offset - part.range.begin, chunk.length);
}

Bytes Worker::output(const Header& chunk) const {
  const Running& own = running(chunk);
  const Part& part = own.match->part_at(chunk.offset);
  if (!part.is_for(plan_.self)) return {};
  return own.output.slice(part.out + chunk.offset - part.range.begin, chunk.length);
}

void Worker::on_delivered(const Header& chunk) {
  Running& own = running_.at(chunk.exchange);
  const Match& match = *own.match;
  const double time = now();
  if (match.id & kOffered && own.bytes_left == own.bytes) {  // Only now is the match known here.
    const double matched = std::max(own.since, time - chunk.age);
    if (timeline_.on() && match.ends_on(plan_)) {
      timeline_.note(kWaiting, match.title, own.since, matched, match.total);
    }
    own.since = matched;
  }
  if (match.sole_server < 0) measure(own, chunk, time);
  if ((own.bytes_left -= chunk.length) > 0) return;
  if (timeline_.on()) timeline_.note(kExchanging, match.title, own.since, time, own.bytes);
  running_.erase(chunk.exchange);
  on_done_(chunk.exchange);
}

// In the bytes of a sum that would load the links as much.
void Worker::measure(const Running& own, const Header& chunk, double time) {
  const Match& match = *own.match;
  const double seconds = time - std::max(own.since, std::exchange(counted_until_, time));
  uint64_t length = chunk.length / (match.scatters || !match.holdings.empty() ? 2 : 1);
  if (is_all_to_all(match.op)) {
    length = double(length) * match.total / match.threads / own.bytes /
             (2 * plan_.hosts_of(match.key.group));
  }
  if (!chunk.packed) {
    pace_.record(match.codec.encoded_size(length) * match.threads, seconds,
                 transport_.round_trip());
  }
  if (match.id & kOnHost) return;  // The counters tell of the links between hosts.
  transport_.counters().chunked_bytes += length;
  transport_.counters().chunked_nanoseconds += seconds * 1e9 / match.threads;
}

void Worker::on_fetch(int relay, const Header& chunk, const Bytes& memory) {
  // The relay may not have heard yet that the offer is withdrawn.
  const Bytes own = running_.count(chunk.exchange) ? input(chunk) : Bytes();
  memory.slice(0, own.size()).copy_from(own);
  transport_.counters().bytes_sent += own.size();
  transport_.send(relay, chunk.as(Type::kFilled));
}

void Worker::on_deliver(int relay, const Header& chunk, const Bytes& memory) {
  output(chunk).copy_from(memory);
  transport_.counters().bytes_received += chunk.length;
  transport_.send(relay, chunk.as(Type::kTaken));
  on_delivered(chunk);
}

void Worker::on_copy(const Header& chunk, const Bytes& result) {
  output(chunk).copy_from(result);
  on_delivered(chunk);
}

}  // namespace kps
