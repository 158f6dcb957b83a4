#include "server/servables/precision.h"

#include <spdlog/spdlog.h>

#include <optional>

#include "engine/base/text.h"
#include "engine/model.h"
#include "server/servables/load_servable.h"
#include "server/store/findings.h"

namespace onnxd {

Precision ChoosePrecision(const ServableSource& source, Precision server_wide,
                          std::vector<Finding>& findings) {
  const std::optional<Precision> own =
      source.config ? source.config->settings.precision : std::nullopt;
  const Precision wanted = own.value_or(server_wide);
  if (CpuSupports(wanted)) return wanted;
  if (own) {
    FileFindings(kTaskSettingsFile, findings).Warning("config-ignored", kNoBf16);
  } else if (source.serve) {
    spdlog::warn("model {}: {}.", Quoted(source.model.name), kNoBf16);
  }
  return Precision::kFloat32;
}

}  // namespace onnxd
