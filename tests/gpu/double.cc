// A test double for the CUDA runtime and NCCL, as one shared library. Device memory is host memory.
// Each stream is a thread that dawdles at random, so nothing orders two streams but events. The
// null stream alone runs its work at once. NCCL's ranks meet in shared memory.
// A call that breaks one of NVIDIA's rules ends the process.
#include "double.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <future>
#include <optional>
#include <random>
#include <thread>

#include "base/mailbox.h"
#include "gpu/nvidia.h"
#include "kernels/half.h"

using namespace kps::nvidia;

namespace {

constexpr int kLaunchFailure = 719, kSystemError = 2, kInvalidUsage = 5;

std::atomic<Fault> fault{Fault::kNone};
std::atomic<int> streams_made{0}, deaf_stream{-1};
std::atomic<uint64_t> pinned_bytes{0}, collectives{0};

std::atomic<int> chosen_device{0};
// A loaded library's usual TLS is allocated and freed under a lock that TSan cannot see.
[[gnu::tls_model("initial-exec")]] thread_local int current_device = 0;

void require(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "BROKEN RULE: %s\n", rule);
  _exit(99);
}

void require_device() { require(current_device == chosen_device, "the wrong device is current"); }

void sleep_micros(int count) { std::this_thread::sleep_for(std::chrono::microseconds(count)); }

struct Stream {
  Stream() : thread([this] { run(); }) {}

  void run() {
    std::minstd_rand random(getpid() * 16 + number);
    while (open) {
      for (const auto& work : queue.collect(1)) {
        if (random() % 4 == 0) sleep_micros(random() % 2000);
        work();
        --pending;
      }
    }
  }

  const int number = streams_made++;
  kps::Mailbox queue;
  std::atomic<int> pending{0};
  bool open = true;
  std::thread thread;
};

int enqueue(void* handle, std::function<void()> work) {
  require_device();
  if (fault == Fault::kDevice) return kLaunchFailure;
  auto* stream = static_cast<Stream*>(handle);
  if (!stream) return work(), 0;
  ++stream->pending;
  stream->queue.post(std::move(work));
  return 0;
}

using Event = std::shared_future<void>;

int record(Event& event, void* stream) {
  const auto reached = std::make_shared<std::promise<void>>();
  event = reached->get_future();
  return enqueue(stream, [reached] { reached->set_value(); });
}

struct Board {
  static constexpr int kMostRanks = 8;
  std::atomic<uint64_t> arrivals;
  uint64_t calls[kMostRanks];  // What each rank thinks that it is doing.
  uint8_t data[kMostRanks][64 << 20];
};

// Expires when the calling thread ends.
std::weak_ptr<void> life_of_this_thread() {
  [[gnu::tls_model("initial-exec")]] thread_local const auto life = std::make_shared<char>();
  return life;
}

struct Communicator {
  void require_first_caller() const {
    require(!first_caller || !first_caller->expired(),
            "the thread that made a communicator's first collective has ended before it");
  }

  bool meet() {
    const uint64_t due = ++meetings * size;
    for (++board->arrivals; board->arrivals < due; sleep_micros(100)) {
      if (error) return false;
    }
    return true;
  }

  // Shows `input` to all ranks, and runs `read` while all inputs are on the board.
  int collective(uint64_t call, const void* input, size_t bytes, void* stream,
                 std::function<void()> read) {
    require_device();
    require(!unfinished, "NCCL is called while a call is in progress");
    if (!first_caller) first_caller = life_of_this_thread();
    require_first_caller();
    ++collectives;
    const auto work = [=] {
      if (error) return;
      std::memcpy(board->data[rank], input, bytes);
      board->calls[rank] = call + 4 * bytes;
      if (!meet()) return;
      if (std::count(board->calls, board->calls + size, board->calls[rank]) < size) {
        error = kInvalidUsage;
        return;
      }
      read();
      meet();
    };
    unfinished = [=] { return enqueue(stream, work); };  // Only a poll queues it.
    return kInProgress;
  }

  // From the last rank down, since NCCL promises no order.
  template <typename Stored, typename Widen, typename Narrow>
  void combine(void* output, size_t first, size_t count, int op, Widen widen, Narrow narrow) {
    for (size_t i = 0; i < count; ++i) {
      const auto of = [&](int r) {
        return widen(reinterpret_cast<Stored*>(board->data[r])[first + i]);
      };
      auto value = of(size - 1);
      for (int r = size - 2; r >= (fault == Fault::kNcclSums); --r) {
        value = op == kMax   ? std::max(value, of(r))
                : op == kMin ? std::min(value, of(r))
                             : value + of(r);
      }
      static_cast<Stored*>(output)[i] = narrow(op == kAvg ? value / size : value);
    }
  }

  void combine(void* output, size_t first, size_t count, int type, int op) {
    const auto same = [](auto value) { return value; };
    switch (type) {
      case kFloat16:
        return combine<uint16_t>(output, first, count, op, kps::from_float16, kps::to_float16);
      case kBfloat16:
        return combine<uint16_t>(output, first, count, op, kps::from_bfloat16, kps::to_bfloat16);
      case kFloat32: return combine<float>(output, first, count, op, same, same);
      case kFloat64: return combine<double>(output, first, count, op, same, same);
      case kInt32: return combine<int32_t>(output, first, count, op, same, same);
      case kInt64: return combine<int64_t>(output, first, count, op, same, same);
      default: error = kInvalidUsage;
    }
  }

  Board* board;
  int size, rank;
  uint64_t meetings = 0;
  std::atomic<int> error{0};
  std::function<int()> unfinished = {};
  bool is_blocking = false, is_freed = false;
  std::optional<std::weak_ptr<void>> first_caller = {};
};

size_t size_of(int type) {
  if (type == kFloat64 || type == kInt64) return 8;
  return type == kUint8 ? 1 : type == kFloat16 || type == kBfloat16 ? 2 : 4;
}

}  // namespace

extern "C" {

void double_set_fault(Fault chosen) { fault = chosen; }
void double_ignore_waits_on(int stream) { deaf_stream = stream; }
uint64_t double_pinned_bytes() { return pinned_bytes; }
uint64_t double_collectives() { return collectives; }

int cudaSetDevice(int ordinal) {
  if (ordinal >= Board::kMostRanks) return 101;
  chosen_device = current_device = ordinal;
  return 0;
}
int cudaDeviceGetPCIBusId(char* id, int size, int ordinal) {
  return std::snprintf(id, size, "0000:%02x:00.0", ordinal) < 0;
}
const char* cudaGetErrorString(int) { return "unspecified launch failure"; }
int cudaGetLastError() { return 0; }
int cudaMalloc(void** memory, size_t bytes) {
  return require_device(), !(*memory = std::malloc(bytes));
}
int cudaHostAlloc(void** memory, size_t bytes, unsigned) {
  pinned_bytes += bytes;
  return cudaMalloc(memory, bytes);
}
int cudaMemcpyAsync(void* to, const void* from, size_t bytes, int, void* stream) {
  const bool spoils = fault == Fault::kCopies && stream;
  return enqueue(stream, [=] { std::memcpy(to, from, spoils ? bytes / 2 : bytes); });
}
int cudaMemsetAsync(void* to, int value, size_t bytes, void* stream) {
  return enqueue(stream, [=] { std::memset(to, value, bytes); });
}
int cudaStreamCreateWithFlags(void** stream, unsigned) {
  return require_device(), !(*stream = new Stream);
}
int cudaStreamDestroy(void* handle) {
  auto* stream = static_cast<Stream*>(handle);
  stream->queue.post([stream] { stream->open = false; });
  stream->thread.detach();
  return 0;
}
int cudaStreamQuery(void* stream) {
  if (fault == Fault::kDevice) return kLaunchFailure;
  return static_cast<Stream*>(stream)->pending ? kNotReady : 0;
}
int cudaStreamSynchronize(void* stream) {
  Event event;
  const int result = record(event, stream);
  if (result == 0) event.wait();
  return result;
}
int cudaStreamWaitEvent(void* stream, void* event, unsigned) {
  if (static_cast<Stream*>(stream)->number == deaf_stream) return 0;
  return enqueue(stream, [recorded = *static_cast<Event*>(event)] { recorded.wait(); });
}
int cudaLaunchHostFunc(void* stream, void (*function)(void*), void* argument) {
  return enqueue(stream, [=] { function(argument); });
}
int cudaEventCreateWithFlags(void** event, unsigned) { return !(*event = new Event); }
int cudaEventRecord(void* event, void* stream) {
  return record(*static_cast<Event*>(event), stream);
}
int cudaEventDestroy(void* event) { return delete static_cast<Event*>(event), 0; }

const char* ncclGetErrorString(int result) {
  return result == kInvalidUsage ? "the ranks made different calls" : "system error";
}
int ncclGetUniqueId(UniqueId* id) {
  const int file = memfd_create("nccl", MFD_CLOEXEC);
  *id = {};
  std::snprintf(id->bytes, sizeof id->bytes, "/proc/%d/fd/%d", getpid(), file);
  return ftruncate(file, sizeof(Board)) ? kSystemError : 0;
}
int ncclCommInitRankConfig(void** handle, int size, UniqueId id, int rank, Config* config) {
  require_device();
  const int file = open(id.bytes, O_RDWR);
  void* board = mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  if (board == MAP_FAILED) return kSystemError;
  auto* made = new Communicator{static_cast<Board*>(board), size, rank, 1};
  made->is_blocking = config->blocking;
  made->board->arrivals += fault != Fault::kNcclHangs;
  made->unfinished = [=] { return made->board->arrivals < uint64_t(size) ? kInProgress : 0; };
  *handle = made;
  return kInProgress;
}
int ncclCommGetAsyncError(void* handle, int* state) {
  auto* own = static_cast<Communicator*>(handle);
  require(!own->is_freed, "a communicator is used after its abort");
  *state = own->unfinished ? own->unfinished() : own->error.load();
  if (*state != kInProgress) own->unfinished = {};
  return 0;
}
int ncclCommAbort(void* handle) {
  auto* own = static_cast<Communicator*>(handle);
  require_device();
  require(!own->is_blocking, "a blocking communicator is aborted");
  own->require_first_caller();
  own->is_freed = true;
  own->error = kSystemError;
  while (fault == Fault::kAbortHangs) sleep_micros(100'000);
  return 0;
}
int ncclAllReduce(const void* in, void* out, size_t count, int type, int op, void* handle,
                  void* stream) {
  auto* own = static_cast<Communicator*>(handle);
  return own->collective(0, in, count * size_of(type), stream,
                         [=] { own->combine(out, 0, count, type, op); });
}
int ncclReduceScatter(const void* in, void* out, size_t count, int type, int op, void* handle,
                      void* stream) {
  auto* own = static_cast<Communicator*>(handle);
  return own->collective(1, in, own->size * count * size_of(type), stream,
                         [=] { own->combine(out, own->rank * count, count, type, op); });
}
int ncclAllGather(const void* in, void* out, size_t count, int type, void* handle, void* stream) {
  auto* own = static_cast<Communicator*>(handle);
  const size_t bytes = count * size_of(type);
  return own->collective(2, in, bytes, stream, [=] {
    for (int r = 0; r < own->size; ++r) {
      std::memcpy(static_cast<uint8_t*>(out) + r * bytes, own->board->data[r], bytes);
    }
  });
}

}  // extern "C"

#define KPS_AS_DECLARED(name, type) static_assert(std::is_same_v<decltype(name), type>);
KPS_CUDA_FUNCTIONS(KPS_AS_DECLARED)
KPS_NCCL_FUNCTIONS(KPS_AS_DECLARED)
