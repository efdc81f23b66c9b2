#include "exchange/match.h"

#include <algorithm>
#include <cmath>

#include "base/failure.h"
#include "base/serial.h"

namespace kps {
namespace {

constexpr uint64_t kLeastSlice = 128 << 10, kMostSlices = 64;
// Less is not worth waking another thread, and less for each server makes chunks too small.
constexpr uint64_t kLeastForThread = 512 << 10, kLeastShareForThread = 64 << 10;

Verdict verdict_of(const Plan& plan, uint64_t id, const Offer& first) {
  Verdict verdict;
  verdict.id = id;
  verdict.key.group = first.group;
  verdict.op = first.op;
  verdict.dtype = first.dtype;
  verdict.priority = first.priority;
  verdict.root = first.root;
  verdict.scatters = first.scatters;
  verdict.total = first.total;
  verdict.stream = first.stream;
  verdict.nonce = first.nonce;
  verdict.codec = first.codec;
  verdict.title = first.title;
  verdict.holdings = first.holdings;
  const Ranks& ranks = plan.members_of(first.among());
  verdict.members.resize(ranks.size());
  for (size_t i = 0; i < verdict.members.size(); ++i) {
    Member& member = verdict.members[i];
    member.rank = ranks[i];
    member.bytes = first.total;
    if (first.sizes.empty()) continue;
    const Size& size = first.sizes.at(first.sizes.size() > 1 ? i : 0);
    member = {member.rank, size.bytes, size.rows, 1, size.count, size.splits};
  }
  return verdict;
}

Verdict verdict_of(const Plan& plan, uint64_t id, const std::map<int, Offer>& by_host) {
  Verdict verdict = verdict_of(plan, id, by_host.begin()->second);
  for (const auto& entry : by_host) verdict.window.widen(entry.second.window);
  std::vector<int> seen(plan.task_count());  // By host.
  for (Member& member : verdict.members) {
    const int host = plan.tasks.at(member.rank).host;
    if (const auto offer = by_host.find(host); offer != by_host.end()) {
      const Offer::Voice& voice = offer->second.voices.at(seen[host]++);
      member.count = voice.count;
      member.weight = voice.weight;
    }
  }
  return verdict;
}

void add(std::vector<Part>& parts, int source, int target, uint64_t size, uint64_t in,
         uint64_t out) {
  const uint64_t begin = parts.empty() ? 0 : parts.back().range.end;
  if (size > 0) parts.push_back({source, target, {begin, begin + size}, in, out});
}

uint64_t row_bytes(const Member& member) { return member.rows ? member.bytes / member.rows : 0; }

// By target, so that a part's server tends to be on its target's host. A target's sources take
// turns, each with a slice, or several servers would wait for one link while others are idle.
std::vector<Part> all_to_all(const std::vector<Member>& members, uint64_t most_slices) {
  std::vector<Part> parts;
  const int count = members.size();
  std::vector<uint64_t> sent(count), starts(count + 1);
  for (int target = 0; target < count; ++target) {
    for (int source = 0; source < count; ++source) {
      const Member& member = members[source];
      starts[source + 1] = starts[source] + member.splits.at(target) * row_bytes(member);
    }
    const int slices = std::clamp<uint64_t>(starts[count] / count / kLeastSlice, 1, most_slices);
    for (int turn = 0; turn < slices * count; ++turn) {
      const int source = (target + turn) % count, slice = turn / count;
      const uint64_t size = starts[source + 1] - starts[source];
      const uint64_t begin = size * slice / slices, end = size * (slice + 1) / slices;
      add(parts, members[source].rank, members[target].rank, end - begin, sent[source],
          starts[source] + begin);
      sent[source] += end - begin;
    }
  }
  return parts;
}

// The owner itself, or else a worker of its host. Its bytes then cross no link that they need not.
int server_for(const Plan& plan, int owner) {
  if (plan.shares->of(owner) > 0) return owner;
  std::vector<int> near;
  for (int rank : plan.workers_beside(owner)) {
    if (plan.shares->of(rank) > 0) near.push_back(rank);
  }
  return near.empty() ? -1 : near[owner % near.size()];
}

// By server. Their places in a worker's own tensors are those of this task.
std::vector<Part> by_owner(const Plan& plan, const Verdict& verdict) {
  std::vector<Part> parts;
  uint64_t whole = 0, own = 0;
  for (const Holding& each : verdict.holdings) {
    parts.push_back(verdict.op == KPS_BROADCAST
                        ? Part{each.owner, -1, {0, each.bytes}, own, whole}
                        : Part{-1, each.owner, {0, each.bytes}, whole, own, each.second});
    whole += each.bytes;
    own += each.is_held_by(plan.self) ? each.bytes : 0;
  }
  const auto server = [&](const Part& part) {
    return server_for(plan, std::max(part.source, part.target));
  };
  std::stable_sort(parts.begin(), parts.end(),
                   [&](const Part& a, const Part& b) { return server(a) < server(b); });
  uint64_t end = 0;
  for (Part& part : parts) {
    part.range = {end, end + part.range.size()};
    end = part.range.end;
  }
  return parts;
}

// The job's own where ps hosts do all the summing, since workers then have no links to each other.
std::shared_ptr<const Shares> shares_by_owner(const Plan& plan, const Verdict& verdict) {
  std::vector<double> by_task(plan.task_count());
  for (const Holding& each : verdict.holdings) {
    const int server = server_for(plan, each.owner);
    if (server < 0) return plan.shares;
    by_task[server] += each.bytes;
  }
  return std::make_shared<const Shares>(by_task);
}

}  // namespace

uint64_t nonce_of(const Key& key) { return siphash({}, encode(key).view()); }

std::vector<Part> parts_of(const Plan& plan, const Verdict& verdict) {
  const std::vector<Member>& members = verdict.members;
  if (verdict.total == 0 || verdict.ruling == kCancelled) return {};
  if (!verdict.holdings.empty()) return by_owner(plan, verdict);
  if (is_all_to_all(verdict.op))
    return all_to_all(members, plan.hosts_of(verdict.key.group) > 1 ? kMostSlices : 1);
  if (!gathers(verdict.op) && !verdict.scatters) {
    return {{verdict.op == KPS_BROADCAST ? verdict.root : -1, -1, {0, verdict.total}, 0, 0}};
  }
  std::vector<Part> parts;
  for (const Member& member : members) {
    const uint64_t begin = parts.empty() ? 0 : parts.back().range.end;
    if (verdict.scatters) {
      const uint64_t rows = (member.rows + (&members.back() - &member)) / members.size();
      add(parts, -1, member.rank, rows * row_bytes(member), begin, begin);
    } else {
      add(parts, member.rank, -1, member.bytes, 0, begin);
    }
  }
  return parts;
}

std::vector<double> factors_of(const std::vector<Member>& members) {
  double total = 0;
  bool equal = true;
  for (const Member& member : members) {
    total += member.count;
    equal &= member.count == members[0].count;
  }
  std::vector<double> factors;
  for (const Member& member : members) {
    const double all = members.size();
    factors.push_back(std::isinf(member.count) ? all : equal ? 1 : member.count * all / total);
  }
  return factors;
}

Match::Match(const Plan& plan, Verdict verdict) : Verdict(std::move(verdict)) {
  lay_out(plan);
  const std::vector<double> overall = factors_of(members);
  std::map<int, std::vector<size_t>> by_host;
  for (size_t i = 0; i < members.size(); ++i) {
    by_host[plan.tasks.at(members[i].rank).host].push_back(i);
  }
  for (const auto& [number, places] : by_host) {
    Host& host = hosts.emplace_back();
    host.number = number;
    std::vector<Member> here;
    double sum = 0;
    for (size_t i : places) {
      here.push_back(members[i]);
      host.ranks.push_back(members[i].rank);
      host.weight += members[i].weight;
      sum += overall[i];
    }
    host.factors = factors_of(here);
    if (by_host.size() == 1) break;
    host.factor = sum / here.size();
    for (size_t i = 0; i < here.size(); ++i) {
      if (!std::isinf(here[i].count)) continue;
      host.factors[i] = 1;
      host.factor = members.size();
    }
  }
}

Match::Match(const Plan& plan, uint64_t id, const std::map<int, Offer>& by_host)
    : Match(plan, verdict_of(plan, id, by_host)) {
  sole_server = by_host.begin()->second.sole_server;
}

Match::Match(const Plan& plan, uint64_t id, const Offer& own)
    : Verdict(verdict_of(plan, id, own)),
      sole_server(own.sole_server),
      is_for_each(own.is_for_each) {
  lay_out(plan);
}

// What is kept for a stream stays on its threads.
void Match::lay_out(const Plan& plan) {
  parts = parts_of(plan, *this);
  shares = holdings.empty() ? plan.shares_of(key.group) : shares_by_owner(plan, *this);
  const uint64_t least = std::max(kLeastForThread, kLeastShareForThread * shares->servers.size());
  if (total >= least) {
    threads = std::min<uint64_t>(plan.threads, total / least);
    first_thread_ = (stream != 0 ? stream : nonce) % plan.threads;
  }
  // A chunk of an all-to-all keeps only two hosts busy.
  const int factor = is_all_to_all(op) ? 2 * plan.hosts_of(key.group) : 1;
  window = {window.stripe * factor / threads, window.ahead * factor / threads};
}

// A codec's blocks begin where the whole share does, so its bits do not depend on the threads.
Range Match::share_of(const Plan& plan, int server) const {
  if (sole_server >= 0) return {0, server == sole_server ? total : 0};
  const Range whole = shares->range_of(server, total);
  const auto cut = [&](int place) {
    const uint64_t blocks = whole.size() * place / threads / kCodecBlockBytes;
    return place >= threads ? whole.end : whole.begin + blocks * kCodecBlockBytes;
  };
  const int place = place_of(plan, plan.thread);
  return {cut(place), cut(place + 1)};
}

bool Match::concerns(const Host& host, Range share, uint64_t offset) const {
  const Part& part = part_at(offset);
  const auto concerns = [&](int rank) { return part.concerns(rank, share); };
  return std::any_of(host.ranks.begin(), host.ranks.end(), concerns);
}

const Match::Host* Match::host_at(int number) const {
  for (const Host& host : hosts) {
    if (host.number == number) return &host;
  }
  return nullptr;
}

const Part& Match::part_at(uint64_t offset) const {
  const auto is_before = [&](const Part& part) { return part.range.end <= offset; };
  const auto found = std::partition_point(parts.begin(), parts.end(), is_before);
  if (found == parts.end()) throw Failure(KPS_INTERNAL, "A chunk lies outside its exchange.");
  return *found;
}

bool Match::is_for_host(const Plan& plan, int host, uint64_t offset) const {
  const Part& part = part_at(offset);
  const auto is_there = [&](int rank) { return rank >= 0 && plan.tasks.at(rank).host == host; };
  return part.target < 0 || is_there(part.target) || is_there(part.second);
}

// A host sends a mean of 16-bit floats where their sum might overflow, and the server weighs it.
Reduction Match::within(const Host& host) const {
  const bool divides = op == KPS_MEAN && (hosts.size() == 1 || is_half(dtype));
  return {dtype, op, divides ? int(host.ranks.size()) : 1, host.factors};
}

int Match::weight() const {
  int sum = 0;
  for (const Host& host : hosts) sum += host.weight;
  return sum;
}

Reduction Match::across_hosts() const {
  Reduction how{dtype, op};
  if (op != KPS_MEAN) return how;
  how.divisor = weight();
  for (const Host& host : hosts) {
    how.weights.push_back(host.factor * (is_half(dtype) ? host.weight : 1));
  }
  return how;
}

}  // namespace kps
