#include "rdma/messenger.h"

#include <cstring>

#include "base/clock.h"

namespace kps {
namespace {

constexpr int kReceives = 64;
constexpr int kMostUnfinished = 16;  // So that a frozen peer cannot take all buffers.

struct Prefix {
  uint64_t token, place;
};

// Calls `copy` with each part of the first `size` bytes of `pieces`, and with its offset.
template <typename Copy>
void walk(const IoList& pieces, uint64_t size, Copy copy) {
  for (uint64_t i = 0, done = 0; done < size; done += pieces.list[i++].iov_len) {
    copy(pieces.list[i].iov_base, done, std::min<uint64_t>(pieces.list[i].iov_len, size - done));
  }
}

}  // namespace

void Messenger::Stream::fail(const std::string& why) {
  if (!fault.empty()) return;
  fault = why;
  faulted = running_time();
}

Messenger::Messenger(Endpoint& endpoint, const Bytes& memory)
    : endpoint_(endpoint), region_(memory) {
  for (int i = 0; i < kReceives; ++i) receive_into(*region_.take(kMessageBytes));
}

Messenger::Stream& Messenger::add_stream() {
  const uint64_t token = random_bits();
  Stream& stream = streams_[token];
  stream.own_token = token;
  return stream;
}

void Messenger::receive_into(const Bytes& buffer) {
  const auto on_done = [this, buffer](uint64_t size, const std::string& error) {
    Prefix prefix;
    std::memcpy(&prefix, buffer.data(), sizeof prefix);
    const auto stream = streams_.find(prefix.token);
    if (error.empty() && size > sizeof prefix && stream != streams_.end()) {
      stream->second.inbox[prefix.place] = buffer.view().substr(0, size).substr(sizeof prefix);
    }
    idle_.push_back(buffer);
  };
  if (!endpoint_.receive(buffer, on_done)) idle_.push_back(buffer);
}

uint64_t Messenger::send(Stream& stream, uint64_t place, const IoList& pieces) {
  const uint64_t size = std::min(pieces.bytes, kMessageBytes - sizeof(Prefix));
  const bool has_room = stream.fault.empty() && stream.unfinished < kMostUnfinished;
  const std::optional<Bytes> message =
      has_room ? region_.take(sizeof(Prefix) + size) : std::nullopt;
  if (message) {
    const Prefix prefix{stream.their_token, place};
    std::memcpy(message->data(), &prefix, sizeof prefix);
    walk(pieces, size, [&](const void* from, uint64_t offset, uint64_t length) {
      std::memcpy(message->data() + sizeof prefix + offset, from, length);
    });
    ++stream.unfinished;
    const auto on_done = [&stream, message](uint64_t, const std::string& error) {
      --stream.unfinished;
      if (!error.empty()) stream.fail(error);
    };
    if (endpoint_.send(*message, *stream.remote, on_done)) return size;
    --stream.unfinished;
  }
  stream.is_blocked = true;
  return 0;
}

bool Messenger::progress() {
  const bool any = endpoint_.progress();
  for (const Bytes& buffer : std::exchange(idle_, {})) receive_into(buffer);
  for (auto& entry : streams_) entry.second.is_blocked = false;
  return any;
}

Moved RdmaChannel::write(const IoList& pieces) {
  if (!stream_.remote) return Channel::write(pieces);
  const uint64_t size = messenger_.send(stream_, bytes_written_, pieces);
  bytes_written_ += size;
  return {size, true};
}

bool RdmaChannel::holds_input() const {
  return !stream_.inbox.empty() && stream_.inbox.begin()->first <= bytes_read_;
}

Moved RdmaChannel::read(const IoList& pieces) {
  if (!holds_input()) {
    if (!std::exchange(is_socket_readable_, false)) return {};
    return Channel::read(pieces);
  }
  const auto first = stream_.inbox.begin();
  const std::string_view left = std::string_view(first->second).substr(bytes_read_ - first->first);
  const uint64_t size = std::min<uint64_t>(left.size(), pieces.bytes);
  walk(pieces, size, [&](void* to, uint64_t offset, uint64_t length) {
    std::memcpy(to, left.data() + offset, length);
  });
  bytes_read_ += size;
  if (size == left.size()) stream_.inbox.erase(first);
  return {size, holds_input()};
}

}  // namespace kps
