// A job with one process for each task, on real GPUs or on the test double. It needs no library
// but the engine, so that it builds on any CUDA machine.
#pragma once

#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstring>
#include <functional>
#include <thread>
#include <vector>

#include "base/failure.h"
#include "gpu/nvidia.h"
#include "kps.h"

#define REQUIRE(condition) \
  ((condition) ? void()    \
               : throw std::runtime_error(kps::text(__FILE__, ":", __LINE__, ": ", #condition)))

constexpr int kPatience = 120;

struct Libraries {
  std::string cuda, nccl;
};

struct Layout {
  std::vector<int> hosts;  // Of the workers, and then of the ps tasks.
  std::vector<int> gpus;   // Of the workers.
  double stall_timeout = kPatience;

  int workers() const { return gpus.size(); }
};

// Forks, since a process that has touched CUDA cannot. A child ends by SIGALRM if it hangs.
inline pid_t spawn(const std::function<int()>& body) {
  std::fflush(nullptr);
  if (const pid_t child = fork()) return child;
  alarm(2 * kPatience);
  int status = 1;
  try {
    status = body();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "FAILED %s\n", error.what());
  }
  std::fflush(nullptr);
  _exit(status);
}

inline int status_of(pid_t child) {
  int status;
  waitpid(child, &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

// Says why if there is none.
inline int count_gpus(const Libraries& libraries) {
  return status_of(spawn([&] {
    int count = 0;
    try {
      const kps::nvidia::Cuda cuda(libraries.cuda);
      int result;
      while ((result = cuda.cudaSetDevice(count)) == 0) ++count;
      if (count == 0) throw std::runtime_error(cuda.cudaGetErrorString(result));
    } catch (const std::exception& error) {
      std::printf("Skipped, since there is no GPU: %s\n", error.what());
    }
    return count;
  }));
}

// One worker's view of the job, with a stream that stands for TensorFlow's.
struct Worker {
  void* allocate(size_t bytes) const {
    void* memory;
    REQUIRE(cuda.cudaMalloc(&memory, bytes) == 0);
    return memory;
  }
  float* pinned(size_t count) const {
    void* memory;
    REQUIRE(cuda.cudaHostAlloc(&memory, 4 * count, 0) == 0);
    return static_cast<float*>(memory);
  }
  void copy(void* to, const void* from, size_t bytes) const {
    REQUIRE(cuda.cudaMemcpyAsync(to, from, bytes, kps::nvidia::kMemcpyDefault, stream) == 0);
  }
  void finish() const { REQUIRE(cuda.cudaStreamSynchronize(stream) == 0); }

  // The `count` floats at `data`, as two tensors.
  kps_exchange* start(const std::string& name, int op, void* data, int64_t count,
                      void* buffer) const {
    const int64_t lengths[] = {count / 3, count - count / 3};
    const kps_tensor tensors[] = {
        {data, nullptr, uint64_t(4 * lengths[0]), "float32", lengths, 1, "", ""},
        {static_cast<float*>(data) + lengths[0], nullptr, uint64_t(4 * lengths[1]), "float32",
         lengths + 1, 1, "", ""}};
    kps_request request{};
    request.name = name.c_str();
    request.title = "test";
    request.op = op;
    request.dtype = KPS_FLOAT32;
    request.tensor_count = 2;
    request.argument = op == KPS_BROADCAST;
    request.tensors = tensors;
    return kps_gpu_start(engine, &request, buffer, stream, false);
  }

  void await(kps_exchange* exchange) const {
    kps_error error{};
    if (kps_wait(exchange, kPatience) == KPS_FAILED) {
      kps_exchange_error(exchange, &error);
      throw kps::Failure(error.kind, error.message, error.culprit);
    }
    REQUIRE(kps_wait(exchange, 0) == KPS_DONE);
  }

  void collect(kps_exchange* exchange, void* data, int64_t count) const {
    await(exchange);
    kps_error error{};
    void* const outputs[] = {data, static_cast<float*>(data) + count / 3};
    REQUIRE(kps_gpu_collect(exchange, outputs, nullptr, stream, &error) == 0);
    kps_release(exchange);
  }

  kps_engine* engine;
  int rank, size;
  kps::nvidia::Cuda cuda;
  void* stream = nullptr;
};

struct Outcome {
  std::vector<int> statuses;
  std::string log;
};

inline kps_engine* join(const Layout& layout, int self, void* shared) {
  struct Board {
    std::atomic<int> arrived;
    struct {
      int port;
      char local_name[120];
    } tasks[16];
  };
  auto& board = *static_cast<Board*>(shared);
  const int count = layout.hosts.size();
  kps_error error;
  kps_engine* engine = kps_open("127.0.0.1", 0, &error);
  REQUIRE(engine);
  board.tasks[self].port = kps_data_port(engine);
  std::strcpy(board.tasks[self].local_name, kps_local_name(engine));
  for (++board.arrived; board.arrived < count;) usleep(1000);

  std::vector<std::string> names(count);
  std::vector<kps_task> tasks;
  for (int i = 0; i < count; ++i) {
    names[i] = kps::text("task ", i);
    tasks.push_back({names[i].c_str(), "", "here", "127.0.0.1", board.tasks[i].local_name,
                     board.tasks[i].port, layout.hosts[i], 1, false});
  }
  kps_plan plan{};
  plan.tasks = tasks.data();
  plan.task_count = count;
  plan.worker_count = layout.workers();
  plan.self = self;
  plan.generation = plan.warnings = 1;
  plan.peer_timeout = kPatience;
  plan.stall_timeout = layout.stall_timeout;
  REQUIRE(kps_join(engine, &plan, &error) == 0);
  REQUIRE(kps_await_state(engine, KPS_RUNNING, kPatience) == KPS_RUNNING);
  return engine;
}

// Runs `body` on every worker. A task's status is 0 if that returns and the job ends well.
inline Outcome run_job(const Libraries& libraries, const Layout& layout,
                       const std::function<void(Worker&)>& body) {
  void* shared = mmap(nullptr, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  FILE* log = std::tmpfile();
  std::vector<pid_t> children;
  for (int self = 0; self < int(layout.hosts.size()); ++self) {
    children.push_back(spawn([&] {
      dup2(fileno(log), STDERR_FILENO);
      kps_engine* engine = join(layout, self, shared);
      kps_error error{};
      if (self < layout.workers()) {
        const int gpu = layout.gpus[self];
        REQUIRE(kps_gpu_open(libraries.cuda.c_str(), libraries.nccl.c_str(), gpu, &error) == 0);
        Worker worker{engine, self, layout.workers(), kps::nvidia::Cuda(libraries.cuda)};
        REQUIRE(worker.cuda.cudaStreamCreateWithFlags(&worker.stream,
                                                      kps::nvidia::kStreamNonBlocking) == 0);
        body(worker);
        kps_leave(engine);
      }
      REQUIRE(kps_await_state(engine, KPS_CLOSED, kPatience) == KPS_CLOSED);
      const int kind = kps_failure(engine, &error);
      kps_close(engine);
      return kind;
    }));
  }
  Outcome outcome;
  for (pid_t child : children) outcome.statuses.push_back(status_of(child));
  std::rewind(log);
  for (int c; (c = std::fgetc(log)) != EOF;) outcome.log += char(c);
  std::fclose(log);
  munmap(shared, 4096);
  return outcome;
}
