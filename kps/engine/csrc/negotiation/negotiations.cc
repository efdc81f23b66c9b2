#include "negotiation/negotiations.h"

#include <utility>

#include "base/json.h"
#include "base/serial.h"

namespace kps {

constexpr size_t kMostDisputes = 1024;

Negotiator& Negotiations::of(const Ranks& group) {
  return by_group_.try_emplace(group, plan_, transport_, common_, group).first->second;
}

void Negotiations::on_dispute(const Recall& recall) {
  if (disputed_.size() >= kMostDisputes) disputed_.clear();
  if (!disputed_.insert(recall.id).second) return;
  const Bytes message = encode(recall);
  for (int rank : plan_.members_of(recall.group)) transport_.tell(rank, Type::kRecall, message);
}

void Negotiations::on_leave(int rank, bool stays) {
  const std::vector<int>& beside = plan_.workers_beside(rank);
  common_.left.insert(rank);
  // Rank 0 goes last, because schedulers take its end for the end of the job. And the others'
  // asynchronous updates need every server.
  if (rank == kNegotiator || common_.has_weights) {
    common_.held.insert(rank);
    if (plan_.self == kNegotiator) done_since_ = done_warned_ = running_time();
  } else if (stays) {  // For as long as a ps task would.
    common_.held.insert(rank);
  } else if (rank == beside[0]) {  // It negotiates for the groups within its host.
    common_.held.insert(rank);
    held_for_host_.insert(rank);
  } else if (plan_.self == kNegotiator) {
    transport_.tell(rank, Type::kRelease);
  }
  const auto has_left = [&](int other) { return common_.left.count(other); };
  if (plan_.self == kNegotiator && std::all_of(beside.begin(), beside.end(), has_left) &&
      held_for_host_.erase(beside[0]) && common_.held.erase(beside[0])) {
    transport_.tell(beside[0], Type::kRelease);
  }
  for (auto& entry : by_group_) entry.second.on_leave();
  if (plan_.self == kNegotiator && int(common_.left.size()) == plan_.worker_count) {
    release_the_rest();
  }
}

bool Negotiations::outlived_the_released() const {
  for (int task = kNegotiator + 1; task < plan_.task_count(); ++task) {
    const bool is_released = common_.left.count(task) || !plan_.is_worker(task);
    if (is_released && !transport_.has_left(task)) return false;
  }
  return true;
}

void Negotiations::release_the_rest() {
  done_since_.reset();
  for (int task = plan_.worker_count; task < plan_.task_count(); ++task) {
    transport_.tell(task, Type::kRelease);
  }
  for (int rank : std::exchange(common_.held, {})) transport_.tell(rank, Type::kRelease);
}

std::string Negotiations::account() const {
  std::vector<std::string> waits;
  for (const auto& entry : by_group_) {
    for (std::string& wait : entry.second.waits()) waits.push_back(std::move(wait));
  }
  return text(R"({"left":)", listed(common_.left), R"(,"waits":)", listed(waits), "}");
}

void Negotiations::tick() {
  for (auto& entry : by_group_) entry.second.tick();
  if (!done_since_) return;
  const double time = running_time(), idle = time - std::max(*done_since_, common_.ruled);
  const bool expired = idle > plan_.stall_timeout;
  if (!expired && std::min(idle, time - done_warned_) < warning_interval(plan_)) return;
  done_warned_ = time;
  std::vector<int> running;
  for (int rank : plan_.everyone) {
    if (!common_.left.count(rank)) running.push_back(rank);
  }
  const int first = *common_.held.begin();
  transport_.tell(first, Type::kWarning,
                  Bytes::copy_of(text(plan_.tasks[first].name, " has finished, and ",
                                      expired ? "no longer waits" : "waits", " for ",
                                      plan_.names(running), " to finish too.")));
  if (expired) release_the_rest();
}

}  // namespace kps
