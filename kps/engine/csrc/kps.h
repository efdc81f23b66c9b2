// The engine's interface. The ops use nothing else, and the Python binding only kps_tables.h.
// Every function may be called from any thread, and none throws or aborts.
#ifndef KPS_H_
#define KPS_H_

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define KPS_API __attribute__((visibility("default")))

typedef struct kps_engine kps_engine;
typedef struct kps_exchange kps_exchange;

enum kps_error_kind {
  KPS_NO_ERROR,
  KPS_CONFIG,
  KPS_MISMATCH,
  KPS_PEER_LOST,
  KPS_DEADLINE,
  KPS_INTERNAL,
  KPS_TERMINATED  // The job has stopped on a SIGTERM, and is to be started again.
};
enum kps_state { KPS_JOINING, KPS_RUNNING, KPS_CLOSED };
enum kps_outcome { KPS_PENDING, KPS_DONE, KPS_CANCELLED, KPS_FAILED };
enum kps_dtype {
  KPS_BYTES,
  KPS_FLOAT16,
  KPS_BFLOAT16,
  KPS_FLOAT32,
  KPS_FLOAT64,
  KPS_INT32,
  KPS_INT64
};

enum kps_op {
  KPS_SUM,  // For these four, `argument` is 0 or KPS_SCATTER.
  KPS_MEAN,
  KPS_MIN,
  KPS_MAX,
  KPS_BROADCAST,  // `argument` is the root, or KPS_FIRST_PRESENT.
  // One tensor, whose first dimension may differ between workers. `argument` is 0, KPS_POLL or
  // KPS_EVEN.
  KPS_GATHER,
  KPS_ROWS,      // The mean of some rows of a table. Two tensors: int64 indices, then the rows.
  KPS_ALLTOALL,  // One tensor, whose rows are divided equally: the r-th part goes to rank r.
  // The same for parts of any length. Two tensors: the int32 length of each part, and then the
  // rows. The result is read as a gather's.
  KPS_ALLTOALLV,
  KPS_BARRIER,  // A small gather that ends the round. `argument` is a kps_absence.
  // Fails the job unless a small float32 tensor is nearly the same on all workers. The last word of
  // the title says what it holds, and its label what to do.
  KPS_ALIKE,
  // An asynchronous update. The tensors are some weights, then their changes, and the first half of
  // the outputs gets the servers' weights. A stream's first update in a round, or after a
  // broadcast, is a mean of the weights that the servers keep. A later one adds 1/n of the changes
  // to those, and waits only for workers that are more than `argument` updates behind, unless that
  // is negative.
  KPS_UPDATE,
  KPS_PULL,  // The servers' weights of the round before. If it had none, the input.
  KPS_ASK,   // Not for kps_start: a request to the task `argument` about its tables.
};

enum {
  KPS_FIRST_PRESENT = -1,  // The lowest rank that takes part.
  // A small gather among whoever comes to it, once the other workers are absent or wait in another
  // exchange. The latter are listed last, with no rows.
  KPS_POLL = -2,
  // Rank r needs only the r-th part of the rows of the one tensor, and the rest of its output is
  // undefined. Where they do not divide evenly, the first parts have one row more.
  KPS_SCATTER = -3,
  // A gather of tensors of one shape, straight into an output that has room for all of them.
  KPS_EVEN = -4
};

enum { KPS_THIS_HOST = -1 };  // As a `group_size`: the workers that share this one's host.

// Only rank 0 waits for a poll whose name begins so, and a stall ends that wait without an error.
#define KPS_LAST_WORDS "kps last words"
// An exchange whose name begins so never goes on without a worker, since each owns some state.
// One with a negative priority fails if a worker is stuck in an unnamed exchange meanwhile. One to
// which all that wait have given a timeout counts as no stall.
#define KPS_OWNERS "kps owners"

// `codec_parameter` is the part that is kept for the two K's, and the levels for dithering.
enum kps_codec {
  KPS_UNCOMPRESSED,
  KPS_FP16,
  KPS_BF16,
  KPS_ONE_BIT,
  KPS_TOP_K,
  KPS_RANDOM_K,
  KPS_DITHERING
};

// What becomes of the other workers' exchanges while this one waits in a KPS_BARRIER.
// KPS_AS_ZEROS lets them go on too, but it still counts in their means. So does KPS_AS_OWNER, but
// it starts those of KPS_OWNERS meanwhile.
enum kps_absence { KPS_GO_ON, KPS_CANCEL, KPS_FORBID, KPS_AS_ZEROS, KPS_AS_OWNER };

typedef struct {
  int32_t kind;
  int32_t culprit;  // Index of the task that caused the error, or -1.
  char message[4096];
} kps_error;

typedef struct {
  const char* name;         // As in messages: "worker 1".
  const char* incarnation;  // Tells its process from all others, in every generation.
  const char* address;      // As in messages: the control address.
  const char* ip;           // Numeric address of the data port.
  const char* local_name;   // Its abstract Unix socket.
  int32_t port;
  int32_t host;  // Tasks with equal numbers share memory.
  double share;  // The part of each exchange that this task sums.
  int32_t holds_tables;
} kps_task;

typedef struct {
  const kps_task* tasks;  // Workers in rank order, then ps tasks.
  int32_t task_count;
  int32_t worker_count;
  int32_t self;
  uint32_t generation;
  uint8_t key[16];  // Every connection must prove that it has this.
  double peer_timeout;
  double stall_timeout;
  int32_t warnings;        // Whether to print stall warnings.
  int32_t tracing;         // Whether to note a timeline. The same on all tasks.
  const char* timeline;    // The file that rank 0 writes it to.
  int32_t threads;         // The data threads. It is the same on every task.
  const uint8_t* tls_key;  // If not null, 32 bytes with which all TCP connections are encrypted.
  int32_t tries_links;  // Whether joining is to find all links that fail, also for large packets.
  int32_t rdma;         // Whether data between hosts goes through libfabric. It excludes `tls_key`.
} kps_plan;

typedef struct {
  char provider[64], device[128];  // As libfabric names them.
} kps_rdma_device;

// Both buffers must stay valid until the exchange is over. They may be the same buffer.
typedef struct {
  const void* input;
  void* output;  // Unused by the gathers and KPS_ALLTOALLV, whose results the engine holds.
  uint64_t bytes;
  const char* dtype;
  const int64_t* shape;
  int32_t dimensions;
  const char* label;  // Names the tensor in errors. Workers need not agree on it.
  const char* note;   // If not empty, is compared between workers in place of dtype and shape.
} kps_tensor;

// A run of one tensor's bytes, and the ranks that hold it.
typedef struct {
  int64_t bytes, owner;
  int64_t second;  // Or -1.
} kps_span;

typedef struct {
  const char* name;   // Exchanges of one name match in the order in which they start.
  const char* title;  // What the exchange is for. Workers must agree on it.
  int32_t op;
  int32_t dtype;
  int32_t priority;  // Lower goes first.
  int32_t tensor_count;
  int64_t argument;  // The root of a broadcast, the row count of a table, or a kps_absence.
  const kps_tensor* tensors;
  // The caller's number, below 2^32, for a run of exchanges of the same tensors. It need not be the
  // other workers'. With 0, the codec is only compared between workers.
  int64_t stream;
  int32_t codec;  // For a sum or mean of float32 between hosts.
  double codec_parameter;
  // The ranks that take part, rising, or none for all. Each group has its own counts and rounds.
  // Root r is its r-th member, and so is the target of a tensor's r-th part.
  const int32_t* group;
  int32_t group_size;
  double timeout;  // If not 0, it stands in for the plan's `stall_timeout`.
  // If there are any, they cover the tensors in order. A reduction then gives each span only to its
  // holders, and a broadcast takes each from its owner. The outputs of the first and the inputs of
  // the second have only the spans that this worker holds. If cancelled, the first gives zeros, and
  // the second writes nothing.
  const kps_span* spans;
  int32_t span_count;
} kps_request;

typedef struct {
  uint64_t bytes_sent;
  uint64_t bytes_received;
  uint64_t bytes_served;
  uint64_t exchanges;
  uint64_t cancelled;
  uint64_t wait_nanoseconds;
  uint64_t chunked_bytes;        // The results of all but small exchanges,
  uint64_t chunked_nanoseconds;  // and for how long any of those was under way.
  uint64_t steps;                // Exchanges of an update's first bucket.
  uint64_t stalls;               // How often this task was asked to report a stall.
  uint64_t negotiated;           // On rank 0: the exchanges on which it has ruled.
} kps_stats;

KPS_API int32_t kps_wire_version(void);

// Opens and closes the RDMA device that a data thread would use on a link from the address `ip`.
KPS_API int32_t kps_try_rdma(const char* ip, kps_rdma_device* found, kps_error* error);

// Starts listening. Port 0 takes a free one. Returns null after filling `error`.
KPS_API kps_engine* kps_open(const char* ip, int32_t port, kps_error* error);
KPS_API int32_t kps_data_port(const kps_engine* engine);
KPS_API const char* kps_local_name(const kps_engine* engine);

// Before kps_join: stops the engine of the last generation, and takes over its good data links and
// its tables.
KPS_API void kps_inherit(kps_engine* engine, kps_engine* last);
// Begins to connect to the other tasks. Returns 0, or a kps_error_kind after filling `error`.
KPS_API int32_t kps_join(kps_engine* engine, const kps_plan* plan, kps_error* error);
// Waits at most `seconds` for `state` or a later one, and returns the state reached.
KPS_API int32_t kps_await_state(kps_engine* engine, int32_t state, double seconds);
// Leaves the job once this task owes the others nothing.
KPS_API void kps_leave(kps_engine* engine);
// Has that wait until all workers have finished, since this one may sum or relay for their groups.
KPS_API void kps_stay_for_groups(kps_engine* engine);
// Fails the job on every task.
KPS_API void kps_abort(kps_engine* engine, int32_t kind, const char* message);
// Tells rank 0 that this task must end soon. That fails the job, unless rank 0 heeds notices.
KPS_API void kps_give_notice(kps_engine* engine);
// Sets whether to heed notices, and returns whether one has come.
KPS_API int32_t kps_heed_notices(kps_engine* engine, int32_t heed);
// From now on, a SIGINT that is not cleared in time fails a job in which this task is waiting.
KPS_API void kps_watch_interrupts(void);
KPS_API void kps_clear_interrupt(void);
// Returns the kind of the job's first error, or 0. Fills `error` in the first case.
KPS_API int32_t kps_failure(const kps_engine* engine, kps_error* error);
// After a failure: whether this task's link to that one was silent or could not be made.
KPS_API int32_t kps_doubts(const kps_engine* engine, int32_t task);
KPS_API void kps_read_stats(const kps_engine* engine, kps_stats* stats);
// How many steps the job had made before this engine began, for this task's account.
KPS_API void kps_set_earlier_steps(kps_engine* engine, uint64_t steps);
// Counts a step whose exchanges do not show it.
KPS_API void kps_count_step(kps_engine* engine);
// Asks every task for its account. A full one has its last exchanges and Python's stacks.
KPS_API void kps_survey(kps_engine* engine, int32_t in_full);
// A JSON list of the answers so far, or with `last` of the accounts given when the job failed: all
// on rank 0, and elsewhere this task's. Returns its size, and writes it if that is at most `room`.
KPS_API uint64_t kps_accounts(kps_engine* engine, int32_t last, char* json, uint64_t room);
// What this task runs, and since when in Unix time, for its account.
KPS_API void kps_note_script(kps_engine* engine, const char* script, int64_t started);
// Python calls this twice a second. When it cannot, the engine raises `signal` on its own thread
// to get the stacks, and reads them from `fd`.
KPS_API void kps_note_stacks(kps_engine* engine, const char* stacks);
KPS_API void kps_dump_stacks_on(int32_t signal, int32_t fd);
// Adds to the number of callers that will ask kps_failure after their step, and returns it.
KPS_API int32_t kps_add_checkers(int32_t change);
// Chooses the engine that serves kps_start(NULL, ...).
KPS_API void kps_set_default(kps_engine* engine);
// How often that was called.
KPS_API int64_t kps_default_count(void);
// Stops the engine's thread, fails what is in flight and frees the engine.
KPS_API void kps_close(kps_engine* engine);

// Never blocks. A request that cannot run gives an exchange that has failed; null means no memory.
KPS_API kps_exchange* kps_start(kps_engine* engine, const kps_request* request);
// The same for a KPS_MEAN or KPS_ROWS in which each worker counts in proportion to its `count`.
// With an infinite one, it counts in full, so that the result is a sum.
KPS_API kps_exchange* kps_start_weighted(kps_engine* engine, const kps_request* request,
                                         double count);
// As kps_start, for a request of one tensor that is used again and again, on other memory. If it is
// done within the call, it is released too, and the result is KPS_DONE in place of a pointer.
KPS_API kps_exchange* kps_try(kps_engine* engine, const kps_request* request, const void* input,
                              void* output);
// Waits at most `seconds` and returns a kps_outcome. A cancelled exchange returns its own input.
// The caller may first do the engine's work for some milliseconds, if a brief exchange gains by it.
KPS_API int32_t kps_wait(kps_exchange* exchange, double seconds);
// Calls `callback` once when the exchange is over: at once, or later on the engine's thread or in
// some caller's kps_start or kps_wait.
KPS_API void kps_when_over(kps_exchange* exchange, void (*callback)(void*), void* context);
// Adds 1 to an eventfd in place of that.
KPS_API void kps_signal_when_over(kps_exchange* exchange, int32_t fd);
// Gives one that has failed the result that it would have had if it had been cancelled.
KPS_API void kps_keep_input(kps_exchange* exchange);
KPS_API void kps_exchange_error(const kps_exchange* exchange, kps_error* error);
KPS_API int32_t kps_contributors(const kps_exchange* exchange);
// The rank of the i-th contributor to a gather, and how many rows it gave.
KPS_API void kps_contribution(const kps_exchange* exchange, int32_t i, int32_t* rank,
                              int64_t* rows);
// The result of KPS_GATHER, KPS_ALLTOALLV or KPS_BARRIER, valid until kps_release.
KPS_API const void* kps_gathered(const kps_exchange* exchange, uint64_t* bytes);
// The result of KPS_ROWS, valid until kps_release. Returns the number of rows, or -1 for no memory.
KPS_API int64_t kps_rows(kps_exchange* exchange, const int64_t** indices, const void** rows);
KPS_API void kps_release(kps_exchange* exchange);

typedef struct {
  void* data;
  uint64_t bytes;
} kps_buffer;

// Does one thing with some tables of the default engine, and waits for it. kps/tables/calls.py
// makes `text`, and describes the operands. Returns 0, or a kps_error_kind after filling `error`.
// If it is `lenient`, a failure becomes the job's where there is one, and the result is zeros.
KPS_API int32_t kps_table_run(const char* text, const kps_buffer* operands, int32_t count,
                              kps_buffer result, int32_t lenient, kps_error* error);

// One codec on its own, for tests and benchmarks: encodes `values` plus `residual`, if that is not
// null, and decodes that into `decoded`. Returns the encoded size, or -1 for a bad codec.
KPS_API int64_t kps_round_trip(int32_t codec, double parameter, const float* values,
                               float* residual, uint64_t count, uint64_t seed, float* decoded);

// Loads the CUDA runtime, and chooses this process's GPU for good. NCCL is loaded when it is
// needed. Returns 0, or a kps_error_kind after filling `error`.
KPS_API int32_t kps_gpu_open(const char* cuda_library, const char* nccl_library, int32_t ordinal,
                             kps_error* error);
// Starts an exchange whose result has the size of its inputs. Those are on the GPU, and are read in
// the order of `stream`. `buffer` is device memory for all inputs and KPS_GPU_ROOM more bytes, and
// must stay valid until the results are collected. A rehearsal involves no other worker, and its
// failure does not end the job.
#define KPS_GPU_ROOM 4096
KPS_API kps_exchange* kps_gpu_start(kps_engine* engine, const kps_request* request, void* buffer,
                                    void* stream, int32_t rehearsal);
// Once it is over: queues copies of its results on `stream`, one output for each input. If `done`
// is not null, that byte on the GPU is set to whether the outcome is KPS_DONE.
KPS_API int32_t kps_gpu_collect(kps_exchange* exchange, void* const* outputs, void* done,
                                void* stream, kps_error* error);

#ifdef __cplusplus
}
#endif
#endif  // KPS_H_
