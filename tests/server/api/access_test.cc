// The peers and headers that a test on loopback cannot produce.
#include "server/api/access.h"

#include <gtest/gtest.h>

namespace onnxd {
namespace {

using absl::StatusCode;

StatusCode Admin(const Caller& caller, const AccessOptions& options = {}) {
  return Authorize(options, caller, Privilege::kAdmin).code();
}

TEST(AccessTest, WithNoTokenOnlyLoopbackPeersAreAdmins) {
  for (const char* peer : {"127.0.0.1:1", "127.8.9.10:1", "[::1]:1", "[::ffff:127.0.0.1]:1"}) {
    EXPECT_EQ(Admin({.peer = peer}), StatusCode::kOk) << peer;
  }
  for (const char* peer : {"192.0.2.127:1", "[2001:db8::1]:1", "[::ffff:192.0.2.1]:1", "[::]:1",
                           "127.0.0.1.invalid:1", "localhost:1", ""}) {
    EXPECT_EQ(Admin({.peer = peer}), StatusCode::kPermissionDenied) << peer;
    EXPECT_TRUE(Authorize({}, {.peer = peer}, Privilege::kInference).ok()) << peer;
  }
}

TEST(AccessTest, WithATokenThePeerDoesNotMatter) {
  const AccessOptions options{.admin_token = "secret"};
  EXPECT_EQ(Admin({"192.0.2.1:1", "bearer secret", "models.test"}, options), StatusCode::kOk);
  for (const char* shown : {"", "secret", "Bearer ", "Bearer SECRET", "Basic secret"}) {
    EXPECT_EQ(Admin({"127.0.0.1:1", shown}, options), StatusCode::kUnauthenticated) << shown;
  }
}

TEST(AccessTest, ReboundNamesAndOtherSitesAreRefused) {
  const auto from = [](const char* host, const char* origin) {
    return Admin({"127.0.0.1:1", "", host, origin}, {.allowed_hosts = {"models.test"}});
  };
  EXPECT_EQ(from("localhost:8000", "http://localhost:8000"), StatusCode::kOk);
  EXPECT_EQ(from("[::1]:8000", ""), StatusCode::kOk);
  EXPECT_EQ(from("Models.Test", "https://models.test"), StatusCode::kOk);
  EXPECT_EQ(from("rebound.test:8000", "http://rebound.test:8000"), StatusCode::kPermissionDenied);
  EXPECT_EQ(from("localhost.rebound.test", ""), StatusCode::kPermissionDenied);
  EXPECT_EQ(from("localhost:8000", "http://localhost:3000"), StatusCode::kPermissionDenied);
  EXPECT_EQ(from("localhost:8000", "null"), StatusCode::kPermissionDenied);
}

}  // namespace
}  // namespace onnxd
