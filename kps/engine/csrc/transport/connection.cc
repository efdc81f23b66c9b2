#include "transport/connection.h"

#include <sys/socket.h>

#include <algorithm>
#include <cstring>

#include "base/clock.h"

namespace kps {
namespace {

constexpr int kReadsPerTurn = 4;

}  // namespace

Connection::Connection(std::unique_ptr<Channel> channel, Poller& poller, Handler& handler,
                       Counters& counters)
    : channel_(std::move(channel)) {
  resume(poller, handler, counters);
}

void Connection::resume(Poller& poller, Handler& handler, Counters& counters) {
  poller_ = &poller;
  handler_ = &handler;
  counters_ = &counters;
  active_ = true;
  suspended_ = blocked_ = false;
  last_heard_ = last_sent_ = running_time();
  poller_->watch(channel_->fd(), this);
}

void Connection::send(Header header, Bytes payload) {
  if (!active_ || finishing_) return;
  header.payload = payload.size();
  queue_.push_back({header, std::move(payload)});
}

void Connection::let_go_of(uint64_t exchange) {
  for (Outgoing& frame : queue_) {
    if (frame.header.exchange != exchange) continue;
    const Bytes lent = std::exchange(frame.payload, Bytes::allocate(frame.payload.size()));
    frame.payload.copy_from(lent);
  }
}

bool Connection::can_write() const {
  return active_ && !blocked_ &&
         (channel_->holds_output() || (!queue_.empty() && channel_->takes_output()));
}

void Connection::flush() {
  while (can_write()) write_once();
  if (active_ && finishing_ && !finished_ && !has_output()) {
    finished_ = true;
    channel_->finish();
  }
}

void Connection::write_once() {
  IoList pieces;
  uint64_t skip = written_;
  for (Outgoing& frame : queue_) {
    if (pieces.count >= IoList::kMost) break;
    const uint64_t of_header = std::min<uint64_t>(skip, sizeof(Header));
    if (of_header < sizeof(Header)) {
      pieces.add(reinterpret_cast<char*>(&frame.header) + of_header, sizeof(Header) - of_header);
    }
    if (!pieces.add_from(frame.payload, skip - of_header)) break;
    skip = 0;
  }
  const Moved sent = channel_->write(pieces);
  // Reading reports it, after any last words of the other side that may say why it went.
  if (!sent.error.empty() && write_error_.empty()) {
    write_error_ = sent.error;
    shutdown(channel_->fd().get(), SHUT_RD);
  }
  if (sent.bytes > 0) last_sent_ = running_time();
  counters_->bytes_sent += sent.bytes;
  written_ += sent.bytes;
  while (!queue_.empty() && written_ >= sizeof(Header) + queue_.front().header.payload) {
    written_ -= sizeof(Header) + queue_.front().header.payload;
    queue_.pop_front();
  }
  if (sent.more) return;
  blocked_ = true;
  poller_->watch(channel_->fd(), this, /*for_writing=*/true);
}

// The rest of the current payload goes straight to its place, and what follows it to `spill_`.
bool Connection::read_once() {
  IoList pieces;
  const bool whole = pieces.add_from(landing_, payload_read_);
  const uint64_t direct = pieces.bytes;
  if (whole) pieces.add(spill_, sizeof spill_);
  const Moved received = channel_->read(pieces);
  const uint64_t landed = std::min(received.bytes, direct);
  parsing_ = true;
  met_forgery_ = received.is_forged;
  if (received.bytes > 0) last_heard_ = running_time();
  counters_->bytes_received += received.bytes;
  payload_read_ += landed;
  deliver_if_whole();
  parse(spill_, received.bytes - landed);
  parsing_ = false;
  if (active_ && !received.error.empty()) broke(received.error);
  return active_ && received.more;
}

void Connection::read() {
  for (int reads = 0; active_ && (reads < kReadsPerTurn || channel_->holds_input()); ++reads) {
    if (!read_once()) return;
  }
}

void Connection::parse(const uint8_t* data, size_t size) {
  while (size > 0 && active_) {
    size_t step;
    if (header_read_ < sizeof(Header)) {
      step = std::min(size, sizeof(Header) - header_read_);
      std::memcpy(reinterpret_cast<char*>(&header_) + header_read_, data, step);
      header_read_ += step;
      if (header_read_ < sizeof(Header)) return;
      if (header_.magic != kMagic) return broke("it does not speak the kps protocol");
      if (header_.version != kWireVersion) return broke("it runs another version of kps");
      landing_ = handler_->landing(*this, header_);
      if (active_ && landing_.size() != header_.payload) return broke("a frame has the wrong size");
    } else {
      const Span piece = landing_.piece_at(payload_read_);
      step = std::min<uint64_t>(size, piece.size);
      std::memcpy(piece.data, data, step);
      payload_read_ += step;
    }
    data += step;
    size -= step;
    deliver_if_whole();
  }
}

void Connection::deliver_if_whole() {
  if (!active_ || header_read_ < sizeof(Header) || payload_read_ < header_.payload) return;
  header_read_ = payload_read_ = 0;
  handler_->on_frame(*this, Header(header_), std::exchange(landing_, {}));
}

void Connection::on_ready(bool readable, bool writable) {
  if (active_ && writable) {
    blocked_ = false;
    poller_->watch(channel_->fd(), this);
  }
  if (!active_ || !readable) return;
  channel_->on_readable();
  read();
}

void Connection::suspend() {
  if (!active_ || parsing_ || finishing_) return freeze();
  poller_->forget(channel_->fd());
  active_ = false;
  suspended_ = true;
  queue_.resize(written_ > 0 ? 1 : 0);
  if (written_ > 0) let_go_of(queue_[0].header.exchange);
  landing_ = landing_.size() > 0 ? Bytes::allocate(landing_.size()) : Bytes();
}

void Connection::freeze() {
  if (active_) poller_->forget(channel_->fd());
  active_ = suspended_ = false;
  queue_.clear();
  landing_ = {};
}

void Connection::close() {
  freeze();
  channel_.reset();
}

void Connection::broke(const std::string& why) {
  close();
  handler_->on_closed(*this, write_error_.empty() ? why : write_error_);
}

}  // namespace kps
