// What libonnxruntime-attnc.so exports.
#include <memory>
#include <span>
#include <string>

#include "runtime/bindings/onnxruntime/provider.h"

namespace attnc::ort {
namespace {

void offer_the_cpu(OrtEpFactory* factory, std::span<const OrtHardwareDevice* const> devices,
                   std::span<OrtEpDevice*> offered, size_t& count) {
  count = 0;
  for (const OrtHardwareDevice* device : devices) {
    if (count > 0 || offered.empty() ||
        Ort::GetApi().HardwareDevice_Type(device) != OrtHardwareDeviceType_CPU)
      continue;
    Ort::ThrowOnError(
        Ort::GetEpApi().CreateEpDevice(factory, device, nullptr, nullptr, offered.data()));
    count = 1;
  }
}

/// The provider works in ONNX Runtime's own memory, so it has no allocators, transfers or streams.
template <class Made>
OrtStatus* make_none(Made** made) {
  *made = nullptr;
  return nullptr;
}

OrtEpFactory make_factory() {
  OrtEpFactory factory{};
  factory.ort_version_supported = ORT_API_VERSION;
  factory.GetName = [](const OrtEpFactory*) noexcept { return kProviderName; };
  factory.GetVendor = [](const OrtEpFactory*) noexcept { return "attnc"; };
  factory.GetVendorId = [](const OrtEpFactory*) noexcept { return uint32_t{0}; };
  factory.GetVersion = [](const OrtEpFactory*) noexcept { return attnc_version(); };
  factory.GetSupportedDevices = [](OrtEpFactory* self, const OrtHardwareDevice* const* devices,
                                   size_t device_count, OrtEpDevice** offered, size_t room,
                                   size_t* count) noexcept {
    return guarded([&] { offer_the_cpu(self, {devices, device_count}, {offered, room}, *count); });
  };
  factory.CreateEp = [](OrtEpFactory*, const OrtHardwareDevice* const*,
                        const OrtKeyValuePairs* const*, size_t, const OrtSessionOptions* options,
                        const OrtLogger* logger, OrtEp** made) noexcept {
    return guarded([&] { *made = std::make_unique<Provider>(options, logger).release(); });
  };
  factory.ReleaseEp = [](OrtEpFactory*, OrtEp* made) noexcept {
    delete static_cast<Provider*>(made);
  };
  factory.CreateAllocator = [](OrtEpFactory*, const OrtMemoryInfo*, const OrtKeyValuePairs*,
                               OrtAllocator** made) noexcept { return make_none(made); };
  factory.ReleaseAllocator = [](OrtEpFactory*, OrtAllocator*) noexcept {};
  factory.CreateDataTransfer = [](OrtEpFactory*, OrtDataTransferImpl** made) noexcept {
    return make_none(made);
  };
  factory.IsStreamAware = [](const OrtEpFactory*) noexcept { return false; };
  factory.CreateSyncStreamForDevice =
      [](OrtEpFactory*, const OrtMemoryDevice*, const OrtKeyValuePairs*,
         OrtSyncStreamImpl** made) noexcept { return make_none(made); };
  return factory;
}

}  // namespace
}  // namespace attnc::ort

extern "C" {

ATTNC_API OrtStatus* CreateEpFactories(const char* /*name*/, const OrtApiBase* base,
                                       const OrtLogger* /*logger*/, OrtEpFactory** factories,
                                       size_t room, size_t* count) {
  const OrtApi* const api = base->GetApi(ORT_API_VERSION);
  if (!api) {
    const std::string message =
        fmt::format("attnc needs ONNX Runtime 1.{} or later, but this is {}", ORT_API_VERSION,
                    base->GetVersionString());
    return base->GetApi(1)->CreateStatus(ORT_FAIL, message.c_str());
  }
  Ort::InitApi(api);
  return attnc::ort::guarded([&] {
    attnc::ort::require(room > 0, "there is no room for attnc's factory");
    factories[0] = new OrtEpFactory(attnc::ort::make_factory());
    *count = 1;
  });
}

ATTNC_API OrtStatus* ReleaseEpFactory(OrtEpFactory* factory) {
  delete factory;
  return nullptr;
}

/// This is for attnc.onnxruntime.inspect.
ATTNC_API void attnc_onnxruntime_listen(attnc::ort::Listener listener) {
  attnc::ort::listen(listener);
}
}
