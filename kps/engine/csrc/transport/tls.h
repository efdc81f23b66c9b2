#pragma once

#include <array>
#include <memory>
#include <optional>

#include "transport/channel.h"
#include "transport/records.h"

namespace kps {

using TlsKey = std::array<uint8_t, 32>;

// An encrypted stream. It begins with a TLS 1.3 handshake, which has the job's key as a pre-shared
// one and an ephemeral key exchange on top of it. The data then travels in records of kps's own,
// under keys that are exported from that session. OpenSSL's records would cost four more copies.
class TlsChannel final : public Channel {
 public:
  TlsChannel(Fd fd, const TlsKey& key, bool dials);
  // Throws unless OpenSSL is there, and will do all that is asked of it.
  static void check_library();

  Moved write(const IoList& pieces) override;
  Moved read(const IoList& pieces) override;
  bool takes_output() const override { return sealer_.has_value(); }
  bool holds_output() const override { return out_.size() > 0; }
  bool holds_input() const override { return opened_.size > 0 || whole_record() > 0; }

 private:
  // Bytes on their way to or from the socket.
  struct Buffer {
    static constexpr size_t kBytes = 4 * kMostRecordBytes;
    std::unique_ptr<uint8_t[]> memory{new uint8_t[kBytes]};
    size_t begin = 0, end = 0;

    uint8_t* data() const { return memory.get() + begin; }
    size_t size() const { return end - begin; }
    void drop(size_t bytes) { (begin += bytes) == end ? void(begin = end = 0) : void(); }
  };

  size_t whole_record() const;  // The size of the next one, or zero if not all of it has come.
  bool shake_hands();
  Moved send_records();
  Moved receive_records();

  const openssl::Library& lib_ = openssl::library();
  const TlsKey key_;
  const bool dials_;
  std::unique_ptr<openssl::Ssl, void (*)(openssl::Ssl*)> ssl_{nullptr, lib_.SSL_free};
  openssl::Bio *from_peer_ = nullptr, *to_peer_ = nullptr;  // Owned by `ssl_`.
  std::optional<RecordCipher> sealer_, opener_;             // Once the handshake is over.
  Buffer out_, in_;
  Span opened_{};  // What is left of a record that was decrypted within `in_`.
};

}  // namespace kps
