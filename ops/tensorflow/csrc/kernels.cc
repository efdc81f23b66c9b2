// The start and wait ops for tensors in host memory, and the op for tables.
#include "tensors.h"

namespace kps_ops {
namespace {

KPS_REGISTER_OPS("KpsStart", "KpsWait");

struct Started {
  int op;
  std::vector<tf::Tensor> inputs, outputs;
  ExchangePtr exchange;
  bool is_small;

  // Gathered rows are still to be merged or copied.
  bool has_long_finish() const {
    uint64_t bytes = 0;
    if (op == KPS_ROWS || op == KPS_GATHER || op == KPS_ALLTOALLV)
      kps_gathered(exchange.get(), &bytes);
    return bytes > 4 << 20;
  }
};

class StartOp : public StartKernel {
 public:
  using StartKernel::StartKernel;

  void Compute(tf::OpKernelContext* context) override {
    auto started = std::make_unique<Started>();
    started->op = spec_.op;
    std::vector<Dimensions> shapes(spec_.tensors.size());
    std::vector<kps_tensor> described;
    for (int i = 0; i < int(shapes.size()); ++i) {
      const tf::Tensor& input = context->input(i);
      tf::Tensor output;
      if (!spec_.spans.empty()) {
        const tf::TensorShape shape(spec_.result_shape(i));
        OP_REQUIRES_OK(context, context->allocate_temp(input.dtype(), shape, &output));
      } else if (spec_.same_size()) {
        // A gradient that nothing else reads is averaged in place.
        const auto reused =
            context->forward_input(i, tf::OpKernelContext::Params::kNoReservation, input.dtype(),
                                   input.shape(), tf::DEVICE_MEMORY, {});
        if (reused) {
          output = *reused;
        } else {
          OP_REQUIRES_OK(context, context->allocate_temp(input.dtype(), input.shape(), &output));
        }
      }
      described.push_back(describe(i, input, data_of(output), shapes[i]));
      started->inputs.push_back(input);
      started->outputs.push_back(std::move(output));
    }
    uint64_t bytes = 0;
    for (const kps_tensor& tensor : described) bytes += tensor.bytes;
    started->is_small = bytes <= 64 << 10;
    const void* count = spec_.weighted ? data_of(context->input(shapes.size())) : nullptr;
    started->exchange.reset(spec_.start(described, count));
    hand_on(context, std::move(started));
  }
};

// Result `i` is like input `i`, but for its first dimension.
void set_rows(tf::OpKernelContext* context, const Started& started, int i, int64_t rows,
              const void* data) {
  tf::TensorShape shape = started.inputs[i].shape();
  shape.set_dim(0, rows);
  set_output(context, kFirstResult + i, shape, data);
}

void set_results(tf::OpKernelContext* context, Started& started) {
  kps_exchange* exchange = started.exchange.get();
  if (started.op == KPS_GATHER || started.op == KPS_ALLTOALLV) {
    std::vector<int32_t> splits;
    int64_t total = 0, rows;
    int32_t rank;
    for (int i = 0; i < kps_contributors(exchange); ++i, total += rows) {
      kps_contribution(exchange, i, &rank, &rows);
      splits.push_back(rows);
    }
    if (started.op == KPS_ALLTOALLV) set_rows(context, started, 0, splits.size(), splits.data());
    uint64_t bytes;
    set_rows(context, started, started.inputs.size() - 1, total, kps_gathered(exchange, &bytes));
  } else if (started.op == KPS_ROWS) {
    const int64_t* indices;
    const void* values;
    const int64_t rows = kps_rows(exchange, &indices, &values);
    if (rows < 0) return context->SetStatus(absl::ResourceExhaustedError(kOutOfMemory));
    set_rows(context, started, 0, rows, indices);
    set_rows(context, started, 1, rows, values);
  } else {
    for (size_t i = 0; i < started.outputs.size(); ++i) {
      context->set_output(kFirstResult + i, started.outputs[i]);
    }
  }
}

using WaitOp = WaitKernel<Started, set_results>;

REGISTER_OP("KpsTables")
    .Input("token: int64")
    .Input("size: int64")
    .Input("operands: T")
    .Output("next_token: int64")
    .Output("result: float")
    .Attr("T: list(type)")
    .Attr("text: string")
    .SetIsStateful()
    .SetShapeFn(first_is_scalar);

// It holds its thread while it waits, since a server answers whatever this graph is doing.
class TablesOp : public tf::OpKernel {
 public:
  explicit TablesOp(tf::OpKernelConstruction* context) : OpKernel(context) {
    OP_REQUIRES_OK(context, context->GetAttr("text", &text_));
  }

  void Compute(tf::OpKernelContext* context) override try {
    const auto buffer_of = [](const tf::Tensor& tensor) {
      return kps_buffer{data_of(tensor), tensor.tensor_data().size()};
    };
    std::vector<kps_buffer> operands;
    for (int i = 2; i < context->num_inputs(); ++i)
      operands.push_back(buffer_of(context->input(i)));
    tf::Tensor* result;
    const tf::TensorShape shape({context->input(1).scalar<int64_t>()()});
    OP_REQUIRES_OK(context, context->allocate_output(1, shape, &result));
    context->set_output(0, context->input(0));
    run_on_tables(text_, operands, buffer_of(*result));
  } catch (const std::exception& error) {
    context->SetStatus(absl::AbortedError(error.what()));
  }

 private:
  std::string text_;
};

REGISTER_KERNEL_BUILDER(Name("KpsTables").Device(tf::DEVICE_CPU), TablesOp);
REGISTER_KERNEL_BUILDER(Name("KpsStart").Device(tf::DEVICE_CPU), StartOp);
REGISTER_KERNEL_BUILDER(Name("KpsWait").Device(tf::DEVICE_CPU), WaitOp);

}  // namespace
}  // namespace kps_ops
