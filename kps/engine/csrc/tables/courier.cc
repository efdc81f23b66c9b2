#include "tables/courier.h"

#include "base/clock.h"

namespace kps {
namespace {

int kind_of(const Bytes& request) { return Unpacker(request).take<kps_order>()->kind; }

}  // namespace

void Chores::post(Chore chore) {
  std::lock_guard lock(mutex_);
  open_.push_back(std::move(chore));
  posted_.notify_one();
}

std::optional<Chore> Chores::take(double seconds) {
  std::unique_lock lock(mutex_);
  const auto has_one = [&] { return !open_.empty(); };
  if (!posted_.wait_for(lock, std::chrono::duration<double>(seconds), has_one)) return {};
  Chore chore = std::move(open_.front());
  open_.pop_front();
  return chore;
}

void Courier::ask(const std::shared_ptr<Exchange>& exchange) {
  const int task = exchange->announce.argument;
  const Bytes request = std::exchange(exchange->input, {});
  if (kind_of(request) == KPS_ORDER_RELEASE) {
    exchange->finish(KPS_DONE);
    return send(task, Type::kAsk, 0, request);
  }
  exchange->since = now();
  asked_[++last_id_] = {exchange, running_time()};
  send(task, Type::kAsk, last_id_, request);
}

void Courier::answer(const Chore& chore) {
  send(chore.peer, Type::kAnswer, chore.id, Bytes::copy_of(chore.text));
}

void Courier::send(int peer, Type type, uint64_t id, const Bytes& message) {
  if (message.size() > UINT32_MAX) {
    throw Failure(KPS_CONFIG,
                  "One step has over 4 GiB of rows for one server. Use smaller batches.");
  }
  Header header = Header().as(type);
  header.exchange = id;
  header.length = message.size();
  do {
    const uint64_t size = std::min(kMaxMessage, message.size() - header.offset);
    transport_.send(peer, header, message.slice(header.offset, size));
    header.offset += size;
  } while (header.offset < message.size());
}

void Courier::on_frame(int peer, const Header& header, Bytes payload) {
  if (payload.size() < header.length) {
    if (header.offset == 0) arriving_[peer] = Bytes::allocate(header.length);
    arriving_.at(peer).slice(header.offset, payload.size()).copy_from(payload);
    if (header.offset + payload.size() < header.length) return;
    payload = std::move(arriving_.extract(peer).mapped());
  }
  if (header.type == Type::kAsk) return on_ask(peer, header.exchange, payload);
  const std::shared_ptr<Exchange> exchange = asked_.at(header.exchange).first;
  asked_.erase(header.exchange);
  exchange->output = std::move(payload);
  exchange->finish(KPS_DONE);
}

void Courier::on_ask(int peer, uint64_t id, const Bytes& request) {
  if (kind_of(request) == KPS_ORDER_CHORE) {
    return chores_.post({peer, id, std::string(request.view().substr(sizeof(kps_order)))});
  }
  const Bytes answer = store_.serve(peer, request);
  if (id != 0) send(peer, Type::kAnswer, id, answer);
}

void Courier::tick() const {
  for (const auto& [id, asked] : asked_) {
    const int task = asked.first->announce.argument;
    if (!transport_.reaches(task)) {
      throw Failure(KPS_PEER_LOST,
                    text(plan_.who(task),
                         " has finished and left the job, with its part of the "
                         "tables.\n  Make the layers on every worker."),
                    task);
    }
    if (running_time() - asked.second > plan_.stall_timeout) {
      throw Failure(KPS_DEADLINE,
                    text(plan_.who(plan_.self), " waited ", plan_.stall_timeout, " s for ",
                         plan_.who(task), " in ", asked.first->announce.title,
                         ".\n  If that task is only slow, raise KPS_STALL_TIMEOUT."),
                    task);
    }
  }
}

std::vector<std::shared_ptr<Exchange>> Courier::pending() const {
  std::vector<std::shared_ptr<Exchange>> all;
  for (const auto& entry : asked_) all.push_back(entry.second.first);
  return all;
}

}  // namespace kps
