#include "runtime/cuda/layer/linear.h"

#include "runtime/call/library.h"

namespace attnc::runtime::cuda {
namespace {

bool is_in_runs(const std::vector<int64_t>& columns) {
  constexpr size_t kRun = abi::cuda::kDepthRun;
  for (size_t n = 0; n < columns.size(); ++n) {
    const bool starts = n % kRun == 0;
    if (starts ? columns[n] % kRun != 0 : columns[n] != columns[n - 1] + 1) return false;
  }
  return !columns.empty() && columns.size() % kRun == 0;
}

}  // namespace

Linear::Linear(const Device& device, const attnc_layer_config& config, const LayerShape& shape,
               Role role)
    : type_(matrix_of(config, role).dtype), plain_(device.load(device.kernels().project)) {
  require_type(device.library(), type_);
  for (const MatrixField& field : kMatrixFields) {
    if (field.role == role) require_on_device((config.*field.given).data, field.name);
  }
  const attnc_matrix weight = matrix_of(config, role);
  const attnc_matrix bias = matrix_of(config, role, true);
  const Slice slice = shape.slice(role, shape.map.live);
  rows_ = table_of(slice.rows, weight.rows);
  columns_ = table_of(slice.columns, weight.columns);
  args_ = {.weight = address_of(weight.data),
           .bias = address_of(bias.data),
           .weight_rows = rows_.address(),
           .weight_columns = columns_.address(),
           .weight_row = weight.row_stride * element_size(type_),
           .weight_column = weight.column_stride * element_size(type_),
           .bias_column = bias.data ? bias.column_stride * element_size(bias.dtype) : 0,
           .weight_type = kernel_type(type_),
           .bias_type = bias.data ? kernel_type(bias.dtype) : abi::kF32,
           .depth = i32(std::ssize(slice.columns)),
           .width = i32(std::ssize(slice.rows))};

  const abi::cuda::Kernel& few = device.kernels().project_few.at(kernel_type(type_));
  if (few.name && weight.column_stride == 1 && is_in_runs(slice.columns) &&
      (args_.weight | args_.weight_row) % abi::cuda::kCopyBytes == 0 &&
      args_.width >= few.columns && args_.width % 2 == 0) {
    few_ = device.load(few);
    many_ = device.load(device.kernels().project_many.at(kernel_type(type_)));
  }
}

// A thread stores two elements at a time.
const Function& Linear::kernel_for(const Rows& input, const Rows& output) const {
  if (!few_ || input.type != type_ || (input.data | input.pitch()) % abi::cuda::kCopyBytes != 0 ||
      (output.data | output.pitch()) % (2 * element_size(output.type)) != 0)
    return plain_;
  const bool fills_a_tile =
      2 * input.count > many_.kernel->rows && args_.width >= many_.kernel->columns;
  return fills_a_tile ? many_ : few_;
}

void Linear::apply(const Rows& input, const Rows& output, Handle stream) const {
  if (input.count == 0 || args_.width == 0) return;
  abi::cuda::ProjectArgs args = args_;
  args.input = input.data;
  args.output = output.data;
  args.input_row = input.pitch();
  args.output_row = output.pitch();
  args.input_type = kernel_type(input.type);
  args.output_type = kernel_type(output.type);
  args.rows = i32(input.count);
  const Function& f = kernel_for(input, output);
  f.launch({ceil_div(input.count, f.kernel->rows), ceil_div(args.width, f.kernel->columns)}, stream,
           args);
}

}  // namespace attnc::runtime::cuda
