#pragma once

#include <map>

#include "rdma/endpoint.h"
#include "rdma/region.h"
#include "transport/channel.h"

namespace kps {

// Small messages over one endpoint, which carry a stream of bytes to and from each peer. Each has
// its place in the stream, since a provider may reorder them. It also has a token that only its
// sender was told, since anyone may send to an endpoint.
class Messenger {
 public:
  static constexpr uint64_t kMessageBytes = 8 << 10;  // One packet on EFA.
  static constexpr uint64_t kMemoryBytes = 2 << 20;

  struct Stream {
    void fail(const std::string& why);

    uint64_t own_token = 0, their_token = 0;
    std::optional<Endpoint::Remote> remote;
    std::map<uint64_t, std::string> inbox;  // By place.
    int unfinished = 0;                     // Messages on their way out.
    bool is_blocked = false;                // Until the next `progress`.
    std::string fault;
    double faulted = 0;
  };

  // `memory` is a part of the endpoint's.
  Messenger(Endpoint& endpoint, const Bytes& memory);

  Stream& add_stream();
  // Sends the first bytes of `pieces`, and returns how many.
  uint64_t send(Stream& stream, uint64_t place, const IoList& pieces);
  // Acts on the endpoint's completions, and returns whether there were any.
  bool progress();

 private:
  void receive_into(const Bytes& buffer);

  Endpoint& endpoint_;
  Region region_;
  std::vector<Bytes> idle_;             // Buffers that the card is still to be given.
  std::map<uint64_t, Stream> streams_;  // By own token.
};

// A link's bytes go this way as soon as the peer's address is known. Its socket then only tells of
// the peer's end.
class RdmaChannel final : public Channel {
 public:
  RdmaChannel(Channel&& socket, Messenger& messenger, Messenger::Stream& stream)
      : Channel(std::move(socket)), messenger_(messenger), stream_(stream) {}

  Moved write(const IoList& pieces) override;
  Moved read(const IoList& pieces) override;
  bool takes_output() const override { return !stream_.is_blocked; }
  bool holds_input() const override;
  void on_readable() override { is_socket_readable_ = true; }
  void finish() override {}  // The socket's end could overtake the last messages.

 private:
  Messenger& messenger_;
  Messenger::Stream& stream_;
  bool is_socket_readable_ = false;
};

}  // namespace kps
