#include "tables/homes.h"

#include <numeric>
#include <tuple>

#include "base/failure.h"
#include "tables/keys.h"

namespace kps {

// Rendezvous hashing with bounded loads: a bucket goes to the holder that it ranks highest, of
// those that are not full. A copy goes to another host if it can.
Homes::Homes(const Plan* plan, const kps_table& table) : of_bucket(buckets_of(table)) {
  if (!plan) {
    tasks = {KPS_HERE};
    of_bucket.assign(of_bucket.size(), {0});
    return;
  }
  const std::vector<int>& holders = plan->holders;
  if (holders.empty()) throw Failure(KPS_CONFIG, "No task of this job holds tables.");
  std::vector<uint64_t> marks;
  for (int task : holders) {
    const std::string& name = plan->tasks[task].name;
    marks.push_back(std::accumulate(name.begin(), name.end(), mix(table.id),
                                    [](uint64_t hash, uint8_t c) { return mix(hash + c); }));
  }
  const size_t fair = (of_bucket.size() + holders.size() - 1) / holders.size();
  for (int copy = 0; copy < std::min<int>(table.replicas, holders.size()); ++copy) {
    std::vector<size_t> loads(holders.size());
    for (size_t bucket = 0; bucket < of_bucket.size(); ++bucket) {
      std::vector<int>& homes = of_bucket[bucket];
      const auto merit = [&](size_t i) {
        bool is_new = true, is_apart = true;
        for (int home : homes) {
          is_new &= tasks[home] != holders[i];
          is_apart &= !plan->same_host(tasks[home], holders[i]);
        }
        return std::tuple(is_new, is_apart, loads[i] < fair, mix(marks[i] + bucket));
      };
      size_t best = 0;
      for (size_t i = 1; i < holders.size(); ++i) best = merit(i) > merit(best) ? i : best;
      ++loads[best];
      homes.push_back(std::find(tasks.begin(), tasks.end(), holders[best]) - tasks.begin());
      if (homes.back() == int(tasks.size())) tasks.push_back(holders[best]);
    }
  }
}

}  // namespace kps
