// The part of the engine's interface that Python alone uses, for tables whose rows live on servers.
// The ops need only kps_table_run, in kps.h. These structs also travel, and kps_block is stored.
#ifndef KPS_TABLES_H_
#define KPS_TABLES_H_

#include "kps.h"

#ifdef __cplusplus
extern "C" {
#endif

#define KPS_BUCKETS 256  // The most that a table has. A bucket is what moves between servers.
#define KPS_LOOKUPS 128  // The length of a table's receipt: see tables/gradients.h.
#define KPS_HERE (-1)    // In place of a task: this process.

enum kps_distribution { KPS_UNIFORM, KPS_NORMAL, KPS_TRUNCATED_NORMAL };
enum kps_optimizer { KPS_NO_OPTIMIZER, KPS_SGD, KPS_ADAGRAD, KPS_ADAM, KPS_FTRL };

typedef struct {
  uint64_t id, seed;
  int64_t input_dim, max_rows;  // 0 for no limit.
  int32_t width, min_count, replicas;
  int32_t distribution;  // A first value is `offset` plus `scale` times a draw from this.
  float offset, scale;
  char name[64];  // For messages.
} kps_table;

// One update. Its first three fields tell it from all others.
typedef struct {
  uint32_t generation, round, number;
  int32_t optimizer;
  int64_t iteration;
  float rate, factor, clip, first_accumulator;
  float options[6];  // See tables/optimizers.cc.
} kps_commit;

// A request is a run of orders. Each is followed by `bytes` of payload, padded to a multiple of 8.
enum kps_order_kind {
  KPS_ORDER_PULL,
  KPS_ORDER_PUSH,
  KPS_ORDER_COMMIT,  // Applies the pushes of that kps_commit, if they are still there.
  KPS_ORDER_WRITE,
  KPS_ORDER_OPEN,     // Makes the table unless it exists, with the int32 buckets of the payload.
  KPS_ORDER_RELEASE,  // The table goes once `bucket` workers have said this. It has no answer.
  KPS_ORDER_DROP,     // A bucket, or with -1 the table.
  KPS_ORDER_LIST,     // Answers with a kps_holding for each table.
  // Answers with a block of the entries from the key `from` on that have changed after the step
  // `since`, or with nothing if the table has never been made.
  KPS_ORDER_GET,
  KPS_ORDER_FILL,     // Takes a block, unless its bucket is complete. Answers with a byte if it is.
  KPS_ORDER_OVERLAY,  // Takes a block in any case.
  KPS_ORDER_SEAL,     // Marks the table as changed. The payload may be its last kps_commit.
  KPS_ORDER_CHORE,    // Text for that task's Python, which answers with text.
  // Gets the block that begins at the key `from` from the int32 task of the payload, and takes it.
  // A bucket's first block replaces all of that bucket. Answers with the kps_block alone.
  KPS_ORDER_FETCH,
};
enum {
  KPS_MUST_EXIST = 1,   // The asker knows that the table has changed.
  KPS_VALUES_ONLY = 2,  // A block is to leave out the optimizer's state.
};

typedef struct {
  int32_t kind, bucket;
  int64_t from, since;
  uint64_t flags, bytes;
  kps_table table;
} kps_order;

typedef struct {
  kps_table table;
  kps_commit last;
  uint32_t step, changed;
  int64_t rows[KPS_BUCKETS];  // -1 for a bucket that it does not hold.
} kps_holding;

// A block is this, then the entries in the order of their keys, then the rows. See docs/formats.md.
#define KPS_BLOCK_MAGIC 0x3152504b  // "KPR1"
enum { KPS_FIRST_BLOCK = 1, KPS_LAST_BLOCK = 2, KPS_WHOLE_BUCKET = 4 };
typedef struct {
  uint32_t magic, flags;
  int32_t bucket, buckets, width, slots, optimizer;
  uint32_t step, whole_since, entries, rows, unused;
  uint64_t seed;
  int64_t next;  // The key with which the next block begins.
} kps_block;

// All of these use the default engine, or a store in this process if there is none.

// Says what a handle of kps_table_run stands for. If `file` is not -1, the rows are read from the
// blocks in that file. Returns 0, or a kps_error_kind after filling `error`.
KPS_API int32_t kps_table_define(int64_t handle, const kps_table* table, int32_t file,
                                 int32_t changed, kps_error* error);
KPS_API void kps_table_forget(int64_t handle);
// Returns 1 if the table is known to have changed, -1 if that was in another job, and else 0.
KPS_API int32_t kps_table_state(int64_t handle, kps_table* table, kps_commit* last);
// Writes `replicas` tasks for each bucket, with -2 for lack of one. Returns the number of buckets.
KPS_API int32_t kps_table_homes(const kps_table* table, int32_t* tasks);
// The answer is the exchange's kps_gathered.
KPS_API kps_exchange* kps_table_ask(int32_t task, const void* request, uint64_t bytes);
// Waits until the servers have all updates of this worker's. Returns whether a lenient call has
// failed since the last time.
KPS_API int32_t kps_tables_settle(void);

typedef struct kps_chore kps_chore;
KPS_API kps_chore* kps_next_chore(double seconds);  // Or null.
KPS_API const char* kps_chore_text(const kps_chore* chore);
KPS_API void kps_answer_chore(kps_chore* chore, const char* text);  // And frees it.

#ifdef __cplusplus
}
#endif

#endif  // KPS_TABLES_H_
