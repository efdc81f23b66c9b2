#include "flow/relay.h"

#include <utility>

#include "base/serial.h"
#include "flow/packing.h"

namespace kps {

void Relay::on_match(const std::shared_ptr<const Match>& match) {
  const int host = plan_.tasks[plan_.self].host;
  Job job{match, match->host_at(host), {}};
  job.is_matched = !(match->id & kOffered);
  for (int server : match->shares->servers) {
    if (!job.here || plan_.relay_for(server, host) != plan_.self) continue;
    const Range share = match->share_of(plan_, server);
    if (share.size() == 0) continue;
    job.servers.push_back(server);
    job.bytes_left += match->bytes_where(share, [&](const Part& part) {
      return match->concerns(*job.here, share, part.range.begin);
    });
  }
  if (job.bytes_left > 0) jobs_[match->id] = std::move(job);
}

void Relay::on_offer(int rank, uint64_t id, Offer offer) {
  const int host = plan_.tasks[plan_.self].host, expected = plan_.count_on(host, offer.among());
  longest_timeout_ = std::max(longest_timeout_, offer.timeout);
  Offers::Set all = offers_.add(id, rank, std::move(offer), expected);
  if (all.empty()) return;
  if (all.begin()->second.is_for_each) return sum_for_self(id, all);
  Offers::Set of_host;
  std::string data = std::move(all.begin()->second.data);
  Offer& joint = of_host[host] = all.begin()->second;
  all.begin()->second.data = std::move(data);
  for (auto other = std::next(all.begin()); other != all.end(); ++other) {
    joint.voices.push_back(other->second.voices.at(0));
    joint.window.widen(other->second.window);
  }
  const auto match = std::make_shared<const Match>(plan_, id, of_host);
  on_match(match);
  Job& job = jobs_.at(id);
  job.offers = std::move(all);
  for (int server : std::vector(job.servers)) offer_to(server, *match, joint);
}

// With the bits that a relay's sum for a server of this host would have.
void Relay::sum_for_self(uint64_t id, Offers::Set& all) {
  const Offer& first = all.begin()->second;
  std::vector<Member> members;
  std::vector<Bytes> inputs;
  for (auto& [rank, offer] : all) {
    members.emplace_back().count = offer.voices.at(0).count;
    if (offer.data.size() != first.total) throw Failure(KPS_INTERNAL, "An offer lacks its data.");
    inputs.emplace_back(offer.data.data(), offer.data.size());
  }
  Header whole;
  whole.exchange = id;
  whole.length = first.total;
  const int divisor = first.op == KPS_MEAN ? all.size() : 1;
  reduce({first.dtype, first.op, divisor, factors_of(members)}, inputs, worker_.output(whole));
  worker_.on_delivered(whole);
}

// What is sent unasked is bounded by a window, and the server's grants never wait for it. So it
// cannot deadlock when workers start in different orders.
void Relay::offer_to(int server, const Match& match, Offer offer) {
  Header header = Header().as(Type::kHostOffer);
  header.exchange = match.id;
  const Range share = match.share_of(plan_, server);
  const Match::Host& here = *match.host_at(plan_.tasks[plan_.self].host);
  std::vector<Header> chunks;
  Load load = loads_[server];
  const bool is_far = !plan_.same_host(server, plan_.self), all_fits = load.has_room_for_all(match);
  while (is_far && offer.unasked < share.size() &&
         !(all_fits ? load.is_at_most() : load.fills_window(match))) {
    Header chunk = header;
    chunk.lane = chunks.size() % plan_.lanes;
    chunk.offset = share.begin + offer.unasked;
    const uint64_t end = std::min(share.end, match.part_at(chunk.offset).range.end);
    chunk.length = std::min(unasked_chunk_size(match, server, offer.unasked), end - chunk.offset);
    offer.unasked += chunk.length;
    if (match.concerns(here, share, chunk.offset)) {
      load.add(match, chunks.emplace_back(chunk));
    } else {
      load.pass_over(match, chunk);
    }
  }
  transport_.send(server, header, encode(offer));
  for (const Header& chunk : chunks) on_grant(server, chunk);
}

void Relay::on_withdraw(int rank, uint64_t id) {
  offers_.remove(id, rank);
  const auto job = jobs_.extract(id);
  if (!job) return;
  for (auto entry = chunks_.lower_bound({id, 0}); entry != chunks_.lower_bound({id, ~0ull});) {
    Chunk& chunk = entry->second;
    const Match& match = *job.mapped().match;
    loads_[chunk.server].remove(match, chunk.header);
    if (!chunk.residuals.empty()) {
      std::copy(chunk.residuals.begin(), chunk.residuals.end(),
                residuals_.of(match, chunk.server, chunk.header));
    }
    chunk.job = nullptr;
    // A worker may still be writing to its slot.
    entry = chunk.awaited == 0 ? chunks_.erase(entry) : std::next(entry);
  }
  Header header = Header().as(Type::kHostWithdraw);
  header.exchange = id;
  for (int server : job.mapped().servers) {  // On every lane, so that it follows all pushes.
    for (header.lane = 0; header.lane < plan_.lanes; ++header.lane) transport_.send(server, header);
  }
}

// A target is asked even if it has nothing to send: its answer shows that it keeps up, which bounds
// the slots in use.
void Relay::on_grant(int server, const Header& header) {
  Job& job = jobs_.at(header.exchange);
  const Part& part = job.match->part_at(header.offset);
  const Range share = job.match->share_of(plan_, server);
  Chunk& chunk = chunks_[{header.exchange, header.offset}] = {server, header, &job, {}};
  std::copy_if(job.here->ranks.begin(), job.here->ranks.end(), std::back_inserter(chunk.ranks),
               [&](int rank) { return part.concerns(rank, share); });
  loads_[server].add(*job.match, header);
  for (int rank : chunk.ranks) {
    const bool sends = part.is_from(rank);
    if (rank == plan_.self) {
      if (sends) chunk.inputs.push_back(worker_.input(header));
      continue;
    }
    if (const auto offer = job.offers.find(rank);
        offer != job.offers.end() && offer->second.data.size() == header.length) {
      if (sends) chunk.inputs.emplace_back(offer->second.data.data(), header.length);
      continue;
    }
    if (sends) {
      chunk.slot = chunk.inputs.emplace_back(transport_.lendable(header.length));
      transport_.counters().bytes_received += header.length;
    }
    transport_.lend(rank, header.as(Type::kFetch), sends ? chunk.slot : Bytes());
    ++chunk.awaited;
  }
  if (chunk.awaited > 0) return;
  chunk.by_copy = !job.offers.empty();
  push(chunk);
}

void Relay::on_filled(const Header& header) {
  Chunk& chunk = chunk_of(header);
  if (--chunk.awaited > 0) return;
  chunk.job ? push(chunk) : void(chunks_.erase({header.exchange, header.offset}));
}

void Relay::push(Chunk& chunk) {
  const Match& match = *chunk.job->match;
  Bytes data;
  if (chunk.inputs.size() > 1) {
    if (chunk.slot.size() == 0) chunk.slot = transport_.block(chunk.header.length);
    reduce(match.within(*chunk.job->here), chunk.inputs, chunk.slot);
    data = chunk.slot;
  } else if (chunk.inputs.size() == 1) {
    data = chunk.inputs[0];
  }
  chunk.inputs.clear();
  if (match.codec) data = encoded(chunk, data);
  Header header = chunk.header.as(Type::kPush);
  if (!plan_.same_host(chunk.server, plan_.self)) {
    const std::optional<Bytes> packed = packed_form(match, data, transport_);
    header.packed = packed.has_value();
    if (packed) data = *packed;
  }
  transport_.send(chunk.server, header, std::move(data));
}

// A compressed chunk holds a mean, since a sum could overflow. The server weighs the hosts, unless
// there are residuals: those must be in units of the joined gradient, whatever later counts are.
Bytes Relay::encoded(Chunk& chunk, const Bytes& sum) {
  const Job& job = *chunk.job;
  const Match& match = *job.match;
  float* const residuals = residuals_.of(match, chunk.server, chunk.header);
  if (residuals && !job.is_matched) {
    chunk.residuals.assign(residuals, residuals + chunk.header.length / sizeof(float));
  }
  const Bytes result = transport_.block(match.codec.encoded_size(chunk.header.length));
  match.codec.encode(sum, (residuals ? job.here->factor : 1) / job.here->weight, residuals,
                     match.seed(chunk.header.offset, plan_.self), result.data());
  return result;
}

Bytes Relay::landing(const Header& header) {
  Chunk& chunk = chunk_of(header);
  if (header.packed) return transport_.block(std::min(header.payload, kMaxChunk));
  const Codec& codec = chunk.job->match->codec;
  return codec ? transport_.block(codec.encoded_size(chunk.header.length)) : place_of_result(chunk);
}

Bytes Relay::place_of_result(Chunk& chunk) {
  const bool is_alone = chunk.ranks.size() == 1 && chunk.ranks[0] == plan_.self;
  const Part& part = chunk.job->match->part_at(chunk.header.offset);
  if (is_alone || (part.target == plan_.self && part.second < 0))
    return worker_.output(chunk.header);
  if (chunk.slot.size() > 0) return chunk.slot;
  return chunk.slot = transport_.lendable(chunk.header.length);
}

void Relay::on_result(const Header& header, const Bytes& result) {
  Chunk& chunk = chunk_of(header);
  loads_[chunk.server].remove(*chunk.job->match, chunk.header);
  chunk.job->is_matched = true;
  chunk.header.age = header.age;
  chunk.header.packed = header.packed;
  const Match& match = *chunk.job->match;
  const Part& part = match.part_at(header.offset);
  const bool is_wanted = match.is_for_host(plan_, chunk.job->here->number, header.offset);
  const Bytes landed = is_wanted ? place_of_result(chunk) : Bytes();
  if (match.codec) {
    match.codec.decode(result.data(), match.op == KPS_SUM ? match.weight() : 1, false,
                       match.seed(header.offset, 0), landed);
  } else if (header.packed) {
    unpack(result, landed);
  } else {
    landed.copy_from(result);
  }
  bool is_member = false;
  for (int rank : chunk.ranks) {
    if (rank == plan_.self) {
      is_member = true;
    } else if (chunk.by_copy || !part.is_for(rank)) {
      transport_.send(rank, chunk.header.as(Type::kCopy), part.is_for(rank) ? landed : Bytes());
    } else {
      transport_.lend(rank, chunk.header.as(Type::kDeliver), landed);
      transport_.counters().bytes_sent += chunk.header.length;
      ++chunk.awaited;
    }
  }
  if (is_member) {
    worker_.output(chunk.header).copy_from(landed);
    worker_.on_delivered(chunk.header);
  }
  if (chunk.awaited == 0) retire(chunk);
}

void Relay::on_taken(const Header& header) {
  Chunk& chunk = chunk_of(header);
  if (--chunk.awaited == 0) retire(chunk);
}

void Relay::retire(const Chunk& chunk) {
  const Header header = chunk.header;
  if ((chunk.job->bytes_left -= header.length) == 0) jobs_.erase(header.exchange);
  chunks_.erase({header.exchange, header.offset});
}

}  // namespace kps
