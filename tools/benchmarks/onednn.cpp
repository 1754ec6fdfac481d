// oneDNN Graph's fused attention behind a C interface, for the benchmark to load.
#include <array>
#include <cmath>
#include <cstdint>
#include <oneapi/dnnl/dnnl_graph.hpp>
#include <vector>

namespace {

using dnnl::graph::logical_tensor;
using dnnl::graph::op;
using Type = logical_tensor::data_type;

class Attention {
 public:
  /// `mask` is additive and [queries, keys], or null. With `causal`, oneDNN makes its own.
  Attention(const int64_t* shape, bool bf16, bool causal, void* mask) : mask_(mask) {
    const logical_tensor::dims rows = {shape[0], shape[1], shape[2], shape[4]};
    const logical_tensor::dims keys = {shape[0], shape[1], shape[3], shape[4]};
    const Type type = bf16 ? Type::bf16 : Type::f32;
    scale_ = 1 / std::sqrt(static_cast<float>(shape[4]));
    square_ = {shape[0], shape[1], shape[2], shape[3]};

    const logical_tensor q = input(type, rows);
    const logical_tensor k = input(type, keys);
    const logical_tensor v = input(type, keys);
    logical_tensor s = apply(op::kind::MatMul, {q, k}, Type::f32, op::attr::transpose_b, true);
    s = apply(op::kind::Multiply, {s, input(Type::f32, {1})}, Type::f32);
    if (mask)
      s = apply(op::kind::Add, {s, input(Type::f32, {1, 1, shape[2], shape[3]})}, Type::f32);
    if (causal) {
      const auto index = [&](int64_t axis) {
        return apply(op::kind::GenIndex, {s}, Type::s32, op::attr::axis, axis);
      };
      const logical_tensor visible =
          apply(op::kind::GreaterEqual, {index(-2), index(-1)}, Type::boolean);
      s = apply(op::kind::Select, {visible, s, input(Type::f32, {1})}, Type::f32);
    }
    s = apply(op::kind::SoftMax, {s}, type, op::attr::axis, int64_t{-1});
    output_ = tensor(type, rows);
    graph_.add_op(op(next_id_++, op::kind::MatMul, {s, v}, {output_}));
    graph_.finalize();

    std::vector<dnnl::graph::partition> partitions = graph_.get_partitions();
    if (partitions.size() != 1) throw dnnl::error(dnnl_unimplemented, "not fused");
    compiled_ = partitions[0].compile(inputs_, {output_}, engine_);
  }

  void run(void* q, void* k, void* v, void* out) {
    const std::array<void*, 5> data = {q, k, v, &scale_, mask_ ? mask_ : &hidden_};
    std::vector<dnnl::graph::tensor> inputs(inputs_.size());
    for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = {inputs_[i], engine_, data.at(i)};
    compiled_.execute(stream_, inputs, {{output_, engine_, out}});
    stream_.wait();
  }

 private:
  logical_tensor tensor(Type type, const logical_tensor::dims& shape) {
    return {next_id_++, type, shape, logical_tensor::layout_type::strided};
  }

  logical_tensor input(Type type, const logical_tensor::dims& shape) {
    return inputs_.emplace_back(tensor(type, shape));
  }

  template <class... Attribute>
  logical_tensor apply(op::kind kind, const std::vector<logical_tensor>& operands, Type type,
                       Attribute... attribute) {
    const logical_tensor result = tensor(type, square_);
    op node(next_id_++, kind, operands, {result});
    if constexpr (sizeof...(attribute) > 0) node.set_attr(attribute...);
    graph_.add_op(node);
    return result;
  }

  dnnl::engine engine_{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream_{engine_};
  dnnl::graph::graph graph_{dnnl::engine::kind::cpu};
  dnnl::graph::compiled_partition compiled_;
  size_t next_id_ = 0;
  logical_tensor::dims square_;
  std::vector<logical_tensor> inputs_;
  logical_tensor output_;
  void* mask_;
  float scale_;
  float hidden_ = -INFINITY;
};

}  // namespace

/// `shape` is batch, heads, queries, keys and dim. Null if oneDNN has no one partition for it.
extern "C" void* create(const int64_t* shape, bool bf16, bool causal, void* mask) try {
  return new Attention(shape, bf16, causal, mask);
} catch (const dnnl::error&) {
  return nullptr;
}

extern "C" void run(void* attention, void* q, void* k, void* v, void* out) {
  static_cast<Attention*>(attention)->run(q, k, v, out);
}

extern "C" void destroy(void* attention) { delete static_cast<Attention*>(attention); }
