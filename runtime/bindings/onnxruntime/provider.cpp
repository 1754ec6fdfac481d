#include "runtime/bindings/onnxruntime/provider.h"

#include <algorithm>
#include <charconv>
#include <ranges>
#include <string_view>
#include <utility>

namespace attnc::ort {
namespace {

thread_local Listener listening = nullptr;

Settings settings_in(const OrtSessionOptions* options) {
  constexpr std::string_view kPrefix = "ep.attncexecutionprovider.";
  OrtKeyValuePairs* entries = nullptr;
  Ort::ThrowOnError(Ort::GetApi().GetSessionOptionsConfigEntries(options, &entries));
  Settings settings;
  for (const auto& [key, value] : Ort::KeyValuePairs(entries).GetKeyValuePairs()) {
    if (!key.starts_with(kPrefix)) continue;
    const std::string name = key.substr(kPrefix.size());
    if (name == "arithmetic") {
      settings.arithmetic = value;
    } else {
      require(name == "threads", "attnc has no option {}; it has arithmetic and threads", name);
      const char* const end = value.data() + value.size();
      const auto [stop, error] = std::from_chars(value.data(), end, settings.threads);
      require(error == std::errc() && stop == end && settings.threads > 0,
              "attnc's option threads is \"{}\", but it must be a positive number", value);
    }
  }
  // attnc checks its options when it makes a plan, and a mistake should not wait for the first run.
  AttentionArgs args;
  args.q = args.k = args.v = args.out = attnc_bhsd(nullptr, ATTNC_F32, 1, 1, 1, 1);
  const Plan checked(args, settings.options());
  return settings;
}

struct Claim {
  Region region;
  std::unique_ptr<Kernel> kernel;
};

Claim claim_at(const Node& node, const Regions& regions, const Settings& settings) {
  const Core core = core_at(node);
  const auto claim = [&](bool as_layer) {
    const Region region = regions.around(core, as_layer);
    return Claim{region, std::make_unique<Kernel>(region, as_layer, settings)};
  };
  if (!core.may_be_in_a_layer) return claim(false);
  try {
    return claim(true);
  } catch (const std::exception&) {
    return claim(false);
  }
}

}  // namespace

void listen(Listener listener) { listening = listener; }

struct Provider::Compiled : OrtNodeComputeInfo {
  explicit Compiled(std::unique_ptr<Kernel> own) : OrtNodeComputeInfo{}, kernel(std::move(own)) {
    ort_version_supported = ORT_API_VERSION;
    CreateState = [](OrtNodeComputeInfo*, OrtNodeComputeContext*, void** state) -> OrtStatus* {
      *state = nullptr;
      return nullptr;
    };
    Compute = [](OrtNodeComputeInfo* self, void*, OrtKernelContext* context) {
      return guarded([&] { static_cast<Compiled*>(self)->kernel->run(context); });
    };
    ReleaseState = [](OrtNodeComputeInfo*, void*) {};
  }

  std::unique_ptr<Kernel> kernel;
};

Provider::Provider(const OrtSessionOptions* options, const OrtLogger* logger)
    : OrtEp{}, settings_(settings_in(options)), logger_(logger) {
  ort_version_supported = ORT_API_VERSION;
  GetName = [](const OrtEp*) noexcept { return kProviderName; };
  GetCapability = [](OrtEp* self, const OrtGraph* graph, OrtEpGraphSupportInfo* claims) noexcept {
    return guarded([&] { static_cast<Provider*>(self)->claim(graph, claims); });
  };
  Compile = [](OrtEp* self, const OrtGraph**, const OrtNode** fused, size_t count,
               OrtNodeComputeInfo** compiled, OrtNode**) noexcept {
    return guarded([&] {
      auto& provider = *static_cast<Provider*>(self);
      for (size_t i = 0; i < count; ++i)
        compiled[i] = provider.compile(Ort::ConstNode(fused[i])).release();
      provider.waiting_.clear();
    });
  };
  ReleaseNodeComputeInfos = [](OrtEp*, OrtNodeComputeInfo** compiled, size_t count) noexcept {
    for (size_t i = 0; i < count; ++i) delete static_cast<Compiled*>(compiled[i]);
  };
}

// A kernel is made now, since the nodes that compute its shapes are out of sight later.
void Provider::claim(const OrtGraph* graph, OrtEpGraphSupportInfo* claims) {
  const Graph ours(graph, kProviderName);
  Regions regions(ours);
  for (const Node& node : ours.nodes()) {
    if (node.is_of_another_provider || !looks_like_attention(node)) continue;
    try {
      auto [region, kernel] = claim_at(node, regions, settings_);
      std::vector<const OrtNode*> handles;
      for (const Node* member : region.nodes) handles.push_back(member->handle);
      const OrtNodeFusionOptions fusion = {ORT_API_VERSION};
      Ort::ThrowOnError(Ort::GetEpApi().EpGraphSupportInfo_AddNodesToFuse(claims, handles.data(),
                                                                          handles.size(), &fusion));
      regions.claim(region);
      report(node, nullptr, kernel->is_layer());
      waiting_.push_back(std::move(kernel));
    } catch (const std::exception& reason) {
      report(node, reason.what(), false);
    }
  }
}

// ONNX Runtime may ask for claims more than once, and compiles the latest.
std::unique_ptr<Provider::Compiled> Provider::compile(Ort::ConstNode fused) {
  const std::string output = fused.GetOutputs().at(0).GetName();
  for (std::unique_ptr<Kernel>& kernel : std::views::reverse(waiting_)) {
    if (!kernel || !kernel->makes(output)) continue;
    kernel->bind(fused);
    return std::make_unique<Compiled>(std::move(kernel));
  }
  refuse("attnc has not claimed the node that makes {}", output);
}

void Provider::report(const Node& node, const char* reason, bool is_layer) const {
  if (listening) listening(node.name.c_str(), reason, is_layer);
  const std::string line =
      reason ? fmt::format("attnc leaves {}: {}", node.name, reason)
             : fmt::format("attnc takes {}{}", node.name, is_layer ? ", with its projections" : "");
  logger_.LogMessage(ORT_LOGGING_LEVEL_INFO, "attnc", 0, "", line.c_str());
}

}  // namespace attnc::ort
