#include "server/servables/graph/run_costs.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>

namespace onnxd {
namespace {

// How often each size is chosen with a long queue, when a run takes `fixed` + `each` a request.
std::map<int64_t, int> Choices(RunCosts& costs, double fixed, double each) {
  std::map<int64_t, int> chosen;
  for (int run = 0; run < 1000; ++run) {
    const int64_t size = std::min<int64_t>(costs.NextBatchLimit(1), 64);
    costs.Record(size, size, fixed + each * size);
    ++chosen[size];
  }
  return chosen;
}

TEST(RunCostsTest, MergesWhereRunsShareMostOfTheirCost) {
  RunCosts costs;
  EXPECT_GT(Choices(costs, 5e-3, 1e-5)[64], 900);
}

TEST(RunCostsTest, RarelyMergesWhereNothingIsShared) {
  RunCosts costs;
  EXPECT_GT(Choices(costs, 0, 1e-3)[1], 950);
}

TEST(RunCostsTest, KeepsTheBatchesOfSlowModelsShort) {
  RunCosts costs;
  EXPECT_EQ(Choices(costs, 0.03, 0.07).rbegin()->first, 2);
}

TEST(RunCostsTest, FollowsAChangeInTheCosts) {
  RunCosts costs;
  Choices(costs, 0, 1e-3);
  Choices(costs, 1e-3, 1e-5);
  EXPECT_GT(Choices(costs, 1e-3, 1e-5)[64], 900);
}

}  // namespace
}  // namespace onnxd
