// Whether workers mean the same exchange, and how to tell the user when they do not.
#pragma once

#include <map>
#include <string>

#include "exchange/messages.h"
#include "transport/plan.h"

namespace kps {

inline constexpr char kSameCalls[] =
    "Every worker must make the same kps calls in the same order, on the same model, and pass the "
    "same kps callbacks.\n  So `if kps.rank() == 0` must hold no collective, and no fit or "
    "evaluate with a kps callback.";

inline constexpr char kSameGroups[] =
    "It sums or relays for that group. Call kps.group on every worker, also on those that are no "
    "members. They then stay until all have finished.";

using Announcements = std::map<int, Announce>;  // By rank.

// "push_pull 'loss' (call 3)"
std::string describe(const Announce& announce);

// Throws a KPS_MISMATCH that names the first difference and who is on each side of it.
void check_agreement(const Plan& plan, const Announcements& announcements);

}  // namespace kps
