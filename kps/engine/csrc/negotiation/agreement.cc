#include "negotiation/agreement.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>

#include "base/failure.h"
#include "base/json.h"
#include "base/serial.h"
#include "base/siphash.h"

namespace kps {
namespace {

std::string operation_of(const Announce& announce) {
  static const char* const kNames[] = {"sum",        "mean",    "min",         "max",
                                       "broadcast",  "gather",  "sparse mean", "all-to-all in XLA",
                                       "all-to-all", "barrier", "check"};
  if (announce.op >= KPS_UPDATE) {
    return "an asynchronous update with max_staleness=" +
           (announce.argument < 0 ? "None" : text(announce.argument));
  }
  if (announce.op != KPS_BROADCAST) return kNames[std::clamp(announce.op, 0, int{KPS_ALIKE})];
  return text("broadcast from rank ", announce.argument);
}

std::string compression_of(const Announce& announce) {
  static const char* const kNames[] = {"None", "FP16",    "BF16",     "OneBit",
                                       "TopK", "RandomK", "Dithering"};
  const auto [kind, parameter] = announce.codec;
  const std::string name = kNames[std::clamp(kind, 0, int{KPS_DITHERING})];
  return kind == KPS_UNCOMPRESSED ? name
                                  : text(name, "(", kind >= KPS_TOP_K ? text(parameter) : "", ")");
}

class Comparison {
 public:
  Comparison(const Plan& plan, const Announcements& all) : plan_(plan), all_(all) {}

  template <typename Aspect>
  bool differ(Aspect aspect) const {
    const auto& first = aspect(all_.begin()->second);
    return std::any_of(std::next(all_.begin()), all_.end(),
                       [&](const auto& other) { return aspect(other.second) != first; });
  }

  [[noreturn]] void fail(const std::string& what,
                         const std::function<std::string(const Announce&)>& say,
                         const char* advice) const {
    std::vector<std::pair<std::string, std::vector<int>>> sides;
    for (const auto& [rank, announce] : all_) {
      const std::string said = say(announce);
      auto side =
          std::find_if(sides.begin(), sides.end(), [&](auto& s) { return s.first == said; });
      if (side == sides.end()) side = sides.insert(side, {said, {}});
      side->second.push_back(rank);
    }
    std::string message =
        text("Workers disagree on ", what, " in ", describe(all_.begin()->second), ".");
    for (const auto& [said, ranks] : sides) message += text("\n  ", plan_.names(ranks), ": ", said);
    throw Failure(KPS_MISMATCH, text(message, "\n  ", advice));
  }

 private:
  const Plan& plan_;
  const Announcements& all_;
};

std::vector<float> floats_of(const Announce& announce) {
  std::vector<float> values(announce.data.size() / sizeof(float));
  std::copy_n(announce.data.data(), values.size() * sizeof(float),
              reinterpret_cast<char*>(values.data()));
  return values;
}

// Hosts that differ in hardware or threads round differently, which is no reason to stop.
void check_alike(const Plan& plan, const Announcements& all) {
  const auto& [first_rank, first] = *all.begin();
  const std::vector<float> reference = floats_of(first);
  float largest = 0;
  for (float value : reference) largest = std::max(largest, std::abs(value));
  const auto near = [&](float a, float b) { return !(std::abs(a - b) > 1e-4f * largest); };
  std::vector<int> others;
  for (const auto& [rank, announce] : all) {
    const std::vector<float> values = floats_of(announce);
    if (!std::equal(values.begin(), values.end(), reference.begin(), reference.end(), near)) {
      others.push_back(rank);
    }
  }
  if (others.empty()) return;
  throw Failure(KPS_MISMATCH, text("The", first.title.substr(first.title.rfind(' ')), " of ",
                                   plan.names(others), " differ from those of ",
                                   plan.who(first_rank), ".\n  ", first.tensors.at(0).label));
}

}  // namespace

std::string describe(const Announce& announce) {
  const Key& key = announce.key;
  if (announce.op == KPS_BARRIER || announce.op == KPS_ASK) return announce.title;
  std::string name = key.name.c_str();
  if (announce.is_last_words()) name.erase(0, sizeof KPS_LAST_WORDS);  // It is no user's.
  return text(announce.title, name.empty() ? "" : " '" + name + "'",
              key.group.empty() ? "" : " in group " + listed(key.group), " (call ", key.count + 1,
              key.round ? text(" of round ", key.round) : "", ")");
}

void check_agreement(const Plan& plan, const Announcements& announcements) {
  const Comparison all(plan, announcements);
  // First, since it also decides the buckets, and with those the titles.
  if (all.differ([](const Announce& a) { return std::pair(a.codec.kind, a.codec.parameter); })) {
    all.fail("the compression", compression_of, "Pass the same compression on every worker.");
  }
  const auto title = [](const Announce& a) -> const std::string& { return a.title; };
  if (all.differ(title)) {
    all.fail("what comes next", title, kSameCalls);
  }
  if (all.differ([](const Announce& a) { return std::pair(a.op, a.argument); })) {
    all.fail("the operation", operation_of, "Pass the same arguments on every worker.");
  }
  const auto place = [](const Announce& a) {
    return a.on_device ? "on the GPU" : "in host memory";
  };
  if (all.differ([](const Announce& a) { return a.on_device; })) {
    all.fail("where the data is", place,
             "Pass tensors on every worker or arrays on every worker, with the same jit_compile.");
  }
  const std::vector<TensorInfo>& tensors = announcements.begin()->second.tensors;
  const auto count = [](const Announce& a) { return a.tensors.size(); };
  if (all.differ(count)) {
    all.fail(
        "the number of tensors", [&](const Announce& a) { return text(count(a)); },
        "Every worker must pass the same tensors, or build the same model.");
  }
  for (size_t i = 0; i < tensors.size(); ++i) {
    const auto form = [&](const Announce& a) -> const std::string& { return a.tensors[i].form; };
    if (all.differ(form)) {
      all.fail(tensors[i].label.empty() ? text("tensor ", i) : tensors[i].label, form,
               "It must have the same shape and dtype on every worker.");
    }
  }
  const auto owners = [](const Announce& a) {
    std::vector<Holding> holdings = a.holdings;
    Writer described;
    described(holdings);
    return text("division ", siphash({}, described.written()) % 100000);
  };
  if (all.differ(owners)) all.fail("who owns what", owners, "Build the same optimizer on all.");
  if (announcements.begin()->second.op == KPS_ALIKE) check_alike(plan, announcements);
}

}  // namespace kps
