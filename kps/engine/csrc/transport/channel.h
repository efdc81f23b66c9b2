// A stream of bytes to one peer, under the frames.
#pragma once

#include <sys/uio.h>

#include <optional>
#include <string>

#include "base/fd.h"
#include "base/memory.h"

namespace kps {

// The pieces of memory for one read or write.
struct IoList {
  static constexpr size_t kMost = 256;
  iovec list[kMost + 1];
  size_t count = 0;
  uint64_t bytes = 0;

  void add(void* data, uint64_t size);
  // Returns whether all of it fitted.
  bool add_from(const Bytes& source, uint64_t offset);
};

struct Moved {
  uint64_t bytes = 0;
  bool more = false;       // Whether another call may move more without waiting.
  std::string error = {};  // If not empty, why the stream has ended after those bytes.
  bool is_forged = false;  // Whether that is because input failed authentication.
};

// No call blocks. Any one thread at a time may make them.
class Channel {
 public:
  explicit Channel(Fd fd) : fd_(std::move(fd)) {}
  Channel(Channel&&) = default;
  virtual ~Channel() = default;

  virtual Moved write(const IoList& pieces);
  virtual Moved read(const IoList& pieces);
  virtual bool takes_output() const { return true; }
  // Bytes in its own buffers, of which the socket knows nothing.
  virtual bool holds_output() const { return false; }
  virtual bool holds_input() const { return false; }
  virtual void on_readable() {}  // Its socket is, and `read` will follow.
  virtual void finish();         // Nothing more will be written.

  // A byte to go ahead of all else, in the clear.
  void begin_with(uint8_t byte) { first_byte_ = byte; }
  // Passes a descriptor along with the next bytes written. Unix sockets only.
  void attach(const Fd& fd) { fd_to_send_ = fd.get(); }
  Fd take_attached() { return std::move(fd_received_); }
  const Fd& fd() const { return fd_; }

 protected:
  uint64_t bytes_written_ = 0, bytes_read_ = 0;

 private:
  Fd fd_, fd_received_;
  int fd_to_send_ = -1;
  std::optional<uint8_t> first_byte_;
};

}  // namespace kps
