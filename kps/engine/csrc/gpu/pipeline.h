#pragma once

#include <list>
#include <thread>

#include "base/mailbox.h"
#include "gpu/cliques.h"
#include "gpu/pieces.h"
#include "node/node.h"

namespace kps {

// Runs the exchanges of one generation whose tensors are on a GPU.
//
// Each begins with an ordering token: an exchange with no data, which matches the workers and tells
// who takes part. Then come NCCL's reduce-scatter, a copy out, an exchange and a copy back for each
// piece, a second token among the host's workers, and the all-gather. The negotiator answers tokens
// in one order, so every process issues its NCCL calls in that order. A small exchange between
// hosts needs no NCCL, and so no token: it is copied out, and made as one in host memory is.
//
// The group of a host's workers has another negotiator, and so another order. It therefore has a
// pipeline and a communicator of its own.
class Pipeline {
 public:
  explicit Pipeline(std::shared_ptr<Node> node) : node_(std::move(node)) {}
  ~Pipeline() { stop(); }

  // Queues copies of the inputs into `buffer` on `stream`. When `exchange` is over, `buffer` holds
  // the result, and nothing uses it any more.
  void start(Device& device, std::shared_ptr<Exchange> exchange, uint8_t* buffer, Stream stream,
             bool rehearsal);
  void stop();  // After the node has stopped.

 private:
  struct Task {
    std::shared_ptr<Exchange> exchange, token;
    uint8_t* buffer;
    Event ready;
    bool rehearsal;
    double matched = 0;
    uint64_t slice = 0;
    std::map<uint64_t, std::shared_ptr<Exchange>> pieces =
        {};  // By offset. Each has pinned memory.
  };
  using Letter = Mailbox::Letter;

  void run();
  void watch();
  void check(double time);
  void fail(Failure failure);

  // The steps of a task, in order.
  void on_token(Task& task);
  void copy_out(Task& task, const Pieces::Piece& piece, int weight);
  void copy_back(Task& task, uint64_t offset);
  void on_pieces_done(Task& task);
  void finish(Task& task, int outcome);
  // In place of the first four, for one with no token.
  void copy_out_plainly(Task& task);
  void on_plain_result(Task& task);

  std::shared_ptr<Exchange> part_of(const Task& task, const std::string& what) const;
  // Both run `next` on this thread, unless something has failed by then.
  void submit(const std::shared_ptr<Exchange>& exchange, Letter next);
  void after(Stream stream, Letter next);

  const std::shared_ptr<Node> node_;
  const std::shared_ptr<Mailbox> mailbox_ = std::make_shared<Mailbox>();
  Device* device_ = nullptr;
  Stream out_ = nullptr, back_ = nullptr, nccl_ = nullptr;

  std::mutex mutex_;  // Guards all below, which only the pipeline's thread may read without it.
  std::optional<Cliques> cliques_;
  std::list<Task> tasks_;  // Even that thread needs the mutex for the list itself.
  std::optional<Failure> failure_;
  uint64_t rehearsals_ = 0;
  std::thread thread_, watchdog_;
};

}  // namespace kps
