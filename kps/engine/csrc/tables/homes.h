#pragma once

#include <vector>

#include "kps_tables.h"
#include "transport/plan.h"

namespace kps {

// Which tasks hold each bucket of a table. Every task works it out alike, and a change of servers
// moves few buckets. Reads go to a bucket's first home.
struct Homes {
  Homes() = default;
  Homes(const Plan* plan, const kps_table& table);  // With no plan, all is here.

  std::vector<int> tasks;                   // Those that hold any.
  std::vector<std::vector<int>> of_bucket;  // As positions in `tasks`.
};

}  // namespace kps
