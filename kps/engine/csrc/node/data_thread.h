#pragma once

#include <atomic>
#include <thread>

#include "base/failure.h"
#include "base/mailbox.h"
#include "flow/flow.h"
#include "transport/transport.h"

namespace kps {

// A data thread after the first, which is the engine's own. It has its own connections and its own
// flow, and deals with the engine's thread only by letters.
class DataThread final : Transport::Receiver {
 public:
  // These are called on this thread.
  struct Reports {
    std::function<void(uint64_t)> done;
    std::function<void(Type, Bytes)> tell;  // The negotiator.
    std::function<void(Failure)> failed;
    std::function<void()> changed;  // It is now connected, or has ended.
  };

  DataThread(const Plan& plan, int number, KeptLinks kept, Counters& counters, Reports reports);
  ~DataThread() override { stop(); }

  void start();
  void post(std::function<void(Flow&)> work);
  // Returns once that is done, or the thread has ended.
  void call(std::function<void(Flow&)> work);
  void admit(Fd fd, bool is_tcp);
  // It is to say goodbye as soon as it owes nothing, and then to end.
  void release();
  bool connected() const { return connected_; }
  bool has_ended() const { return ended_; }

  // Ends it at once. Only after that may its transport be touched.
  void stop();
  Transport& transport() { return *transport_; }

 private:
  void run();
  void turn();
  void deliver(Mailbox::Letter letter);
  Bytes landing(int, const Header& header) override { return flow_.landing(header); }
  void on_frame(int peer, const Header& header, Bytes payload) override;

  const Plan plan_;
  const Reports reports_;
  Poller poller_;
  const std::unique_ptr<Transport> transport_;
  Flow flow_;
  double next_tick_ = 0;
  bool busy_ = true, released_ = false, said_goodbye_ = false;

  Mailbox mailbox_;
  std::atomic<bool> connected_{false}, stopping_{false}, ended_{false};
  std::thread thread_;
};

}  // namespace kps
