#include "rdma/rdma_mesh.h"

#include <sched.h>

#include <algorithm>

#include "base/clock.h"
#include "base/serial.h"

namespace kps {
namespace {

// A payload up to this size goes with its header, which is quicker than reading it afterwards.
constexpr uint64_t kMostInline = 16 << 10;
constexpr size_t kMostReads = 64;
// Providers do not wake a sleeper for everything, and some for nothing.
constexpr double kNapSeconds = 1e-3;
// The fabric also reports errors when a peer dies. Its socket gets this long to tell that first.
constexpr double kSocketFirstSeconds = 1;

// The payload of a kAccess.
struct Access {
  Endpoint::Access endpoint;
  uint64_t token = 0;

  template <class Io>
  void fields(Io& io) {
    io(endpoint, token);
  }
};

// The payload of a kParcel, whose own header has its id, its offset in the frame and its length.
struct Parcel {
  Header frame;
  uint64_t from;  // In the sender's registered memory.
};

// Larger than any packet, and nowhere alike.
std::string trial_text() {
  std::string numbers;
  while (numbers.size() <= kMostInline) numbers += std::to_string(numbers.size());
  return numbers;
}

}  // namespace

bool RdmaMesh::is_far(const Link& link) const {
  return link.up && link.lane != kControl && !plan_.same_host(plan_.self, link.peer);
}

bool RdmaMesh::is_registered(const Bytes& bytes) const {
  return uintptr_t(bytes.data()) - uintptr_t(memory_.data()) < memory_.size() &&
         bytes.piece_at(0).size == bytes.size();
}

bool RdmaMesh::has_uncollected() const {
  return std::any_of(peers_.begin(), peers_.end(), [](const auto& entry) {
    return entry.second.link.active() && !entry.second.uncollected.empty();
  });
}

bool RdmaMesh::connected() const {
  return has_greeted_ && std::all_of(peers_.begin(), peers_.end(), [](const auto& entry) {
           return entry.second.has_read && entry.second.has_been_read;
         });
}

bool RdmaMesh::has_output() const {
  return reading_ > 0 || !unstarted_.empty() || has_uncollected() || Mesh::has_output();
}

Bytes RdmaMesh::block(uint64_t size) {
  std::optional<Bytes> taken = size > kMostInline ? blocks_.take(size) : std::nullopt;
  return taken ? *std::move(taken) : Mesh::block(size);
}

// Not before all links are made, so that the other tasks hear why if the device cannot be opened.
void RdmaMesh::greet_all() {
  for (const auto& link : links_.all()) {
    if (!is_far(*link)) continue;
    if (!messenger_) {
      endpoint_.emplace(plan_.who(plan_.self), own_ip(link->channel().fd()), memory_);
      const uint64_t size = Messenger::kMemoryBytes;
      messenger_.emplace(*endpoint_, memory_.slice(memory_.size() - size, size));
    }
    Messenger::Stream& stream = messenger_->add_stream();
    link->replace(std::make_unique<RdmaChannel>(std::move(link->channel()), *messenger_, stream));
    link->send(links_.header_of(Type::kAccess),
               encode(Access{endpoint_->access(), stream.own_token}));
    link->flush();  // By the socket, which has been proved.
    peers_.emplace(link->peer, Peer{*link, stream});
  }
  has_greeted_ = true;
  for (const auto& [peer, access] : std::exchange(early_, {})) on_access(peers_.at(peer), access);
}

void RdmaMesh::send(int peer, Header header, Bytes payload) {
  const auto to = peers_.find(peer);
  if (to == peers_.end() || !to->second.link.active() ||
      (to->second.departures == 0 && payload.size() <= kMostInline)) {
    return Mesh::send(peer, header, std::move(payload));
  }
  header.generation = plan_.generation;
  header.payload = payload.size();
  departures_.push_back({peer, header, std::move(payload)});
  ++to->second.departures;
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
    Peer& peer = peers_.at(next.peer);
    if (next.payload.size() <= kMostInline) {
      peer.link.send(next.header, next.payload);
    } else {
      while (next.parcelled < next.payload.size() && peer.link.active()) {
        if (!send_parcel(next)) return;
      }
    }
    --peer.departures;
  }
}

bool RdmaMesh::send_parcel(Departure& departure) {
  Peer& peer = peers_.at(departure.peer);
  // A relay may have chunks of a group that it is no member of before it has met all its peers.
  if (!peer.stream.remote) return false;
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
  peer.link.send(header, Bytes::copy_of({reinterpret_cast<const char*>(&parcel), sizeof parcel}));
  // A large one is read while the next is copied, and small ones share a message.
  if (header.length >= kMaxChunk / 4) peer.link.flush();
  peer.uncollected[header.exchange] = std::move(data);
  departure.parcelled += header.length;
  counters_.bytes_sent += header.length;
  return true;
}

void RdmaMesh::on_frame(Connection& from, const Header& header, Bytes payload) {
  Link& link = static_cast<Link&>(from);
  if (!is_far(link) || is_closing() || header.type == Type::kHeartbeat) {
    return Mesh::on_frame(link, header, std::move(payload));
  }
  if (!has_greeted_) {
    if (header.type == Type::kAccess) return void(early_[link.peer] = payload);
    return Mesh::on_frame(link, header, std::move(payload));
  }
  Peer& peer = peers_.at(link.peer);
  switch (header.type) {
    case Type::kAccess: return on_access(peer, payload);
    case Type::kParcel: return on_parcel(peer, header, payload);
    case Type::kBye: return on_goodbye(peer);
    case Type::kCollected:
      peer.uncollected.erase(header.exchange);
      peer.has_been_read = true;
      return send_parcels();
    default:
      if (peer.arrivals.empty()) return Mesh::on_frame(link, header, std::move(payload));
      peer.arrivals.push_back({header, std::move(payload), 0});
  }
}

void RdmaMesh::on_access(Peer& peer, const Bytes& payload) {
  const auto theirs = decode<Access>(payload);
  peer.stream.their_token = theirs.token;
  peer.stream.remote = endpoint_->meet(theirs.endpoint);
  peer.met = running_time();
  if (!peer.stream.remote) {  // Only this link has failed, so that a newcomer cannot end a job.
    const Endpoint::Access &own = endpoint_->access(), &other = theirs.endpoint;
    return peer.stream.fail(text("an address from ", other.provider, " of ", other.version,
                                 " does not fit one from ", own.provider, " of ", own.version));
  }
  send(peer.link.peer, links_.header_of(Type::kHeartbeat), Bytes::copy_of(trial_text()));
}

void RdmaMesh::on_parcel(Peer& peer, const Header& header, const Bytes& payload) {
  if (!peer.stream.fault.empty()) return;
  if (!peer.stream.remote || payload.size() != sizeof(Parcel)) {
    return peer.stream.fail("a frame has the wrong size");
  }
  Parcel parcel;
  std::memcpy(&parcel, payload.data(), sizeof parcel);
  if (header.offset == 0) {
    Bytes place = landing(peer.link, parcel.frame);
    if (place.size() != parcel.frame.payload) return peer.stream.fail("a frame has the wrong size");
    peer.arrivals.push_back({parcel.frame, std::move(place), parcel.frame.payload});
  }
  Arrival& arrival = peer.arrivals.at(peer.arrivals.size() - 1);
  const Bytes place = arrival.payload.slice(header.offset, header.length);
  unstarted_.push_back({peer, header.exchange, parcel.from, arrival, place});
  start_reads();
}

// Parcels are given up only now. A peer whose link has merely broken may still be reading them.
void RdmaMesh::on_goodbye(Peer& peer) {
  peer.link.close();
  peer.uncollected.clear();
  send_parcels();
}

void RdmaMesh::start_reads() {
  for (; !unstarted_.empty() && reading_ < kMostReads; unstarted_.pop_front()) {
    const Read& read = unstarted_.front();
    if (!read.peer.link.active() || !read.peer.stream.fault.empty()) continue;
    const auto buffer = is_registered(read.place) ? read.place : incoming_.take(read.place.size());
    if (!buffer) return;
    const auto on_done = [this, read, buffer](uint64_t, const std::string& error) {
      --reading_;
      error.empty() ? on_read(read, *buffer) : read.peer.stream.fail(error);
    };
    ++reading_;
    if (endpoint_->read(*buffer, *read.peer.stream.remote, read.from, on_done)) continue;
    --reading_;
    return;
  }
}

void RdmaMesh::on_read(const Read& read, const Bytes& buffer) {
  if (is_closing() || !read.peer.link.active()) return;
  Header collected = links_.header_of(Type::kCollected);
  collected.exchange = read.id;
  read.peer.link.send(collected);
  read.place.copy_from(buffer);
  read.arrival.missing -= buffer.size();
  counters_.bytes_received += buffer.size();
  deliver(read.peer);
}

void RdmaMesh::deliver(Peer& peer) {
  while (!peer.arrivals.empty() && peer.arrivals.front().missing == 0) {
    Arrival whole = std::move(peer.arrivals.front());
    peer.arrivals.pop_front();
    if (whole.header.type != Type::kHeartbeat) {
      Mesh::on_frame(peer.link, whole.header, std::move(whole.payload));
    } else if (!(peer.has_read = whole.payload.view() == trial_text())) {
      peer.stream.fail("the bytes that came were wrong");
    }
  }
}

// Where nothing can wake the thread, it stays awake for as long as the fabric is in use.
double RdmaMesh::allowed_sleep(double seconds) {
  const Fd& wake_up = endpoint_->wake_up();
  if (wake_up && std::exchange(is_watching_, seconds > 0) != (seconds > 0)) {
    seconds > 0 ? poller_.watch(wake_up, this) : poller_.forget(wake_up);
  }
  if (seconds <= 0) return 0;
  if (wake_up) return !endpoint_->may_sleep() ? 0 : has_output() ? kNapSeconds : seconds;
  sched_yield();
  return now() - progressed_ < kNapSeconds ? 0 : kNapSeconds;
}

bool RdmaMesh::progress() {
  bool happened = messenger_->progress();
  if (happened) progressed_ = now();
  for (auto& [number, peer] : peers_) {
    if (!peer.link.active() || !peer.link.channel().holds_input()) continue;
    peer.link.read();
    happened = true;
  }
  start_reads();
  return happened;
}

bool RdmaMesh::poll(double seconds) {
  if (is_retired_) return Mesh::poll(seconds);
  bool happened = Mesh::poll(messenger_ ? std::min(seconds, allowed_sleep(seconds)) : seconds);
  if (!has_greeted_ && Mesh::connected()) {
    const auto is_broken = [&](const auto& link) { return is_far(*link) && !link->active(); };
    if (std::any_of(links_.all().begin(), links_.all().end(), is_broken))
      return happened;  // See `tick`.
    greet_all();
    happened = true;
  }
  return (messenger_ && progress()) || happened;
}

bool RdmaMesh::flush() {
  if (is_leaving_ && !is_closing() && !has_uncollected()) Mesh::say_goodbye();
  return Mesh::flush();
}

// Heartbeats go through the fabric too, so the mesh notices one that has fallen silent.
void RdmaMesh::tick() {
  if (is_closing()) return;
  if (messenger_) progress();  // After this process itself was stopped, they may be waiting.
  const double time = running_time(), patience = links_.joining_seconds();
  for (auto& [number, peer] : peers_) {
    if (!peer.link.active()) continue;
    const bool is_overdue = !(peer.has_read && peer.has_been_read) && time - peer.met > patience;
    if (is_overdue) peer.stream.fail("no answer");
    if (peer.stream.fault.empty()) continue;
    if (!is_overdue && time - peer.stream.faulted < kSocketFirstSeconds) continue;
    links_.doubt(number);
    lose(peer.link,
         text("answers over TCP, but ", plan_.tasks[plan_.self].name, " cannot reach it by RDMA (",
              peer.stream.fault, ").", advice_on(peer.link)));
  }
  Mesh::tick();
}

std::string RdmaMesh::advice_on(const Link& link) const {
  if (!endpoint_ || !is_far(link)) return "";
  return text(
      "\n  That link uses RDMA, with ", endpoint_->provider(), " on ", endpoint_->device(),
      ". Check that both hosts have the same libfabric and FI_ variables, that their devices are "
      "on one network (FI_VERBS_IFACE chooses one), and that `ulimit -l` is unlimited.");
}

// What has been lent stays untouched until the endpoint is closed, since a peer may be reading it.
void RdmaMesh::retire(const std::set<int>& doubted) {
  is_retired_ = true;
  departures_.clear();
  if (is_watching_) poller_.forget(endpoint_->wake_up());
  Mesh::retire(doubted);
}

}  // namespace kps
