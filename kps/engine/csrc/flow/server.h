#pragma once

#include <map>
#include <memory>

#include "exchange/match.h"
#include "exchange/pace.h"
#include "exchange/timeline.h"
#include "flow/stream_state.h"
#include "negotiation/offers.h"
#include "transport/transport.h"

namespace kps {

// Sums this task's share of each exchange. Beyond a first window, hosts send only the chunks that
// it asks for. So all send in one order whatever order they started in, the most urgent chunk goes
// next, and memory is bounded.
class Server {
 public:
  Server(const Plan& plan, Transport& transport, Timeline& timeline)
      : plan_(plan),
        transport_(transport),
        timeline_(timeline),
        residuals_(plan),
        weights_(plan),
        offers_(transport),
        load_(plan, plan.self) {}

  void on_match(const std::shared_ptr<const Match>& match, const Offers::Set& offers = {});
  void on_offer(int relay, uint64_t id, Offer offer);
  void on_withdraw(int relay, uint64_t id);
  // Asks for chunks until the window is full.
  void grant();
  Bytes landing(const Header& header);
  void on_push(int relay, const Header& header, Bytes data);

  bool can_grant() const;
  bool idle() const { return jobs_.empty() && chunks_.empty(); }

 private:
  struct Job {
    std::shared_ptr<const Match> match;
    Range left;
    std::map<int, uint64_t> unasked;  // By host: the offset up to which it needs no grant.
    int source = -1;                  // If not negative, it has only the parts from this worker.
    double since = 0;                 // When its first chunk was granted.
    // How much of its last result went over the wire.
    std::shared_ptr<double> density = std::make_shared<double>(1);
  };
  struct Chunk {
    std::shared_ptr<const Match> match;
    Header header;
    std::map<int, Bytes> by_host;
    double job_since;                 // Zero for all but the last chunk of a job.
    std::shared_ptr<double> density;  // That of its job.
    int source;
    size_t hosts = 0;  // How many it concerns.
  };

  using Jobs = std::map<std::pair<int32_t, uint64_t>, Job>;  // By priority, then by age.
  using Place = std::pair<uint64_t, uint64_t>;               // An exchange's id, and an offset.

  static void skip_others(Job& job);
  Jobs::iterator next_job();
  Header next_chunk(const Job& job) const;
  int idlest_lane() const;
  void sum_if_whole(Place place);
  Bytes combine(const Chunk& chunk, bool needs_own);
  Bytes combine_encoded(const Chunk& chunk);

  const Plan& plan_;
  Transport& transport_;
  Timeline& timeline_;
  Residuals residuals_;
  Weights weights_;
  Offers offers_;
  Jobs jobs_;
  uint64_t job_count_ = 0;
  std::map<Place, Chunk> chunks_;
  Load load_;
  std::map<Place, std::map<int, Bytes>> unasked_;  // By host, until their turn comes.
};

}  // namespace kps
