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

void Courier::start() {
  started_ = true;
  for (const auto& [id, fetch] : fetches_) request_block(id, fetch);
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
  if (const auto fetch = fetches_.extract(header.exchange))
    return on_block(fetch.mapped(), payload);
  const std::shared_ptr<Exchange> exchange = asked_.at(header.exchange).first;
  asked_.erase(header.exchange);
  exchange->output = std::move(payload);
  exchange->finish(KPS_DONE);
}

void Courier::on_ask(int peer, uint64_t id, const Bytes& request) {
  if (kind_of(request) == KPS_ORDER_CHORE) {
    return chores_.post({peer, id, std::string(request.view().substr(sizeof(kps_order)))});
  }
  if (kind_of(request) == KPS_ORDER_FETCH) return on_fetch(peer, id, Unpacker(request));
  const Bytes answer = store_.serve(peer, request);
  if (id != 0) send(peer, Type::kAnswer, id, answer);
}

void Courier::on_fetch(int peer, uint64_t id, Unpacker request) {
  const kps_order& order = *request.take<kps_order>();
  const int source = *request.take<int32_t>();
  if (source < 0 || source >= plan_.task_count() || source == plan_.self) {
    throw Failure(KPS_INTERNAL, text(plan_.who(peer), " named no other task to fetch rows from."),
                  peer);
  }
  const Fetch& fetch = fetches_[++last_id_] = {peer, id, order, source, running_time()};
  // The asker's links may be made while the one between this task and the source is not yet.
  if (started_) request_block(last_id_, fetch);
}

void Courier::request_block(uint64_t id, const Fetch& fetch) {
  const kps_order& order = fetch.order;
  Packer request;
  request.begin_order(KPS_ORDER_GET, order.table, KPS_MUST_EXIST, order.bucket, order.from,
                      /*since=*/-1);
  send(fetch.source, Type::kAsk, id, request.bytes());
}

void Courier::on_block(const Fetch& fetch, const Bytes& block) {
  const kps_table& table = fetch.order.table;
  const kps_block& head = *Unpacker(block).take<kps_block>();
  Packer orders, answer;
  // A move that was cut short may have left a part of the bucket.
  if (head.flags & KPS_FIRST_BLOCK) {
    orders.begin_order(KPS_ORDER_DROP, table, KPS_MUST_EXIST, fetch.order.bucket);
  }
  orders.begin_order(KPS_ORDER_FILL, table, KPS_MUST_EXIST, fetch.order.bucket);
  std::memcpy(orders.add<uint8_t>(block.size()), block.data(), block.size());
  orders.end_order();
  store_.serve(fetch.asker, orders.bytes());
  answer.put(head);
  send(fetch.asker, Type::kAnswer, fetch.id, answer.bytes());
}

void Courier::tick() const {
  for (const auto& [id, asked] : asked_) {
    check(asked.first->announce.argument, asked.second, asked.first->announce.title);
  }
  if (!started_) return;  // The making of links has its own deadline.
  for (const auto& [id, fetch] : fetches_) check(fetch.source, fetch.since, "a move of rows");
}

void Courier::check(int task, double since, const std::string& title) const {
  if (!transport_.reaches(task)) {
    throw Failure(KPS_PEER_LOST,
                  text(plan_.who(task),
                       " has finished and left the job, with its part of the "
                       "tables.\n  Make the layers on every worker."),
                  task);
  }
  if (running_time() - since > plan_.stall_timeout) {
    throw Failure(
        KPS_DEADLINE,
        text(plan_.who(plan_.self), " waited ", plan_.stall_timeout, " s for ", plan_.who(task),
             " in ", title, ".\n  If that task is only slow, raise KPS_STALL_TIMEOUT."),
        task);
  }
}

void Courier::give_up() {
  asked_.clear();
  fetches_.clear();
}

std::vector<std::shared_ptr<Exchange>> Courier::pending() const {
  std::vector<std::shared_ptr<Exchange>> all;
  for (const auto& entry : asked_) all.push_back(entry.second.first);
  return all;
}

}  // namespace kps
