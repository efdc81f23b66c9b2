#include "gpu/pipeline.h"

#include <pthread.h>

#include <algorithm>

#include "base/clock.h"
#include "base/interrupts.h"
#include "negotiation/agreement.h"

namespace kps {
namespace {

constexpr double kCheckSeconds = 0.25;
// A lost peer also breaks NCCL, and the engine can name it. So its word is awaited this long.
constexpr double kGraceSeconds = 1;

}  // namespace

void Pipeline::start(Device& device, std::shared_ptr<Exchange> exchange, uint8_t* buffer,
                     Stream stream, bool rehearsal) {
  const Plan& plan = node_->plan();
  if (gathers(exchange->announce.op) || exchange->announce.op >= KPS_UPDATE) {
    throw Failure(KPS_CONFIG, "Gathers and asynchronous updates do not run on a GPU.");
  }
  device.activate();
  for (uint64_t done = 0; done < exchange->input.size();) {
    const Span tensor = exchange->input.piece_at(done);
    device.copy(buffer + done, tensor.data, tensor.size, stream);
    done += tensor.size;
  }
  const auto token = std::make_shared<Exchange>();
  token->announce = exchange->announce;
  const bool is_plain = !rehearsal && is_one_plain_piece(plan, exchange->announce);
  token->is_held = is_plain;  // It then carries the data itself.
  if (!is_plain) token->announce.bytes = 0;
  token->announce.on_device = true;
  Task made{std::move(exchange), token, buffer, device.record(stream), rehearsal};

  std::lock_guard lock(mutex_);
  if (failure_) throw node_->failure().kind ? node_->failure() : *failure_;
  if (!device_) {
    for (Stream* own : {&out_, &back_, &nccl_}) *own = device.new_stream();
    device_ = &device;
    thread_ = std::thread([this] { run(); });
    watchdog_ = std::thread([this] { watch(); });
  }
  if (rehearsal) {
    token->announce.key = {0, text('\0', "rehearsal ", plan.self), rehearsals_++};
    token->announce.parties = {plan.self};
  }
  Task& task = tasks_.emplace_back(std::move(made));
  try {
    submit(token, [this, &task, is_plain] { is_plain ? on_plain_result(task) : on_token(task); });
    if (is_plain) mailbox_->post([this, &task] { copy_out_plainly(task); });
  } catch (...) {
    tasks_.pop_back();
    throw;
  }
}

void Pipeline::submit(const std::shared_ptr<Exchange>& exchange, Letter next) {
  // Before it is submitted, so that letters come in the order of the verdicts.
  exchange->when_over([mailbox = mailbox_, over = exchange.get(), next = std::move(next)] {
    const Failure failure = over->failure();
    mailbox->post(failure.kind ? [failure] { throw failure; } : next);
  });
  node_->submit(exchange);
}

void Pipeline::after(Stream stream, Letter next) {
  device_->then(stream, [mailbox = mailbox_, next = std::move(next)] { mailbox->post(next); });
}

void Pipeline::on_token(Task& task) {
  const Plan& plan = node_->plan();
  const Announce& announce = task.exchange->announce;
  Verdict verdict;
  const Ranks& group = verdict.key.group = announce.key.group;
  verdict.op = announce.op;
  verdict.members = task.exchange->members = task.token->members;
  if (task.token->wait(0) == KPS_CANCELLED) return finish(task, KPS_CANCELLED);
  const bool is_whole = group.empty() || group == plan.workers_beside(plan.self);
  if (!cliques_ && !task.rehearsal && is_whole &&
      int(verdict.members.size()) == plan.count_of(group)) {
    Cliques formed = form_cliques(*node_, *device_, group);
    std::lock_guard lock(mutex_);
    cliques_ = std::move(formed);
  }
  task.matched = running_time();
  const Pieces pieces(plan, Match(plan, verdict), announce,
                      cliques_ && task.token->dilution == 1 ? cliques_->hosts : std::set<int>());
  task.slice = pieces.slice();
  if (!pieces.uses_nccl()) {
    device_->wait(out_, task.ready);
  } else {
    Communicator& nccl = *cliques_->own;
    device_->wait(nccl_, task.ready);
    if (pieces.needs_only_nccl()) {
      nccl.all_reduce(task.buffer, announce.bytes, announce.dtype, announce.op, nccl_);
      return after(nccl_, [this, &task] { finish(task, KPS_DONE); });
    }
    // As in the reduce through shared memory, only a host of 16-bit floats sends its mean.
    const int op = announce.op == KPS_MEAN && !is_half(announce.dtype) ? KPS_SUM : announce.op;
    nccl.reduce_scatter(task.buffer, task.slice, announce.dtype, op, nccl_);
    device_->wait(out_, device_->record(nccl_));
  }
  for (const Pieces::Piece& piece : pieces.own()) {
    copy_out(task, piece, pieces.uses_nccl() ? cliques_->own->size : 1);
  }
  if (pieces.own().empty()) on_pieces_done(task);
}

std::shared_ptr<Exchange> Pipeline::part_of(const Task& task, const std::string& what) const {
  const auto part = std::make_shared<Exchange>();
  Announce& announce = part->announce = task.token->announce;
  announce.key.name += '\0' + what;
  announce.tensors.resize(1);                      // The token has compared them all.
  if (announce.scatters()) announce.argument = 0;  // A piece knows no rows, so all get the whole.
  part->dilution = task.token->dilution;
  return part;
}

void Pipeline::copy_out(Task& task, const Pieces::Piece& piece, int weight) {
  const uint64_t offset = piece.range.begin;
  const auto part = task.pieces[offset] = part_of(task, text("piece ", offset));
  part->announce.parties = piece.parties;
  part->announce.weight = weight;
  // Each piece has residuals of its own. The callers' numbers leave these bits free.
  if (part->announce.stream != 0) part->announce.stream ^= offset / 64 << 32;
  part->announce.bytes = piece.range.size();
  part->input = part->output = device_->pinned(piece.range.size());
  device_->copy(part->input.data(), task.buffer + offset, piece.range.size(), out_);
  // A rehearsal's result is its input, so a lost copy would not show otherwise.
  if (task.rehearsal) device_->fill(task.buffer + offset, 0xff, piece.range.size(), out_);
  after(out_, [this, &task, offset] {
    task.pieces.at(offset)->inspect_input();
    submit(task.pieces.at(offset), [this, &task, offset] { copy_back(task, offset); });
  });
}

void Pipeline::copy_back(Task& task, uint64_t offset) {
  const Bytes& result = task.pieces.at(offset)->output;
  device_->copy(task.buffer + offset, result.data(), result.size(), back_);
  after(back_, [this, &task, offset] {
    task.pieces.erase(offset);
    if (task.pieces.empty()) on_pieces_done(task);
  });
}

void Pipeline::on_pieces_done(Task& task) {
  if (task.slice == 0) return finish(task, KPS_DONE);
  const Plan& plan = node_->plan();
  const auto token = part_of(task, text("host ", plan.tasks[plan.self].host));
  const std::vector<int>& beside = plan.workers_beside(plan.self);
  token->announce.parties.assign(beside.begin(), beside.end());
  submit(token, [this, &task] {
    cliques_->own->all_gather(task.buffer, task.slice, nccl_);
    after(nccl_, [this, &task] { finish(task, KPS_DONE); });
  });
}

void Pipeline::copy_out_plainly(Task& task) {
  const std::shared_ptr<Exchange> whole = task.pieces[0] = task.token;
  task.matched = running_time();
  whole->input = whole->output = device_->pinned(task.exchange->announce.bytes);
  device_->wait(out_, task.ready);
  device_->copy(whole->input.data(), task.buffer, whole->input.size(), out_);
  after(out_, [this, &task, whole] {
    task.matched = 0;  // The negotiator has the deadline from here on.
    whole->inspect_input();
    node_->release(*whole);
  });
}

void Pipeline::on_plain_result(Task& task) {
  task.exchange->members = task.token->members;
  if (task.token->wait(0) == KPS_CANCELLED) return finish(task, KPS_CANCELLED);
  task.matched = running_time();
  copy_back(task, 0);
}

void Pipeline::finish(Task& task, int outcome) {
  if (task.slice > 0) cliques_->own->check();  // Aborted work also lets its stream go on.
  const std::shared_ptr<Exchange> exchange = task.exchange;
  {
    std::lock_guard lock(mutex_);
    tasks_.remove_if([&](const Task& other) { return &other == &task; });
  }
  exchange->finish(outcome);
}

void Pipeline::run() {
  leave_signals_to_python();
  pthread_setname_np(pthread_self(), "kps-gpu");
  try {
    device_->activate();
    for (double due = 0;;) {
      for (const Letter& letter : mailbox_->collect(kCheckSeconds)) letter();
      if (const double time = running_time(); time >= due) {
        due = time + kCheckSeconds;
        check(time);
      }
    }
  } catch (...) {
    fail(current_failure());
  }
}

void Pipeline::check(double time) {
  if (const Failure failure = node_->failure(); failure.kind) throw failure;
  {
    std::lock_guard lock(mutex_);
    if (tasks_.empty()) return;
    const Plan& plan = node_->plan();
    for (const Task& task : tasks_) {
      // After the negotiator's deadline, which can say more.
      if (task.matched == 0 ||
          time - task.matched <
              std::max(plan.stall_timeout, task.exchange->announce.timeout) + plan.peer_timeout)
        continue;
      throw Failure(KPS_DEADLINE, text("The GPU has not finished ", describe(task.token->announce),
                                       " in ", plan.stall_timeout, " s."));
    }
  }
  for (Stream stream : {out_, back_, nccl_}) device_->is_idle(stream);
  if (cliques_ && cliques_->own) cliques_->own->check();
}

// The pipeline's thread may be polling an NCCL call that waits for a lost peer.
void Pipeline::watch() {
  leave_signals_to_python();
  while (node_->await_state(KPS_CLOSED, 3600) != KPS_CLOSED) continue;
  mailbox_->post([] { throw Failure(KPS_CONFIG, "This task has left the job."); });
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Communicator> nccl = cliques_ ? cliques_->own : nullptr;
  lock.unlock();
  if (nccl) nccl->abort();
}

void Pipeline::fail(Failure failure) {
  const Plan& plan = node_->plan();
  std::list<Task> tasks;
  {
    std::lock_guard lock(mutex_);
    failure_ = failure;
    tasks.swap(tasks_);
  }
  const auto rehearses = [](const Task& task) { return task.rehearsal; };
  const bool concerns_others = tasks.empty() || !std::all_of(tasks.begin(), tasks.end(), rehearses);
  if (concerns_others && !node_->failure().kind) {
    node_->await_state(KPS_CLOSED, kGraceSeconds);
    node_->abort(failure.kind, text(plan.who(plan.self), " has a fault on its GPU. ",
                                    failure.message, "\n  Run `kps doctor` on that host."));
    node_->await_state(KPS_CLOSED, plan.peer_timeout);
  }
  if (node_->failure().kind) failure = node_->failure();
  if (cliques_ && cliques_->own) cliques_->own->abort();

  // The buffers go back to their owners, so what is queued on them must end first.
  const auto drained = std::make_shared<Mailbox>();
  for (Stream stream : {nccl_, out_, back_}) {
    try {
      device_->then(stream, [drained] { drained->post({}); });
      const double due = running_time() + plan.peer_timeout;
      while (drained->collect(kCheckSeconds).empty() && running_time() < due)
        device_->is_idle(stream);
    } catch (const Failure&) {  // A device that has failed runs nothing more.
    }
    device_->close(stream);
  }
  for (Task& task : tasks) task.exchange->finish(KPS_FAILED, failure);
}

void Pipeline::stop() {
  std::unique_lock lock(mutex_);
  if (!failure_) failure_.emplace(KPS_CONFIG, "This task has left the job.");
  std::thread threads[] = {std::move(watchdog_), std::move(thread_)};
  lock.unlock();
  for (std::thread& thread : threads) thread.joinable() ? thread.join() : void();
}

}  // namespace kps
