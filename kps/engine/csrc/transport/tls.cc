#include "transport/tls.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/failure.h"

namespace kps {
namespace {

using namespace openssl;

// A piece of this size begins a record, so that the reader knows its place before it decrypts.
constexpr size_t kLargePiece = 8 << 10;
constexpr char kIdentity[] = "kps";

unsigned server_key(Ssl* ssl, const char*, unsigned char* key, unsigned room) {
  if (room < sizeof(TlsKey)) return 0;
  std::memcpy(key, library().SSL_get_ex_data(ssl, 0), sizeof(TlsKey));
  return sizeof(TlsKey);
}

unsigned client_key(Ssl* ssl, const char*, char* identity, unsigned identity_room,
                    unsigned char* key, unsigned room) {
  if (identity_room < sizeof kIdentity) return 0;
  std::memcpy(identity, kIdentity, sizeof kIdentity);
  return server_key(ssl, identity, key, room);
}

Context* new_context() {
  const Library& lib = library();
  Context* context = lib.SSL_CTX_new(lib.TLS_method());
  require(context && lib.SSL_CTX_ctrl(context, kSetLeastVersion, kTls13, nullptr) &&
          lib.SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") &&
          lib.SSL_CTX_set_num_tickets(context, 0));
  lib.SSL_CTX_set_psk_client_callback(context, client_key);
  lib.SSL_CTX_set_psk_server_callback(context, server_key);
  return context;
}

Context* context() {
  static Context* const made = new_context();
  return made;
}

// A place in a list of pieces.
class Cursor {
 public:
  explicit Cursor(const IoList& pieces) : pieces_(pieces) {}

  uint64_t done() const { return done_; }
  uint64_t left() const { return pieces_.bytes - done_; }
  // The next bytes that lie together, of which there must be some.
  Span take(size_t most) {
    const iovec& piece = pieces_.list[index_];
    const Span span{static_cast<uint8_t*>(piece.iov_base) + within_,
                    std::min(most, piece.iov_len - within_)};
    done_ += span.size;
    if ((within_ += span.size) == piece.iov_len) ++index_, within_ = 0;
    return span;
  }
  size_t next_record() const {
    size_t size = pieces_.list[index_].iov_len - within_;
    for (size_t i = index_ + 1; i < pieces_.count && size < kMostPlaintext; ++i) {
      if (pieces_.list[i].iov_len > kLargePiece) break;
      size += pieces_.list[i].iov_len;
    }
    return std::min(size, kMostPlaintext);
  }

 private:
  const IoList& pieces_;
  size_t index_ = 0, within_ = 0;
  uint64_t done_ = 0;
};

}  // namespace

void TlsChannel::check_library() { context(); }

TlsChannel::TlsChannel(Fd fd, const TlsKey& key, bool dials)
    : Channel(std::move(fd)), key_(key), dials_(dials) {
  ssl_.reset(lib_.SSL_new(context()));
  require(ssl_ && lib_.SSL_set_ex_data(ssl_.get(), 0, key_.data()));
  for (Bio** bio : {&from_peer_, &to_peer_}) *bio = lib_.BIO_new(lib_.BIO_s_mem());
  lib_.SSL_set_bio(ssl_.get(), from_peer_, to_peer_);
  require(from_peer_ && to_peer_);
  // No authority is trusted, so a listener that offers a certificate in place of the key fails.
  if (dials) lib_.SSL_set_verify(ssl_.get(), kVerifyPeer, nullptr);
  (dials ? lib_.SSL_set_connect_state : lib_.SSL_set_accept_state)(ssl_.get());
  require(shake_hands());
}

// Returns false if the handshake has failed. What kps's own end says is far less than a buffer.
bool TlsChannel::shake_hands() {
  lib_.ERR_clear_error();
  const int result = lib_.SSL_do_handshake(ssl_.get());
  if (result != 1 && lib_.SSL_get_error(ssl_.get(), result) != kWantRead) return false;
  uint8_t* const room = out_.data() + out_.size();
  out_.end += std::max(lib_.BIO_read(to_peer_, room, Buffer::kBytes - out_.end), 0);
  if (result == 1) {
    sealer_.emplace(ssl_.get(), dials_, /*seals=*/true);
    opener_.emplace(ssl_.get(), !dials_, /*seals=*/false);
  }
  return true;
}

Moved TlsChannel::send_records() {
  if (!holds_output()) return {0, true};
  IoList pieces;
  pieces.add(out_.data(), out_.size());
  Moved moved = Channel::write(pieces);
  out_.drop(std::exchange(moved.bytes, 0));
  return moved;
}

Moved TlsChannel::write(const IoList& pieces) {
  if (Moved earlier = send_records(); !earlier.more || !sealer_) return earlier;
  Cursor source(pieces);
  while (source.left() > 0) {
    const size_t size = source.next_record(), length = size + kRecordTag;
    if (out_.end + kRecordHeader + length > Buffer::kBytes) break;
    uint8_t* to = out_.data() + out_.size();
    const uint8_t header[kRecordHeader] = {23, 3, 3, uint8_t(length >> 8), uint8_t(length)};
    sealer_->begin(header);
    to = std::copy_n(header, kRecordHeader, to);
    for (uint8_t* const end = to + size; to < end;) {
      const Span piece = source.take(end - to);
      sealer_->add(piece.data, to, piece.size);
      to += piece.size;
    }
    sealer_->seal(to);
    out_.end += kRecordHeader + length;
  }
  Moved moved = send_records();
  moved.bytes = source.done();
  return moved;
}

size_t TlsChannel::whole_record() const {
  const size_t size = in_.size() < kRecordHeader ? 0 : record_bytes(in_.data());
  return size <= in_.size() ? size : 0;
}

// The longest record that a header can name must fit behind the place where it begins.
Moved TlsChannel::receive_records() {
  if (in_.begin + kRecordHeader + UINT16_MAX > Buffer::kBytes) {
    std::memmove(in_.memory.get(), in_.data(), in_.size());
    in_.end -= std::exchange(in_.begin, 0);
  }
  IoList pieces;
  pieces.add(in_.data() + in_.size(), Buffer::kBytes - in_.end);
  const Moved moved = Channel::read(pieces);
  in_.end += moved.bytes;
  return moved;
}

// A record is decrypted straight into its place if that is known. It counts only once verified.
Moved TlsChannel::read(const IoList& pieces) {
  Cursor target(pieces);
  for (Moved last{0, true}; target.left() > 0;) {
    if (opened_.size > 0) {
      const Span place = target.take(opened_.size);
      std::memcpy(place.data, opened_.data, place.size);
      opened_ = {opened_.data + place.size, opened_.size - place.size};
      continue;
    }
    const size_t bytes = whole_record();
    if (bytes == 0) {
      if (last.more && (last = receive_records()).bytes > 0) continue;
      return {target.done(), false, last.error};
    }
    uint8_t* const record = in_.data();
    const uint64_t verified = target.done();
    if (!opener_) {
      in_.drop(bytes);
      if (lib_.BIO_write(from_peer_, record, bytes) == int(bytes) && shake_hands()) continue;
      return {0, false, text("TLS: ", last_error()), /*is_forged=*/true};
    }
    if (bytes < kRecordHeader + kRecordTag) return {verified, false, "a record is cut", true};
    uint8_t *from = record + kRecordHeader, *const tag = record + bytes - kRecordTag;
    const bool fits = uint64_t(tag - from) <= target.left();
    if (!fits && verified > 0) break;
    in_.drop(bytes);
    opener_->begin(record);
    for (Span place; from < tag; from += place.size) {
      place = fits ? target.take(tag - from) : opened_ = {from, uint64_t(tag - from)};
      opener_->add(from, place.data, place.size);
    }
    if (opener_->verify(tag)) continue;
    opened_ = {};
    return {verified, false, "a record has a wrong tag", /*is_forged=*/true};
  }
  return {target.done(), true};
}

}  // namespace kps
