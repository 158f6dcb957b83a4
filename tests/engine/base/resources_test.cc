#include "engine/base/resources.h"

#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>

namespace onnxd {
namespace {

namespace fs = std::filesystem;

class ResourcesTest : public testing::Test {
 protected:
  void SetUp() override {
    root_ = (fs::path(testing::TempDir()) / "cgroup-XXXXXX").string();
    ASSERT_NE(mkdtemp(root_.data()), nullptr);
  }
  void TearDown() override { fs::remove_all(root_); }

  void Write(const fs::path& file, std::string_view text) const {
    fs::create_directories((root_ / file).parent_path());
    std::ofstream(root_ / file) << text;
  }

  std::string root_;
};

TEST_F(ResourcesTest, TheTightestAncestorBindsInCgroupV2) {
  Write("proc/self/cgroup", "0::/pod/container\n");
  Write("sys/fs/cgroup/pod/container/cpu.max", "max 100000\n");
  Write("sys/fs/cgroup/pod/container/memory.max", "268435456\n");
  Write("sys/fs/cgroup/pod/cpu.max", "50000 100000\n");
  Write("sys/fs/cgroup/pod/memory.max", "max\n");
  EXPECT_EQ(AvailableCpus(root_), 1);
  EXPECT_EQ(AvailableMemory(root_), 256 << 20);
}

TEST_F(ResourcesTest, TheThrottlingLimitBindsWhenItIsLower) {
  Write("proc/self/cgroup", "0::/\n");
  Write("sys/fs/cgroup/memory.max", "268435456\n");
  Write("sys/fs/cgroup/memory.high", "max\n");
  EXPECT_EQ(AvailableMemory(root_), 256 << 20);
  Write("sys/fs/cgroup/memory.high", "134217728\n");
  EXPECT_EQ(AvailableMemory(root_), 128 << 20);
}

TEST_F(ResourcesTest, AContainerFindsItsGroupAtTheTopInCgroupV1) {
  Write("proc/self/cgroup", "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n");
  Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "100000\n");
  Write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  Write("sys/fs/cgroup/memory/memory.limit_in_bytes", "134217728\n");
  EXPECT_EQ(AvailableCpus(root_), 1);
  EXPECT_EQ(AvailableMemory(root_), 128 << 20);
}

TEST_F(ResourcesTest, NoQuotaLeavesTheMachine) {
  const int cpus = AvailableCpus(root_);
  const int64_t memory = AvailableMemory(root_);
  Write("proc/self/cgroup", "4:memory:/\n2:cpu:/\n");
  Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  Write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  Write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  EXPECT_EQ(AvailableCpus(root_), cpus);
  EXPECT_EQ(AvailableMemory(root_), memory);
}

}  // namespace
}  // namespace onnxd
