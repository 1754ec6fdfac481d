/* Opens a model in ONNX Runtime with attnc as a provider. The session then runs like any other.
 *
 * usage: example PLUGIN MODEL, where PLUGIN is the path of libonnxruntime-attnc.so */
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char* const kProvider = "AttncExecutionProvider";
static const OrtApi* ort;

static void check(OrtStatus* status) {
  if (!status) return;
  fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
  exit(1);
}

static void add_attnc(OrtEnv* env, OrtSessionOptions* options, const char* plugin) {
  check(ort->RegisterExecutionProviderLibrary(env, kProvider, plugin));
  const OrtEpDevice* const* devices = NULL;
  size_t count = 0;
  check(ort->GetEpDevices(env, &devices, &count));
  const char* const keys[] = {"arithmetic"};
  const char* const values[] = {"f32"};
  for (size_t i = 0; i < count; ++i) {
    if (strcmp(ort->EpDevice_EpName(devices[i]), kProvider) == 0)
      check(ort->SessionOptionsAppendExecutionProvider_V2(options, env, &devices[i], 1, keys,
                                                          values, 1));
  }
}

static size_t count_taken(const OrtSession* session) {
  const OrtEpAssignedSubgraph* const* parts = NULL;
  size_t count = 0;
  size_t taken = 0;
  check(ort->Session_GetEpGraphAssignmentInfo(session, &parts, &count));
  for (size_t i = 0; i < count; ++i) {
    const char* provider = NULL;
    check(ort->EpAssignedSubgraph_GetEpName(parts[i], &provider));
    taken += strcmp(provider, kProvider) == 0;
  }
  return taken;
}

int main(int argc, char** argv) {
  ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
  if (argc != 3 || !ort) {
    fprintf(stderr, "usage: %s PLUGIN MODEL, with ONNX Runtime 1.%d or later\n", argv[0],
            ORT_API_VERSION);
    return 2;
  }
  OrtEnv* env = NULL;
  OrtSessionOptions* options = NULL;
  OrtSession* session = NULL;
  check(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "example", &env));
  check(ort->CreateSessionOptions(&options));
  add_attnc(env, options, argv[1]);
  check(ort->AddSessionConfigEntry(options, "session.record_ep_graph_assignment_info", "1"));
  check(ort->CreateSession(env, argv[2], options, &session));
  printf("%s runs %zu of the model's attentions\n", kProvider, count_taken(session));

  ort->ReleaseSession(session);
  ort->ReleaseSessionOptions(options);
  ort->ReleaseEnv(env);
  return 0;
}
