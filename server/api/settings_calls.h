// Triton's calls for trace and log settings. Each makes all of its changes or none, and gives the
// settings as they then are. A call with changes needs Privilege::kAdmin, which is checked here.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <variant>

#include "server/api/api.h"
#include "server/telemetry/trace_sampler.h"

namespace onnxd {

// An empty `model` stands for the server.
absl::StatusOr<TraceSettingTexts> CallTraceSettings(Api& api, const Caller& caller,
                                                    const std::string& model,
                                                    const TraceSettingTexts& changes);

// monostate is a value of none of the other types.
using LogSettingValue = std::variant<std::monostate, bool, uint32_t, std::string>;
using LogSettingValues = std::map<std::string, LogSettingValue>;

absl::StatusOr<LogSettingValues> CallLogSettings(Api& api, const Caller& caller,
                                                 const LogSettingValues& changes);

}  // namespace onnxd
