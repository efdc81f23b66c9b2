#include "transport/channel.h"

#include <sys/socket.h>

#include <cstring>

#include "base/failure.h"

namespace kps {
namespace {

union DescriptorRoom {
  cmsghdr header;
  char bytes[CMSG_SPACE(sizeof(int))];
};

msghdr message_of(const IoList& pieces) {
  msghdr message{};
  message.msg_iov = const_cast<iovec*>(pieces.list);
  message.msg_iovlen = pieces.count;
  return message;
}

Moved nothing() {
  return errno == EAGAIN || errno == EINTR ? Moved() : Moved{0, false, describe_errno(errno)};
}

}  // namespace

void IoList::add(void* data, uint64_t size) {
  list[count++] = {data, size};
  bytes += size;
}

bool IoList::add_from(const Bytes& source, uint64_t offset) {
  while (offset < source.size() && count < kMost) {
    const Span piece = source.piece_at(offset);
    add(piece.data, piece.size);
    offset += piece.size;
  }
  return offset == source.size();
}

Moved Channel::write(const IoList& pieces) {
  if (first_byte_ && send(fd_.get(), &*first_byte_, 1, MSG_NOSIGNAL | MSG_MORE) < 0)
    return nothing();
  first_byte_.reset();
  msghdr message = message_of(pieces);
  DescriptorRoom room{};
  if (fd_to_send_ >= 0) {
    message.msg_control = &room;
    message.msg_controllen = sizeof room;
    room.header.cmsg_len = CMSG_LEN(sizeof(int));
    room.header.cmsg_level = SOL_SOCKET;
    room.header.cmsg_type = SCM_RIGHTS;
    std::memcpy(room.bytes + CMSG_LEN(0), &fd_to_send_, sizeof(int));
  }
  const ssize_t sent = sendmsg(fd_.get(), &message, MSG_NOSIGNAL);
  if (sent < 0) return nothing();
  fd_to_send_ = -1;
  bytes_written_ += sent;
  return {uint64_t(sent), uint64_t(sent) == pieces.bytes};
}

Moved Channel::read(const IoList& pieces) {
  msghdr message = message_of(pieces);
  DescriptorRoom room{};
  message.msg_control = &room;
  message.msg_controllen = sizeof room;
  const ssize_t got = recvmsg(fd_.get(), &message, MSG_CMSG_CLOEXEC);
  if (got < 0) return nothing();
  if (got == 0) return {0, false, "connection closed"};
  if (message.msg_controllen > 0 && room.header.cmsg_type == SCM_RIGHTS) {
    int fd;
    std::memcpy(&fd, room.bytes + CMSG_LEN(0), sizeof fd);
    fd_received_ = Fd(fd);
  }
  bytes_read_ += got;
  return {uint64_t(got), uint64_t(got) == pieces.bytes};
}

void Channel::finish() { shutdown(fd_.get(), SHUT_WR); }

}  // namespace kps
