#include "flow/server.h"

#include <algorithm>
#include <utility>

#include "base/clock.h"
#include "flow/packing.h"

namespace kps {
namespace {

// So that a chunk whose zeros are left out is as large on the wire as any other.
uint64_t stretched(uint64_t size, double density) {
  return density * kMaxChunk <= size ? kMaxChunk : uint64_t(size / density) / 64 * 64;
}

}  // namespace

void Server::on_match(const std::shared_ptr<const Match>& match, const Offers::Set& offers) {
  const Range share = match->share_of(plan_, plan_.self);
  if (share.size() == 0) return;
  Job job{match, share, {}};
  for (const auto& [host, offer] : offers) job.unasked[host] = share.begin + offer.unasked;
  if (!is_all_to_all(match->op) || match->hosts.size() == 1) {
    if (match->weights_use == kUpdate) job.source = match->members[0].rank;
    jobs_[{match->priority, ++job_count_}] = std::move(job);
    return;
  }
  for (const Member& member : match->members) {
    job.source = member.rank;
    job.left = share;
    skip_others(job);
    if (job.left.size() > 0) jobs_[{match->priority, ++job_count_}] = job;
  }
}

void Server::skip_others(Job& job) {
  while (job.source >= 0 && job.left.size() > 0) {
    const Part& part = job.match->part_at(job.left.begin);
    if (part.is_from(job.source)) return;
    job.left.begin = std::min(part.range.end, job.left.end);
  }
}

void Server::on_offer(int relay, uint64_t id, Offer offer) {
  const int expected = plan_.hosts_of(offer.among());
  const Offers::Set all = offers_.add(id, plan_.tasks[relay].host, std::move(offer), expected);
  if (!all.empty()) on_match(std::make_shared<const Match>(plan_, id, all), all);
}

void Server::on_withdraw(int relay, uint64_t id) {
  const int host = plan_.tasks[relay].host;
  offers_.remove(id, host);
  for (auto chunk = unasked_.lower_bound({id, 0}); chunk != unasked_.lower_bound({id, ~0ull});) {
    chunk->second.erase(host);
    chunk = chunk->second.empty() ? unasked_.erase(chunk) : std::next(chunk);
  }
}

bool Server::can_grant() const {
  return !jobs_.empty() && !load_.fills_window(*jobs_.begin()->second.match);
}

int Server::idlest_lane() const {
  std::vector<int> chunks_on(plan_.lanes);
  for (const auto& entry : chunks_) ++chunks_on[entry.second.header.lane];
  return std::min_element(chunks_on.begin(), chunks_on.end()) - chunks_on.begin();
}

// A job with one source keeps only that one's link busy, so the sources get equal parts of the
// window. Otherwise it would fill with the slowest one's chunks, behind which its grants queue.
Server::Jobs::iterator Server::next_job() {
  const Job& first = jobs_.begin()->second;
  if (first.source < 0) return jobs_.begin();
  std::map<int, int> open;  // By source.
  for (const auto& entry : chunks_) ++open[entry.second.source];
  const auto turn = [&](const Jobs::value_type& entry) {
    const Job& job = entry.second;
    const bool is_update = first.match->weights_use == kUpdate;
    return std::tuple(!is_update && job.match != first.match, open[job.source],
                      is_update ? 0 : job.left.begin);
  };
  return std::min_element(jobs_.begin(), jobs_.end(),
                          [&](const auto& a, const auto& b) { return turn(a) < turn(b); });
}

Header Server::next_chunk(const Job& job) const {
  const Match& match = *job.match;
  Header header = Header().as(Type::kGrant);
  header.lane = idlest_lane();
  header.exchange = match.id;
  header.offset = job.left.begin;
  const auto comes_unasked = [&](const auto& host) { return header.offset < host.second; };
  const uint64_t done = header.offset - match.share_of(plan_, plan_.self).begin;
  const uint64_t size = std::any_of(job.unasked.begin(), job.unasked.end(), comes_unasked)
                            ? unasked_chunk_size(match, plan_.self, done)
                            : stretched(chunk_size(plan_, match, plan_.self), *job.density);
  const uint64_t end = std::min(job.left.end, match.part_at(header.offset).range.end);
  header.length = std::min(size, end - header.offset);
  return header;
}

void Server::grant() {
  // A chunk that stays within this task is done at once, so the window alone would not end this.
  for (int turn = 0; turn < kWindow && can_grant(); ++turn) {
    const auto next = next_job();
    Job& job = next->second;
    const Header header = next_chunk(job);
    const Place place(header.exchange, header.offset);
    job.left.begin += header.length;
    skip_others(job);
    if (job.since == 0) job.since = now();
    const bool last = job.left.size() == 0;
    Chunk& chunk =
        chunks_[place] = {job.match, header, {}, last ? job.since : 0, job.density, job.source};
    load_.add(*job.match, header);
    if (auto early = unasked_.extract(place)) chunk.by_host = std::move(early.mapped());

    std::vector<int> relays;
    const Range share = job.match->share_of(plan_, plan_.self);
    for (const Match::Host& host : job.match->hosts) {
      if (!job.match->concerns(host, share, header.offset)) continue;
      ++chunk.hosts;
      if (header.offset < job.unasked[host.number]) continue;
      relays.push_back(plan_.relay_for(plan_.self, host.number));
    }
    if (last) jobs_.erase(next);
    if (relays.empty()) sum_if_whole(place);
    for (int relay : relays) transport_.send(relay, header);
  }
}

Bytes Server::landing(const Header& header) {
  const auto chunk = chunks_.find({header.exchange, header.offset});
  if (chunk == chunks_.end() || header.packed)
    return transport_.block(std::min(header.payload, kMaxChunk));
  return transport_.block(chunk->second.match->codec.encoded_size(chunk->second.header.length));
}

void Server::on_push(int relay, const Header& header, Bytes data) {
  if (header.packed) {
    const Bytes packed =
        std::exchange(data, transport_.block(std::min<uint64_t>(header.length, kMaxChunk)));
    unpack(packed, data);
  }
  const Place place(header.exchange, header.offset);
  const auto chunk = chunks_.find(place);
  const bool is_due = chunk != chunks_.end();
  (is_due ? chunk->second.by_host : unasked_[place])[plan_.tasks[relay].host] = std::move(data);
  if (is_due) sum_if_whole(place);
}

void Server::sum_if_whole(Place place) {
  const Chunk& open = chunks_.at(place);
  if (open.by_host.size() < open.hosts) return;

  const Chunk chunk = std::move(chunks_.extract(place).mapped());
  const Match& match = *chunk.match;
  load_.remove(match, chunk.header);
  const int relay = plan_.relay_for(plan_.self, chunk.by_host.begin()->first);
  // An update is worked out in its result, which must then not be the worker's input.
  const bool needs_own =
      chunk.by_host.size() > 1 || relay != plan_.self || match.weights_use == kUpdate;
  const Bytes result = match.codec ? combine_encoded(chunk) : combine(chunk, needs_own);
  if (match.weights_use == kSeed) weights_.seed(match, chunk.header, result);
  if (match.weights_use == kUpdate) weights_.update(match, chunk.header, result);
  Header reply = chunk.header.as(Type::kResult);
  reply.age = now() - match.since;
  transport_.counters().bytes_served += reply.length;
  if (timeline_.on() && chunk.job_since > 0) {
    timeline_.note(kSumming, match.title, chunk.job_since, now(),
                   match.share_of(plan_, plan_.self).size());
  }
  const bool leaves_host = chunk.by_host.size() > 1 || !plan_.same_host(relay, plan_.self);
  const std::optional<Bytes> packed =
      leaves_host ? packed_form(match, result, transport_) : std::nullopt;
  *chunk.density = packed ? double(packed->size()) / result.size() : 1;
  for (const auto& [host, pushed] : chunk.by_host) {  // Any other host hears only that it is done.
    const bool is_wanted = match.is_for_host(plan_, host, reply.offset);
    reply.packed = is_wanted && packed;
    transport_.send(plan_.relay_for(plan_.self, host), reply,
                    is_wanted ? packed.value_or(result) : Bytes());
  }
}

Bytes Server::combine(const Chunk& chunk, bool needs_own) {
  const int own_host = plan_.is_worker(plan_.self) ? plan_.tasks[plan_.self].host : -1;
  std::vector<Bytes> inputs;
  Bytes result;
  for (const auto& [host, data] : chunk.by_host) {
    if (data.size() == 0) continue;
    inputs.push_back(data);
    // A tensor or a slot may be in other use before the result is written to every socket.
    if (host != own_host || !needs_own) result = data;
  }
  if (result.size() == 0) result = transport_.block(chunk.header.length);
  if (inputs.size() > 1) {
    reduce(chunk.match->across_hosts(), inputs, result);
  } else {
    result.copy_from(inputs.at(0));
  }
  return result;
}

Bytes Server::combine_encoded(const Chunk& chunk) {
  const Match& match = *chunk.match;
  const Header& header = chunk.header;
  const Bytes result = transport_.block(match.codec.encoded_size(header.length));
  if (match.codec.is_linear()) {
    std::vector<Bytes> inputs;
    Reduction how{KPS_FLOAT32, KPS_SUM, match.weight()};
    for (const Match::Host& host : match.hosts) {
      inputs.push_back(chunk.by_host.at(host.number));
      how.weights.push_back(host.weight * host.factor);
    }
    reduce(how, inputs, result);
    return result;
  }
  const Bytes sum = transport_.block(header.length);
  const Seed seed = match.seed(header.offset, plan_.task_count());
  for (const Match::Host& host : match.hosts) {
    const double factor = match.codec.has_feedback() ? 1 : host.factor;
    match.codec.decode(chunk.by_host.at(host.number).data(), host.weight * factor,
                       &host != &match.hosts[0], seed, sum);
  }
  match.codec.encode(sum, 1.0f / match.weight(), residuals_.of(match, plan_.self, header), seed,
                     result.data());
  return result;
}

}  // namespace kps
