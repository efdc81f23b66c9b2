#include "negotiation/negotiator.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "base/clock.h"
#include "base/json.h"
#include "base/serial.h"

namespace kps {
namespace {

std::vector<int> ranks_of(const Announcements& announcements) {
  std::vector<int> ranks;
  for (const auto& entry : announcements) ranks.push_back(entry.first);
  return ranks;
}

const std::vector<int32_t>& parties_of(const Announcements& announcements) {
  return announcements.begin()->second.parties;
}

Bytes borrow(const std::string& data) { return {const_cast<char*>(data.data()), data.size()}; }

constexpr char kSameBatches[] =
    "That call has a part for each worker, so all must make it. In fit, give them equally many "
    "batches.";

constexpr char kAllOwners[] =
    "With shard_state, each worker holds a part of the optimizer's state, so all must make every "
    "step, and all must save that state.";

constexpr char kSameLength[] =
    "If their data differs in length, pass kps.callbacks.BroadcastGlobalVariablesCallback to fit. "
    "In a loop of your own, use kps.Loop, or have all take as many steps as the one with the "
    "fewest.";

bool offers_agree(const Announcements& all) {
  const uint64_t digest = all.begin()->second.digest;
  const auto agrees = [&](const auto& entry) { return entry.second.digest == digest; };
  return digest != 0 && std::all_of(all.begin(), all.end(), agrees);
}

}  // namespace

bool Negotiator::is_past(int rank, const Key& key) const {
  const auto progress = progress_.find(rank);
  if (progress == progress_.end()) return false;
  const auto next = progress->second.find(key.name);
  return next != progress->second.end() && key < next->second;
}

// A worker announces what it has on offer before it tells of its progress. So an offer that it is
// past and has not announced is one that it has completed, and all others will.
bool Negotiator::has_completed(const Key& key) const {
  const auto waiting = waiting_.find(key);
  return std::any_of(progress_.begin(), progress_.end(), [&](const auto& entry) {
    return is_past(entry.first, key) &&
           (waiting == waiting_.end() || !waiting->second.by_rank.count(entry.first));
  });
}

// That worker is about to be absent, or to ask who is. From now on nothing may pass unseen.
void Negotiator::on_progress(int rank, const Progress& progress) {
  for (int other : members_) {
    if (progress_.empty() && other != rank)
      transport_.tell(other, Type::kRecall, encode(Recall{group_}));
  }
  std::map<std::string, Key>& next = progress_[rank];
  for (const Key& key : progress.next) next[key.name] = key;
  for (auto entry = waiting_.begin(); entry != waiting_.end();) {
    const bool over = entry->second.first().digest != 0 && has_completed(entry->first);
    entry = over ? waiting_.erase(entry) : std::next(entry);
  }
}

void Negotiator::add(Waiting& waiting, int rank, Announce announce) {
  if (waiting.by_rank.empty() || (announce.is_last_words() && rank == kNegotiator)) {
    waiting.since = waiting.warned = running_time();
  }
  waiting.by_rank.emplace(rank, std::move(announce));
  check_nobody_left(waiting);
}

void Negotiator::on_announce(int rank, Announce announce) {
  if (announce.op == KPS_BARRIER) {
    add(barrier_, rank, std::move(announce));
    try_all();
    if (!missing_from(barrier_).empty()) return;
    common_.has_weights &= !group_.empty();
    progress_.clear();
    return rule(std::exchange(barrier_, {}).by_rank, false);
  }
  if (announce.digest != 0 && has_completed(announce.key)) return;
  const bool alone = announce.update != 0;
  if (alone) common_.streams.note(rank, announce);
  const auto entry = waiting_.try_emplace(announce.key).first;
  add(entry->second, rank, std::move(announce));
  if (alone) return try_all();  // It may be what a worker that is ahead waits for.
  if (try_to_rule(entry->second)) return void(waiting_.erase(entry));
  const auto polls = [](const auto& other) { return other.second.first().is_poll(); };
  if (std::any_of(waiting_.begin(), waiting_.end(), polls)) try_all();
}

void Negotiator::try_all() {
  for (auto entry = waiting_.begin(); entry != waiting_.end();) {
    entry = try_to_rule(entry->second) ? waiting_.erase(entry) : std::next(entry);
  }
}

std::vector<int> Negotiator::missing_from(const Waiting& waiting) const {
  std::vector<int> missing;
  if (const std::vector<int32_t>& parties = parties_of(waiting.by_rank); !parties.empty()) {
    std::copy_if(parties.begin(), parties.end(), std::back_inserter(missing),
                 [&](int rank) { return !waiting.by_rank.count(rank); });
    return missing;
  }
  if (const auto& [own, announce] = *waiting.by_rank.begin(); announce.update != 0) {
    for (int rank : common_.streams.laggards(own, announce)) {
      if (!barrier_.by_rank.count(rank) && !common_.left.count(rank)) missing.push_back(rank);
    }
    return missing;
  }
  const auto cancels = [](const auto& entry) { return entry.second.argument == KPS_CANCEL; };
  const bool needs_owners = waiting.first().is_of_owners() &&
                            std::none_of(barrier_.by_rank.begin(), barrier_.by_rank.end(), cancels);
  for (int rank : members_) {
    const auto arrival = barrier_.by_rank.find(rank);
    const bool is_absent = arrival != barrier_.by_rank.end() &&
                           !(needs_owners && arrival->second.argument == KPS_AS_OWNER);
    if (waiting.by_rank.count(rank) || is_absent) continue;
    if (waiting.first().is_poll() &&
        (common_.left.count(rank) || waits_beside(rank, waiting.by_rank)))
      continue;
    missing.push_back(rank);
  }
  return missing;
}

// An exchange of another name may be another thread's, which says nothing of this one. Nor does an
// offer that was made before the poll.
bool Negotiator::waits_beside(int rank, const Announcements& poll) const {
  return std::any_of(waiting_.begin(), waiting_.end(), [&](const auto& other) {
    const std::string name = other.first.name.c_str();
    const Announce &theirs = other.second.first(), &own = poll.begin()->second;
    return other.second.by_rank.count(rank) && theirs.parties.empty() && !theirs.is_last_words() &&
           (name.empty() || name == own.key.name.c_str() || own.is_last_words() ||
            (theirs.is_of_owners() && !barrier_.by_rank.count(rank))) &&
           !is_past(poll.begin()->first, other.first);
  });
}

bool Negotiator::try_to_rule(const Waiting& waiting) {
  if (const size_t parties = parties_of(waiting.by_rank).size()) {
    if (waiting.by_rank.size() < parties) return false;
    if (offers_agree(waiting.by_rank)) return true;
    if (waiting.first().op == KPS_ALIKE) check_agreement(plan_, waiting.by_rank);
    rule(waiting.by_rank, false);
    return true;
  }
  const Announce& first = waiting.first();
  if (first.is_poll()) {
    if (first.is_last_words() && !waiting.by_rank.count(kNegotiator)) return false;
    const bool gives_up =
        first.is_last_words() && running_time() - waiting.since > plan_.stall_timeout;
    if (!gives_up && !missing_from(waiting).empty()) return false;
    rule(waiting.by_rank, false);
    return true;
  }
  const size_t heard = waiting.by_rank.size() + barrier_.by_rank.size();
  if ((first.update == 0 && heard < members_.size()) || !missing_from(waiting).empty())
    return false;
  if (waiting.by_rank.size() == members_.size() && offers_agree(waiting.by_rank)) {
    return true;  // The servers have all that they need.
  }
  check_agreement(plan_, waiting.by_rank);
  bool cancelled = false;
  std::optional<int> needed;
  for (const auto& [rank, arrival] : barrier_.by_rank) {
    if (waiting.by_rank.count(rank)) continue;
    cancelled |= arrival.argument == KPS_CANCEL;
    const bool is_root = first.op == KPS_BROADCAST && first.argument == rank;
    if (is_root || first.has_a_part_for_each() || first.is_of_owners() ||
        arrival.argument == KPS_FORBID)
      needed = rank;
  }
  if (needed && !cancelled) {
    throw Failure(KPS_MISMATCH,
                  text(plan_.names(ranks_of(waiting.by_rank)), " started ", describe(first),
                       ", but ", plan_.who(*needed), " did not: it is at ",
                       describe(barrier_.by_rank.at(*needed)), ".\n  ",
                       first.is_of_owners()          ? kAllOwners
                       : first.has_a_part_for_each() ? kSameBatches
                                                     : kSameCalls));
  }
  rule(waiting.by_rank, cancelled);
  // Workers at the barrier are not stalled for as long as the others make progress.
  common_.ruled = barrier_.since = barrier_.warned = running_time();
  return true;
}

void Negotiator::rule(const Announcements& all, bool cancelled) {
  const Announce& first = all.begin()->second;
  ++transport_.counters().negotiated;
  Verdict verdict;
  verdict.key = first.key;
  verdict.nonce = nonce_of(first.key);
  verdict.op = first.op;
  verdict.dtype = first.dtype;
  verdict.priority = first.priority;
  verdict.scatters = first.scatters();
  verdict.holdings = first.holdings;
  if (first.op == KPS_BROADCAST) {
    verdict.root = first.argument == KPS_FIRST_PRESENT ? all.begin()->first : first.argument;
  }
  if (plan_.tracing)
    verdict.title = first.key.name.c_str()[0] ? first.key.name.c_str() : first.title;
  bool has_data = true;
  for (const auto& [rank, announce] : all) {
    verdict.members.push_back(
        {rank, announce.bytes, announce.rows, announce.weight, announce.count, announce.splits});
    verdict.total =
        announce.bytes + (gathers(first.op) || is_all_to_all(first.op) ? verdict.total : 0);
    verdict.window.widen(announce.window);
    has_data &= announce.has_data;
  }
  for (const auto& [rank, arrival] : barrier_.by_rank) {
    verdict.zeros += arrival.argument == KPS_AS_ZEROS && first.parties.empty() && !all.count(rank);
  }
  for (int rank : members_) {
    if (first.is_poll() && !all.count(rank) && waits_beside(rank, all))
      verdict.members.push_back({rank});
  }
  if (!cancelled && first.stream != 0) choose_stream(verdict, all);
  if (cancelled) {
    verdict.ruling = kCancelled;
  } else if (first.op == KPS_ROWS && verdict.total > first.dense_bytes) {
    verdict.ruling = kGoDense;
  } else if (has_data) {
    verdict.ruling = kAnswered;
    verdict.data = answer(Match(plan_, verdict), all);
  } else {
    verdict.id = (plan_.stays_on_host(group_) ? kOnHost : 0) | uint64_t(plan_.self) << kCountBits |
                 ++common_.verdicts;
  }
  // Absent workers and ps tasks still serve, so they hear of every chunked exchange.
  const Bytes message = encode(verdict);
  for (int task = 0; task < plan_.task_count(); ++task) {
    const bool waits = all.count(task) && (task == kNegotiator || !first.is_last_words());
    const bool may_help = group_.empty() || !plan_.is_worker(task) ||
                          plan_.count_on(plan_.tasks[task].host, group_) > 0;
    if (waits || (verdict.ruling == kChunked && may_help))
      transport_.tell(task, Type::kMatch, message);
  }
}

void Negotiator::choose_stream(Verdict& verdict, const Announcements& all) {
  const Announce& first = all.begin()->second;
  verdict.stream = common_.streams.identify(all);
  if (first.op >= KPS_UPDATE) {
    verdict.weights_use = first.update != 0 ? kUpdate : kSeed;
    verdict.op = first.update != 0 ? KPS_SUM : KPS_MEAN;
    if (verdict.weights_use == kSeed) common_.streams.seed(all);
    common_.has_weights |= verdict.weights_use == kSeed;
    return;
  }
  // What is not finite travels as it is. So it reaches loss scaling, and never a residual.
  bool encodable = first.codec.saves(), between_hosts = false;
  for (const auto& [rank, announce] : all) {
    encodable &= announce.encodable;
    between_hosts |= !plan_.same_host(rank, all.begin()->first);
  }
  if (encodable && between_hosts) verdict.codec = first.codec;
}

// The same steps as relays and servers take, so that the bits do not depend on the route.
std::string Negotiator::answer(const Match& match, const Announcements& all) const {
  if (match.op == KPS_ALIKE) return all.begin()->second.data;
  if (!reduces(match.op)) {
    std::string joined;
    for (const Part& part : match.parts) {
      joined.append(all.at(part.source).data, part.in, part.range.size());
    }
    return joined;
  }

  std::vector<Bytes> of_hosts;
  for (const Match::Host& host : match.hosts) {
    std::vector<Bytes> inputs;
    for (int rank : host.ranks) inputs.push_back(borrow(all.at(rank).data));
    of_hosts.push_back(inputs.size() > 1 ? Bytes::allocate(match.total) : inputs[0]);
    if (inputs.size() > 1) reduce(match.within(host), inputs, of_hosts.back());
  }
  if (of_hosts.size() == 1) return std::string(of_hosts[0].view());
  std::string result(match.total, '\0');
  reduce(match.across_hosts(), of_hosts, borrow(result));
  return result;
}

void Negotiator::check_nobody_left(const Waiting& waiting) const {
  // No worker leaves before the parts of its exchanges are over.
  if (common_.left.empty() || waiting.by_rank.empty() || !parties_of(waiting.by_rank).empty())
    return;
  if (waiting.first().is_poll()) return;
  if (waiting.first().update != 0 && common_.held.size() == common_.left.size()) return;
  for (int gone : common_.left) {
    const bool is_member = plan_.place_in(group_, gone) >= 0;
    if (is_member ? is_past(gone, waiting.first().key)
                  : common_.held.count(gone) || !plan_.helps(gone, group_)) {
      continue;
    }
    throw Failure(KPS_PEER_LOST,
                  text(plan_.who(gone), " has finished and left the job, so ",
                       plan_.names(ranks_of(waiting.by_rank)), " cannot complete ",
                       describe(waiting.first()), ".\n  ",
                       waiting.first().is_of_owners() ? kAllOwners
                       : is_member                    ? text(kSameCalls, "\n  ", kSameLength)
                                                      : kSameGroups),
                  gone);
  }
}

void Negotiator::on_leave() {
  check_nobody_left(barrier_);
  for (const auto& entry : waiting_) check_nobody_left(entry.second);
  try_all();
}

double Negotiator::timeout_of(const Waiting& waiting) const {
  return waiting.first().timeout > 0 ? waiting.first().timeout : plan_.stall_timeout;
}

void Negotiator::check_stall(Waiting& waiting) {
  const double time = running_time();
  const bool expired = time - waiting.since > timeout_of(waiting);
  if (!expired && time - waiting.warned < warning_interval(plan_)) return;
  if (std::exchange(waiting.warned, time) == waiting.since && !expired) {
    transport_.tell(waiting.by_rank.begin()->first, Type::kStall);
  }
  const std::vector<int> missing = missing_from(waiting);
  std::string message =
      text(plan_.names(ranks_of(waiting.by_rank)), " waited ", std::round(time - waiting.since),
           " s in ", describe(waiting.first()), " for ", plan_.names(missing), ".");
  for (const auto& [key, other] : waiting_) {
    const auto found = other.by_rank.find(missing.at(0));
    if (found == other.by_rank.end()) continue;
    message +=
        text("\n  ", plan_.tasks[missing[0]].name, " is waiting in ", describe(found->second), ".");
    break;
  }
  if (expired) {
    throw Failure(KPS_DEADLINE,
                  text(message,
                       "\n  That process is alive. Check that it makes the same kps calls; if it "
                       "is only slow, raise ",
                       waiting.first().timeout > 0 ? "the timeout of its process group."
                                                   : "KPS_STALL_TIMEOUT."),
                  missing[0]);
  }
  for (const auto& entry : waiting.by_rank)
    transport_.tell(entry.first, Type::kWarning, Bytes::copy_of(message));
}

std::vector<std::string> Negotiator::waits() const {
  std::vector<const Waiting*> all;
  for (const auto& entry : waiting_) all.push_back(&entry.second);
  all.push_back(&barrier_);
  std::stable_sort(all.begin(), all.end(), [](auto* a, auto* b) { return a->since < b->since; });
  std::vector<std::string> waits;
  std::set<int> told;  // A worker's oldest wait says enough.
  for (const Waiting* waiting : all) {
    std::vector<int> ranks;
    const std::vector<int> missing =
        waiting->by_rank.empty() ? std::vector<int>() : missing_from(*waiting);
    for (const auto& entry : waiting->by_rank) {
      if (entry.second.is_last_words() && entry.first != kNegotiator) continue;
      if (!missing.empty() && told.insert(entry.first).second) ranks.push_back(entry.first);
    }
    if (ranks.empty()) continue;
    waits.push_back(text(R"({"ranks":)", listed(ranks), R"(,"missing":)", listed(missing),
                         R"(,"what":)", in_quotes(describe(waiting->first())), R"(,"seconds":)",
                         running_time() - waiting->since, "}"));
  }
  return waits;
}

// Returns whether they have all finished their scripts, and only wait in case they are needed.
bool Negotiator::check_owners(const Waiting& waiting) const {
  const auto is_old = [](const Waiting& each) { return running_time() - each.since > 2; };
  bool are_finished = true;
  for (const auto& [rank, announce] : waiting.by_rank) {
    are_finished &= announce.timeout > 0;
    if (announce.priority >= 0 || !is_old(waiting)) continue;
    for (const auto& [key, other] : waiting_) {
      if (!key.name.empty() || other.by_rank.count(rank) || !is_old(other)) continue;
      for (const auto& [blocked, theirs] : other.by_rank) {
        if (waiting.by_rank.count(blocked)) continue;
        throw Failure(KPS_MISMATCH, text(plan_.who(rank), " started ", announce.title, ", but ",
                                         plan_.who(blocked), " waits for it in ", describe(theirs),
                                         ".\n  ", kAllOwners));
      }
    }
  }
  return are_finished;
}

void Negotiator::tick() {
  // Only the oldest wait is reported: the buckets of one step all stall together.
  Waiting* oldest = nullptr;
  bool has_last_words = false;
  for (auto& [key, waiting] : waiting_) {
    if (waiting.first().is_last_words()) {
      has_last_words = true;
    } else if (running_time() - waiting.since > timeout_of(waiting) &&
               waiting.first().timeout > 0) {
      check_stall(waiting);
    } else if (waiting.first().is_of_owners() && check_owners(waiting)) {
      continue;
    } else if (!oldest || waiting.since < oldest->since) {
      oldest = &waiting;
    }
  }
  if (!oldest && !barrier_.by_rank.empty()) oldest = &barrier_;
  if (oldest) check_stall(*oldest);
  if (has_last_words) try_all();
}

}  // namespace kps
