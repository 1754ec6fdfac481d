#include "runtime/cpu/layer/latent_attention.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace attnc::runtime {
namespace {

/// The shared components end each head, which has `width` rows of the weight.
Slice turned_at_end(const LayerShape& shape, Role role, const Rotary& rotary, int64_t width) {
  Slice slice = shape.slice(role, shape.map.live);
  rotary.reorder(slice.rows, width, width - shape.shared);
  return slice;
}

void apply_alone(const Linear& linear, RowView<float> input, RowView<float> output, Range rows) {
  linear.apply(Arithmetic::f32, {{input[rows.begin], input.stride}}, output.from(0, rows.begin),
               rows.size(), {});
}

void copy_rows(RowView<float> from, RowView<float> to, Range rows, int64_t width) {
  for (int64_t row = rows.begin; row < rows.end; ++row) std::copy_n(from[row], width, to[row]);
}

}  // namespace

LatentAttention::LatentAttention(const Backend& backend, const attnc_layer_config& config,
                                 const LayerShape& shape)
    : rotary_(backend, config, shape.shared),
      q_norm_(backend, config.q_down_norm, "q_down_norm", every_index(shape.q_rank),
              config.norm_epsilon),
      kv_norm_(backend, config.kv_down_norm, "kv_down_norm", every_index(shape.rank),
               config.norm_epsilon),
      q_(backend, config, {turned_at_end(shape, Role::q, rotary_, shape.head_dim)}),
      kv_down_(backend, config,
               {turned_at_end(shape, Role::kv_down, rotary_, shape.rank + shape.shared)}) {
  if (shape.has(Role::q_down))
    q_down_.emplace(backend, config, std::vector{shape.slice(Role::q_down, shape.map.live)});

  Backend exact = backend;  // These products are small, and are not worth a rounded copy.
  exact.arithmetic = Arithmetic::f32;
  attnc_layer_config transposed = config;
  std::swap(transposed.kv_up_weight.row_stride, transposed.kv_up_weight.column_stride);
  for (const int32_t name : shape.map.live.heads) {
    const auto [role, rows, columns] = shape.slice(Role::kv_up, HeadSet({name}, 1));
    const std::vector key_rows(rows.begin(), rows.end() - shape.value_dim);
    const std::vector value_rows(rows.end() - shape.value_dim, rows.end());
    heads_.push_back({Linear(exact, config, {{role, key_rows, columns}}),
                      Linear(exact, transposed, {{role, columns, key_rows}}),
                      Linear(exact, config, {{role, value_rows, columns}})});
  }
}

void LatentAttention::unpack(const attnc_layer_config& outputs) const {
  if (q_down_) q_down_->unpack(outputs);
  q_.unpack(outputs);
  kv_down_.unpack(outputs);
  for (const Head& head : heads_) {
    head.key.unpack(outputs);
    head.value.unpack(outputs);
  }
}

LatentAttention::Call::Call(Arena& arena, const LatentAttention& layer, const Run& run,
                            RowView<float> out)
    : layer_(layer),
      run_(run),
      shape_(run.shape),
      low_queries_(Run::take_rows(arena, run.tokens, shape_.q_rank)),
      q_(Run::take_rows(arena, run.tokens, shape_.heads * shape_.head_dim)),
      latent_(Run::take_rows(arena, run.tokens, shape_.rank + shape_.shared)),
      out_(out),
      k_(Run::take_rows(arena, run.tokens, shape_.heads * shape_.head_dim)),
      v_(Run::take_rows(arena, run.tokens, shape_.heads * shape_.value_dim)),
      absorbed_q_(Run::take_rows(arena, run.cache ? run.tokens : 0,
                                 shape_.heads * (shape_.rank + shape_.shared))),
      latent_out_(Run::take_rows(arena, run.cache ? run.tokens : 0, shape_.heads * shape_.rank)),
      lengths_(arena.take<int32_t>(run.args.batch)) {
  size_t size = plan_for(Form::expanded).workspace_size();
  if (run.cache) size = std::max(size, plan_for(Form::absorbed).workspace_size());
  workspace_ = arena.take<std::byte>(static_cast<int64_t>(size));
}

// A cache's mask is as wide as the cache, and statistics come from a single call.
LatentAttention::Call::Form LatentAttention::Call::form_of(int64_t b) const {
  if (!run_.cache) return Form::expanded;
  const bool is_prompt = run_.cache->first_new(b) == 0 && run_.sources.of(b).size() > abi::kFewRows;
  return is_prompt && !is_present(run_.args.mask) && !run_.statistics ? Form::expanded
                                                                      : Form::absorbed;
}

Plan LatentAttention::Call::plan_for(Form form) const {
  const Range heads = {0, shape_.heads};
  if (form == Form::expanded)
    return run_.plan(ATTNC_F32, shape_.head_dim, shape_.value_dim, {heads, heads}, run_.tokens);
  return run_.plan(run_.key_type(), shape_.rank + shape_.shared, shape_.rank, {heads, {0, 1}}, 0);
}

attnc_attention_args LatentAttention::Call::call_for(Form form) const {
  const auto view = [&](RowView<float> rows, int64_t dim) {
    return heads_in(rows, run_.args.starts ? 1 : run_.args.batch, run_.args.length,
                    {0, shape_.heads}, dim);
  };
  attnc_attention_args call = shape_.attention_options(run_.args, {0, shape_.heads});
  if (!call.has_scale) call.scale = static_cast<float>(1 / std::sqrt(shape_.head_dim));
  call.has_scale = 1;
  if (form == Form::expanded) {
    call.q = view(q_, shape_.head_dim);
    call.k = view(k_, shape_.head_dim);
    call.v = view(v_, shape_.value_dim);
    call.out = view(out_, shape_.value_dim);
    run_.leave_out_padding(call);
  } else {
    call.q = view(absorbed_q_, shape_.rank + shape_.shared);
    call.out = view(latent_out_, shape_.rank);
    run_.cache->attach(call, {0, 1});
  }
  return call;
}

void LatentAttention::Call::check() const {
  run_.prepare(layer_.rotary_);
  if (shape_.heads == 0) return;
  const Form form = run_.cache ? Form::absorbed : Form::expanded;
  run_.check(plan_for(form), run_.problem(call_for(form), {0, shape_.heads}));
}

// The expanded form comes first, because it writes zeros for the other's sequences.
void LatentAttention::Call::attend(const HeadMap::Bundle& /*all*/) const {
  expand();
  attend(Form::expanded);
  if (!run_.cache) return;
  absorb();
  attend(Form::absorbed);
  for_each_head(Form::absorbed, [&](int64_t h, Range rows) {
    apply_alone(layer_.heads_[h].value, latent_out_.from(h * shape_.rank),
                out_.from(h * shape_.value_dim), rows);
  });
}

void LatentAttention::Call::project_inputs() const {
  if (layer_.q_down_) {
    run_.project(*layer_.q_down_, run_.x(), low_queries_);
    run_.for_each_token(run_.batch, shape_.q_rank, [&](const Run::Token& token) {
      layer_.q_norm_.apply(low_queries_.from(0, token.row), 1);
    });
    run_.project(layer_.q_, {low_queries_.data, ATTNC_F32, low_queries_.stride, shape_.q_rank}, q_);
  } else {
    run_.project(layer_.q_, run_.x(), q_);
  }
  run_.project_sources(layer_.kv_down_, latent_, {0, layer_.kv_down_.width()});
}

void LatentAttention::Call::place() const {
  const attnc_tensor row = heads_in(latent_, 1, run_.tokens, {0, 1}, shape_.rank + shape_.shared);
  const Rotary& rotary = layer_.rotary_;
  const auto place_queries = [&](const Run::Token& token) {
    run_.aim(rotary, token);
    rotary.apply(token.angles, {q_[token.row] + shape_.head_dim - shape_.shared, shape_.head_dim},
                 shape_.heads);
  };
  if (run_.apart) run_.for_each_token(run_.batch, q_.stride, place_queries);
  run_.for_each_token(run_.sources, q_.stride, [&](const Run::Token& token) {
    layer_.kv_norm_.apply(latent_.from(0, token.row), 1);
    run_.apart ? run_.aim(rotary, token) : place_queries(token);
    rotary.apply(token.angles, latent_.from(shape_.rank, token.row), 1);
    run_.store(token, row, {});
  });
}

// Sequences of the other form stay in the batch, with no keys, so that each keeps its index.
void LatentAttention::Call::attend(Form form) const {
  attnc_attention_args call = call_for(form);
  bool any = false;
  for (int64_t b = 0; b < run_.args.batch; ++b) {
    const int64_t length = form == Form::absorbed ? call.kv_lengths[b] : run_.sources.of(b).size();
    lengths_[b] = form_of(b) == form ? i32(length) : 0;
    any = any || form_of(b) == form;
  }
  call.kv_lengths = lengths_;
  if (any) run_.attend(plan_for(form), run_.problem(call, {0, shape_.heads}), workspace_);
}

template <class Visit>
void LatentAttention::Call::for_each_head(Form form, Visit visit) const {
  for (int64_t first = 0, end = 0; first < run_.args.batch; first = end) {
    while (end < run_.args.batch && form_of(end) == form_of(first)) ++end;
    if (form_of(first) != form) continue;
    const Tokens& all = form == Form::expanded ? run_.sources : run_.batch;
    const Range rows = {all.of(first).begin, all.of(end - 1).end};
    const auto work = static_cast<double>(std::max<int64_t>(rows.size(), 8) * q_.stride);
    run_.executor.for_work(work * static_cast<double>(shape_.rank))
        .share(shape_.heads, [&](int64_t, Executor::Queue& queue) {
          queue.drain([&](int64_t head) { visit(head, rows); });
        });
  }
}

void LatentAttention::Call::expand() const {
  const int64_t own = shape_.head_dim - shape_.shared;
  for_each_head(Form::expanded, [&](int64_t h, Range rows) {
    const RowView<float> key = k_.from(h * shape_.head_dim);
    apply_alone(layer_.heads_[h].key, latent_, key, rows);
    copy_rows(latent_.from(shape_.rank), key.from(own), rows, shape_.shared);
    apply_alone(layer_.heads_[h].value, latent_, v_.from(h * shape_.value_dim), rows);
  });
}

void LatentAttention::Call::absorb() const {
  const int64_t own = shape_.head_dim - shape_.shared;
  for_each_head(Form::absorbed, [&](int64_t h, Range rows) {
    const RowView<float> query = q_.from(h * shape_.head_dim);
    const RowView<float> absorbed = absorbed_q_.from(h * (shape_.rank + shape_.shared));
    apply_alone(layer_.heads_[h].key_transposed, query, absorbed, rows);
    copy_rows(query.from(own), absorbed.from(shape_.rank), rows, shape_.shared);
  });
}

}  // namespace attnc::runtime
