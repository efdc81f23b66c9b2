#pragma once

#include <deque>
#include <memory>
#include <string>

#include "base/counters.h"
#include "transport/channel.h"
#include "transport/frame.h"
#include "transport/poller.h"

namespace kps {

// Frames over one channel. Payloads are written from, and read into, their final place.
class Connection : public Poller::Watcher {
 public:
  struct Handler {
    virtual ~Handler() = default;
    // Where the payload of this frame goes. It may close the connection instead.
    virtual Bytes landing(Connection& from, const Header& header) = 0;
    virtual void on_frame(Connection& from, const Header& header, Bytes payload) = 0;
    // The other side closed or broke the connection.
    virtual void on_closed(Connection& which, const std::string& why) = 0;
  };

  Connection(std::unique_ptr<Channel> channel, Poller& poller, Handler& handler,
             Counters& counters);

  // Only queues, so that the frames of one turn of the loop share a system call.
  void send(Header header, Bytes payload = {});
  void flush();
  // Reads what has come, but so little at a time that a fast peer cannot starve the others.
  void read();
  bool has_output() const { return active_ && (!queue_.empty() || channel_->holds_output()); }
  void let_go_of(uint64_t exchange);  // As in Transport.

  // Ends the stream once all is written. Closing with unread input could destroy that output.
  void finish() { finishing_ = true; }
  // Drops all buffers and does nothing more, but the other side notices no change.
  void freeze();
  // Likewise, but frames that are half written or half read move to memory of its own. So it can be
  // resumed, and those are then completed.
  void suspend();
  void resume(Poller& poller, Handler& handler, Counters& counters);
  void close();

  Channel& channel() { return *channel_; }  // Until it is closed.
  // For one that has taken over the old one's socket.
  void replace(std::unique_ptr<Channel> channel) { channel_ = std::move(channel); }
  bool active() const { return active_; }
  bool is_suspended() const { return suspended_; }
  bool met_forgery() const { return met_forgery_; }
  double last_heard() const { return last_heard_; }
  double last_sent() const { return last_sent_; }

  void on_ready(bool readable, bool writable) override;

 private:
  struct Outgoing {
    Header header;
    Bytes payload;
  };

  bool can_write() const;
  void write_once();
  bool read_once();  // Returns whether more may be waiting.
  void parse(const uint8_t* data, size_t size);
  void deliver_if_whole();
  void broke(const std::string& why);

  std::unique_ptr<Channel> channel_;
  Poller* poller_;
  Handler* handler_;
  Counters* counters_;
  bool active_ = false, suspended_ = false, blocked_ = false, finishing_ = false, finished_ = false;
  double last_heard_, last_sent_;

  std::deque<Outgoing> queue_;
  uint64_t written_ = 0;  // Of the first frame in the queue.
  std::string write_error_;

  Header header_;
  Bytes landing_;
  uint64_t header_read_ = 0, payload_read_ = 0;
  bool met_forgery_ = false;
  bool parsing_ = false;  // Stays set if a handler throws, and the rest of those bytes is lost.
  uint8_t spill_[8192];
};

}  // namespace kps
