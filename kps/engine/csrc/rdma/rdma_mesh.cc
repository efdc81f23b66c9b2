#include "rdma/rdma_mesh.h"

#include <sched.h>

#include <algorithm>

#include "base/clock.h"
#include "base/serial.h"

namespace kps {
namespace {

// A payload up to this size goes with its header, which is quicker than reading it afterwards.
constexpr uint64_t kMostInline = 8 << 10;
constexpr size_t kMostReads = 64;
// Providers do not wake a sleeper for everything, such as a connection that has been made.
constexpr double kNapSeconds = 1e-3;
// Reads also fail when their peer dies or freezes. Its link gets this long to tell that first.
constexpr double kLinkFirstSeconds = 1;

// The payload of a kParcel, whose own header has its id, its offset in the frame and its length.
struct Parcel {
  Header frame;
  uint64_t from;  // In the sender's registered memory.
};

// Larger than any packet, and nowhere alike.
const std::string& trial_text() {
  static const std::string& made = *[] {
    auto* const numbers = new std::string;
    while (numbers->size() < 4 * kMostInline) *numbers += std::to_string(numbers->size());
    return numbers;
  }();
  return made;
}

}  // namespace

bool RdmaMesh::is_far(const Link& link) const {
  return link.up && link.lane != kControl && !plan_.same_host(plan_.self, link.peer);
}

bool RdmaMesh::is_busy() const {
  return !is_retired_ && !is_closing() &&
         !(uncollected_.empty() && unstarted_.empty() && started_.empty());
}

bool RdmaMesh::is_registered(const Bytes& bytes) const {
  return uintptr_t(bytes.data()) - uintptr_t(memory_.data()) < memory_.size() &&
         bytes.piece_at(0).size == bytes.size();
}

Bytes RdmaMesh::block(uint64_t size) {
  std::optional<Bytes> taken = size > kMostInline ? blocks_.take(size) : std::nullopt;
  return taken ? *std::move(taken) : Mesh::block(size);
}

// Not before there are links, so that the other tasks hear why if it fails.
void RdmaMesh::open(Link& link) try {
  endpoint_.emplace(link.active() ? own_ip(link.channel().fd()) : "", memory_);
} catch (const Failure& failure) {
  throw Failure(failure.kind, text("On ", plan_.who(plan_.self), ", ", failure.message),
                plan_.self);
}

void RdmaMesh::greet(Link& link) {
  if (!endpoint_) open(link);
  if (std::exchange(peers_[link.peer].link, &link)) return;
  trials_left_ += 2;
  link.send(links_.header_of(Type::kAccess), encode(endpoint_->access()));
}

void RdmaMesh::send(int peer, Header header, Bytes payload) {
  Peer& to = peers_[peer];
  if (!to.link || !to.link->active() || (to.departures == 0 && payload.size() <= kMostInline)) {
    return Mesh::send(peer, header, std::move(payload));
  }
  header.generation = plan_.generation;
  header.payload = payload.size();
  departures_.push_back({peer, header, std::move(payload)});
  ++to.departures;
  send_parcels();
}

void RdmaMesh::let_go_of(uint64_t exchange) {
  Mesh::let_go_of(exchange);
  for (Departure& departure : departures_) {
    if (departure.header.exchange != exchange) continue;
    const Bytes lent = std::exchange(departure.payload, Bytes::allocate(departure.payload.size()));
    departure.payload.copy_from(lent);
  }
}

void RdmaMesh::send_parcels() {
  for (; !departures_.empty(); departures_.pop_front()) {
    Departure& next = departures_.front();
    if (next.payload.size() <= kMostInline) {
      peers_[next.peer].link->send(next.header, next.payload);
    } else {
      while (next.parcelled < next.payload.size()) {
        if (!send_parcel(next)) return;
      }
    }
    --peers_[next.peer].departures;
  }
}

bool RdmaMesh::send_parcel(Departure& departure) {
  Header header = links_.header_of(Type::kParcel);
  header.offset = departure.parcelled;
  header.length = std::min(kMaxChunk, departure.payload.size() - header.offset);
  Bytes data = departure.payload.slice(header.offset, header.length);
  if (!is_registered(data)) {
    const std::optional<Bytes> copy = outgoing_.take(data.size());
    if (!copy) return false;
    copy->copy_from(data);
    data = *copy;
  }
  header.exchange = ++last_id_;
  const Parcel parcel{departure.header, uint64_t(data.data() - memory_.data())};
  Link& link = *peers_[departure.peer].link;
  link.send(header, Bytes::copy_of({reinterpret_cast<const char*>(&parcel), sizeof parcel}));
  uncollected_[{departure.peer, header.exchange}] = std::move(data);
  departure.parcelled += header.length;
  counters_.bytes_sent += header.length;
  return true;
}

void RdmaMesh::on_frame(Connection& from, const Header& header, Bytes payload) {
  Link& link = static_cast<Link&>(from);
  if (!is_far(link) || is_closing()) return Mesh::on_frame(link, header, std::move(payload));
  Peer& peer = peers_[link.peer];
  switch (header.type) {
    case Type::kAccess: return on_access(link, payload);
    case Type::kParcel: return on_parcel(link, header, payload);
    case Type::kCollected: return on_collected(link.peer, header.exchange);
    case Type::kBye: forget_departures_to(link.peer); [[fallthrough]];
    case Type::kHeartbeat: return Mesh::on_frame(link, header, std::move(payload));
    default:
      if (peer.arrivals.empty()) return Mesh::on_frame(link, header, std::move(payload));
      peer.arrivals.push_back({header, std::move(payload), 0});
  }
}

void RdmaMesh::on_access(Link& link, const Bytes& payload) {
  greet(link);
  try {
    peers_[link.peer].remote = endpoint_->meet(decode<Endpoint::Access>(payload));
  } catch (const std::runtime_error& error) {
    return note_fault(link.peer, error.what());
  }
  send(link.peer, links_.header_of(Type::kHeartbeat), Bytes::copy_of(trial_text()));
}

void RdmaMesh::on_parcel(Link& link, const Header& header, const Bytes& payload) {
  Peer& peer = peers_[link.peer];
  if (!peer.fault.empty()) return;
  if (!peer.remote || payload.size() != sizeof(Parcel)) return note_fault(link.peer, "bad parcel");
  Parcel parcel;
  std::memcpy(&parcel, payload.data(), sizeof parcel);
  if (header.offset == 0) {
    Bytes place = landing(link, parcel.frame);
    if (place.size() != parcel.frame.payload) return note_fault(link.peer, "bad parcel");
    peer.arrivals.push_back({parcel.frame, std::move(place), parcel.frame.payload});
  }
  Arrival& arrival = peer.arrivals.at(peer.arrivals.size() - 1);
  const Bytes place = arrival.payload.slice(header.offset, header.length);
  unstarted_.push_back({{}, link.peer, header.exchange, parcel.from, &arrival, place, {}});
}

void RdmaMesh::on_collected(int peer, uint64_t id) {
  uncollected_.erase({peer, id});
  if (!std::exchange(peers_[peer].has_been_read, true)) --trials_left_;
  send_parcels();
}

// Only after a goodbye. A peer whose link has merely broken may still be reading.
void RdmaMesh::forget_departures_to(int peer) {
  uncollected_.erase(uncollected_.lower_bound({peer, 0}), uncollected_.lower_bound({peer + 1, 0}));
  const auto is_for_it = [&](const Departure& each) { return each.peer == peer; };
  departures_.erase(std::remove_if(departures_.begin(), departures_.end(), is_for_it),
                    departures_.end());
  peers_[peer].departures = 0;
  send_parcels();
}

void RdmaMesh::start_reads() {
  for (auto next = unstarted_.begin(); next != unstarted_.end() && started_.size() < kMostReads;) {
    const auto read = next++;
    if (read->buffer.size() == 0) {
      const auto buffer =
          is_registered(read->place) ? read->place : incoming_.take(read->place.size());
      if (!buffer) return;
      read->buffer = *buffer;
      read->since = running_time();
    }
    try {
      if (endpoint_->read(read->buffer, *peers_[read->peer].remote, read->from, &*read)) {
        started_.splice(started_.end(), unstarted_, read);
      }
    } catch (const std::runtime_error& error) {
      note_fault(read->peer, error.what());
      unstarted_.erase(read);
    }
  }
}

bool RdmaMesh::finish_reads() {
  bool any = false;
  while (const std::optional<Endpoint::Completion> done = endpoint_->next_completion()) {
    const auto is_it = [&](const ofi::Context& each) { return &each == done->context; };
    const auto read = std::find_if(started_.begin(), started_.end(), is_it);
    if (read == started_.end()) continue;  // A provider also reports on buffers of its own.
    any = true;
    Peer& peer = peers_[read->peer];
    if (done->error.empty()) {
      read->place.copy_from(read->buffer);
      read->arrival->missing -= read->place.size();
      counters_.bytes_received += read->place.size();
      Header collected = links_.header_of(Type::kCollected);
      collected.exchange = read->id;
      peer.link->send(collected);
      peer.answered = running_time();
    } else {
      note_fault(read->peer, done->error);
    }
    started_.erase(read);
    start_reads();  // So that the card works while this thread sums.
    deliver(peer);
  }
  return any;
}

void RdmaMesh::deliver(Peer& peer) {
  while (!peer.arrivals.empty() && peer.arrivals.front().missing == 0 && peer.link->active()) {
    Arrival whole = std::move(peer.arrivals.front());
    peer.arrivals.pop_front();
    if (whole.header.type != Type::kHeartbeat) {
      Mesh::on_frame(*peer.link, whole.header, std::move(whole.payload));
    } else if (whole.payload.view() == trial_text()) {
      --trials_left_;
    } else {
      note_fault(peer.link->peer, "the bytes that came were wrong");
    }
  }
}

void RdmaMesh::note_fault(int number, const std::string& why) {
  Peer& peer = peers_[number];
  if (!peer.fault.empty()) return;
  peer.fault = why;
  peer.faulted = running_time();
}

bool RdmaMesh::poll(double seconds) {
  const bool was_busy = is_busy();
  if (endpoint_ && endpoint_->wake_up() && std::exchange(is_watching_, was_busy) != was_busy) {
    was_busy ? poller_.watch(endpoint_->wake_up(), this) : poller_.forget(endpoint_->wake_up());
  }
  if (was_busy && seconds > 0) {
    seconds = endpoint_->may_sleep() ? std::min(seconds, kNapSeconds) : 0;
    if (!endpoint_->wake_up()) sched_yield();
  }
  const bool happened = Mesh::poll(seconds);
  if (!has_greeted_ && !is_retired_ && Mesh::connected()) {
    for (const auto& link : links_.all()) {
      if (is_far(*link)) greet(*link);
    }
    has_greeted_ = true;
  }
  if (!is_busy()) return happened;
  start_reads();
  return finish_reads() || happened;
}

bool RdmaMesh::flush() {
  const auto is_awaited = [&](const auto& each) { return peers_[each.first.first].link->active(); };
  if (is_leaving_ && !is_closing() &&
      std::none_of(uncollected_.begin(), uncollected_.end(), is_awaited)) {
    Mesh::say_goodbye();
  }
  return Mesh::flush();
}

// Only the reader judges. A sender that waits would also blame a peer that a third one holds up.
void RdmaMesh::tick() {
  Mesh::tick();
  if (!endpoint_ || is_closing()) return;
  finish_reads();
  const double time = running_time();
  const double patience = connected() ? plan_.peer_timeout : links_.joining_seconds();
  for (const auto* reads : {&unstarted_, &started_}) {
    for (const Read& read : *reads) {
      if (read.since > 0 && time - std::max(read.since, peers_[read.peer].answered) > patience) {
        note_fault(read.peer, text("no answer for ", patience, " s"));
      }
    }
  }
  for (const Peer& peer : peers_) {
    if (peer.fault.empty() || time - peer.faulted < kLinkFirstSeconds || !peer.link->active()) {
      continue;
    }
    links_.doubt(peer.link->peer);
    lose(*peer.link,
         text("answers over TCP, but ", plan_.tasks[plan_.self].name,
              " cannot read from it by RDMA (", peer.fault, ").\n  It uses ", endpoint_->provider(),
              " on ", endpoint_->device(),
              ". Check that both hosts' devices are on one network, or choose them with "
              "FI_VERBS_IFACE or FI_EFA_IFACE. Too low a `ulimit -l` has the same effect."));
  }
}

// What has been lent stays untouched until the endpoint is closed, since a peer may be reading it.
void RdmaMesh::retire(const std::set<int>& doubted) {
  is_retired_ = true;
  departures_.clear();
  Mesh::retire(doubted);
}

}  // namespace kps
