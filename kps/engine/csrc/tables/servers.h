#pragma once

#include <map>

#include "node/node.h"
#include "tables/store.h"

namespace kps {

// Those of a job, or with no node this process alone, as a worker reaches them.
class Servers {
 public:
  using Requests = std::map<int, Packer>;  // By task.
  using Asked = std::map<int, std::shared_ptr<Exchange>>;

  explicit Servers(std::shared_ptr<Node> node);

  Node* node() const { return node_.get(); }
  const Plan* plan() const { return node_ ? &node_->plan() : nullptr; }
  Store& store() const;
  uint32_t generation() const { return node_ ? plan()->generation : 0; }
  uint32_t round() const { return node_ ? node_->counters()->rounds.load() : 0; }

  // With `awaited`, the caller goes on to wait for it.
  std::shared_ptr<Exchange> ask(int task, Bytes request, const char* title, bool awaited) const;
  Asked ask(const Requests& requests, const char* title, bool awaited) const;
  std::map<int, Unpacker> wait(const Asked& asked) const;
  std::map<int, Unpacker> call(const Requests& requests, const char* title) const {
    return wait(ask(requests, title, true));
  }

 private:
  std::shared_ptr<Node> node_;
};

}  // namespace kps
