// attnc as one of ggml's devices: an accelerator on host memory that takes only fused attention.
#include <ggml-backend-impl.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <exception>
#include <stdexcept>
#include <string>
#include <string_view>

#include "runtime/bindings/ggml/permissions.h"
#include "runtime/bindings/ggml/runner.h"

namespace attnc::ggml {
namespace {

constexpr const char* kName = "attnc";

// ggml's own log is silent in llama-bench, where it matters most whether attnc ran.
void say(const std::string& text) { std::fputs(("attnc: " + text + "\n").c_str(), stderr); }

// With `-fa auto`, a new llama.cpp context first lays out graphs of one token for each sequence,
// and turns fused attention off if that lands on another device than the CPU. Nothing marks those
// graphs, whose keys need not come from a cache. So this thread declines attention until it sees a
// longer batch, or is told to compute. A probe always has a mask, which most encoders lack.
thread_local bool may_be_probed = false;

bool is_probe(const ggml_tensor& node) {
  constexpr int64_t kMostSequences = 256;
  if (node.src[0]->ne[1] * node.src[0]->ne[3] > kMostSequences) may_be_probed = false;
  return may_be_probed && node.src[3];
}

/// llama.cpp pads its cache to 256 keys. For one token on so few, leaving ggml's graph costs more
/// than attnc saves.
bool is_too_small(const ggml_tensor& node) {
  return node.src[0]->ne[1] * node.src[0]->ne[3] == 1 && node.src[1]->ne[1] <= 256 &&
         !node.src[5] && std::string_view(node.src[1]->name).starts_with("cache_");
}

bool computes_nothing(const ggml_tensor& node) {
  return node.op == GGML_OP_NONE || node.op == GGML_OP_RESHAPE || node.op == GGML_OP_VIEW ||
         node.op == GGML_OP_PERMUTE || node.op == GGML_OP_TRANSPOSE;
}

bool supports(ggml_backend_dev_t /*device*/, const ggml_tensor* node) {
  return computes_nothing(*node) ||
         (is_expressible(*node) && !is_probe(*node) && !is_too_small(*node));
}

// llama.cpp's vision and audio encoders give their count of threads to the CPU's back end alone. So
// a back end that has been given none follows the latest that another was given.
std::atomic<int32_t> latest_threads = 0;

struct Context {
  int32_t threads() const {
    const int32_t given = own_threads > 0 ? own_threads : latest_threads.load();
    return given > 0 ? given : attnc_default_threads();
  }

  Runner runner;
  int32_t own_threads = 0;
};

Context& context_of(ggml_backend_t backend) { return *static_cast<Context*>(backend->context); }

void set_threads(ggml_backend_t backend, int threads) {
  may_be_probed = false;
  latest_threads = context_of(backend).own_threads = std::clamp(threads, 1, 1024);
}

ggml_status compute(ggml_backend_t backend, ggml_cgraph* graph) try {
  Context& context = context_of(backend);
  const int32_t threads = context.threads();
  for (int n = 0; n < ggml_graph_n_nodes(graph); ++n) {
    const ggml_tensor& node = *ggml_graph_node(graph, n);
    if (computes_nothing(node) || ggml_is_empty(&node) ||
        (node.flags & GGML_TENSOR_FLAG_COMPUTE) == 0)
      continue;
    if (!is_expressible(node))
      throw std::runtime_error(std::string("cannot compute ") + ggml_op_desc(&node));
    const Plan& plan = context.runner.run(node, threads);
    static std::atomic_flag announced;
    if (!announced.test_and_set())
      say(std::string("version ") + attnc_version() + " is running attention on " +
          plan.describe() + permissions().describe_tolerance() +
          ", threads=" + std::to_string(threads));
  }
  return GGML_STATUS_SUCCESS;
} catch (const std::bad_alloc&) {
  return GGML_STATUS_ALLOC_FAILED;
} catch (const std::exception& error) {
  say(std::string("error: ") + error.what());
  return GGML_STATUS_FAILED;
}

ggml_backend_t create_backend(ggml_backend_dev_t device, const char* /*params*/) {
  static ggml_guid guid = {0x9d, 0x41, 0x0e, 0x6b, 0xa7, 0x52, 0x4c, 0x18,
                           0xb3, 0xe9, 0x27, 0xc4, 0x5a, 0x80, 0xf1, 0x36};
  const ggml_backend_i functions = {.get_name = [](ggml_backend_t) { return kName; },
                                    .free =
                                        [](ggml_backend_t backend) {
                                          delete &context_of(backend);
                                          delete backend;
                                        },
                                    .graph_compute = compute};
  may_be_probed = true;
  return new ggml_backend{&guid, functions, device, new Context{Runner(permissions())}};
}

ggml_backend_dev_t device_of(ggml_backend_reg_t registry, size_t /*index*/) {
  constexpr const char* kDescription = "attnc's attention on the CPU";
  constexpr auto kType = GGML_BACKEND_DEVICE_TYPE_ACCEL;
  static ggml_backend_device device = {
      {.get_name = [](ggml_backend_dev_t) { return kName; },
       .get_description = [](ggml_backend_dev_t) { return kDescription; },
       .get_memory = [](ggml_backend_dev_t, size_t* free, size_t* total) { *free = *total = 0; },
       .get_type = [](ggml_backend_dev_t) { return kType; },
       .get_props =
           [](ggml_backend_dev_t, ggml_backend_dev_props* props) {
             *props = {.name = kName, .description = kDescription, .type = kType};
           },
       .init_backend = create_backend,
       .get_buffer_type = [](ggml_backend_dev_t) { return ggml_backend_cpu_buffer_type(); },
       .supports_op = supports,
       .supports_buft =
           [](ggml_backend_dev_t, ggml_backend_buffer_type_t type) {
             return ggml_backend_buft_is_host(type);
           }},
      registry};
  return &device;
}

void* find_function(ggml_backend_reg_t /*registry*/, const char* name) {
  return std::string_view(name) == "ggml_backend_set_n_threads"
             ? reinterpret_cast<void*>(set_threads)
             : nullptr;
}

/// ggml checks the interface's version itself. But it also renumbers its operations, and adds to
/// its tensors, without changing that.
bool matches_the_headers() {
  constexpr size_t kObjectBytes = 32;
  return ggml_tensor_overhead() == kObjectBytes + sizeof(ggml_tensor) &&
         std::string_view(ggml_op_name(GGML_OP_FLASH_ATTN_EXT)) == "FLASH_ATTN_EXT";
}

}  // namespace
}  // namespace attnc::ggml

extern "C" __attribute__((visibility("default"))) ggml_backend_reg_t ggml_backend_init() try {
  using namespace attnc::ggml;  // NOLINT(google-build-using-namespace)
  if (!matches_the_headers())
    throw std::runtime_error(
        "it was built for another version of ggml; build it again from this program's source");
  permissions();  // A bad value stops the loading here, and not a graph later.
  static ggml_backend_reg registry = {
      GGML_BACKEND_API_VERSION,
      {.get_name = [](ggml_backend_reg_t) { return kName; },
       .get_device_count = [](ggml_backend_reg_t) { return size_t{1}; },
       .get_device = device_of,
       .get_proc_address = find_function}};
  return &registry;
} catch (const std::exception& error) {
  attnc::ggml::say(std::string("error: the back end is not used: ") + error.what());
  return nullptr;
}
