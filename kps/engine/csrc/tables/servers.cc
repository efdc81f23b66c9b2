#include "tables/servers.h"

namespace kps {

Servers::Servers(std::shared_ptr<Node> node) : node_(std::move(node)) {}

Store& Servers::store() const {
  static Store& own = *new Store("This process");  // Threads may use it while the process ends.
  return node_ ? *node_->store() : own;
}

std::shared_ptr<Exchange> Servers::ask(int task, Bytes request, const char* title,
                                       bool awaited) const {
  const auto exchange =
      node_ ? std::make_shared<Exchange>(node_->counters()) : std::make_shared<Exchange>();
  exchange->announce.op = KPS_ASK;
  exchange->announce.title = title;
  exchange->announce.argument = task;
  exchange->announce.bytes = request.size();
  if (task == KPS_HERE) {
    exchange->output = store().serve(0, request);
    exchange->finish(KPS_DONE);
  } else if (node_ && 0 <= task && task < plan()->task_count()) {
    exchange->input = std::move(request);
    node_->submit(exchange, awaited);
  } else {
    throw Failure(KPS_CONFIG, "That task is not in this process's job.");
  }
  return exchange;
}

Servers::Asked Servers::ask(const Requests& requests, const char* title, bool awaited) const {
  Asked asked;
  for (const auto& [task, request] : requests) {
    asked[task] = ask(task, request.bytes(), title, awaited);
  }
  return asked;
}

std::map<int, Unpacker> Servers::wait(const Asked& asked) const {
  std::map<int, Unpacker> answers;
  for (const auto& entry : asked) {
    Exchange& exchange = *entry.second;
    // The courier keeps the deadline.
    while (exchange.wait(60, [&] { node_ ? node_->help(exchange) : void(); }) == KPS_PENDING) {
    }
    if (exchange.wait(0) == KPS_FAILED) throw exchange.failure();
    answers.emplace(entry.first, exchange.output);
  }
  return answers;
}

}  // namespace kps
