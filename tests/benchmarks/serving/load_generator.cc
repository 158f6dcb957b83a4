// Sends one gRPC request again and again to a server on loopback, and prints what happened as JSON.
//
//   load_generator PORT METHOD REQUEST_FILE SECONDS clients N    each of N waits for its answer
//   load_generator PORT METHOD REQUEST_FILE SECONDS rate N       N a second, whatever comes back
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <iostream>
#include <list>
#include <sstream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"

namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// Answers in this first share of the time are left out.
constexpr double kWarmUpShare = 0.15;
constexpr size_t kMaxInFlight = 10'000;

struct Call {
  grpc::ClientContext context;
  grpc::ByteBuffer response;
  grpc::Status status;
  std::unique_ptr<grpc::GenericClientAsyncResponseReader> reader;
  double due = 0;
  std::list<Call>::iterator place;
};

class Generator {
 public:
  Generator(const std::shared_ptr<grpc::Channel>& channel, std::string method,
            const std::string& request)
      : stub_(channel), method_(std::move(method)) {
    const grpc::Slice slice(request);
    request_ = grpc::ByteBuffer(&slice, 1);
  }

  // One of `clients` and `rate` is 0.
  void Run(double seconds, int clients, double rate) {
    for (int i = 0; i < clients; ++i) Send(Now());
    double next = rate > 0 ? 0 : seconds;
    while (true) {
      const double now = Now();
      if (now >= seconds) break;
      // Latency counts from when a request was due, so falling behind cannot flatter the server.
      while (next <= now) Send(std::exchange(next, next + 1 / rate));
      void* tag = nullptr;
      bool ok = false;
      const auto wait = std::chrono::ceil<std::chrono::microseconds>(Seconds(next - now));
      if (queue_.AsyncNext(&tag, &ok, std::chrono::system_clock::now() + wait) !=
          grpc::CompletionQueue::GOT_EVENT) {
        continue;
      }
      Call& call = *static_cast<Call*>(tag);
      if (Now() > kWarmUpShare * seconds) Record(call);
      calls_.erase(call.place);
      if (clients > 0) Send(Now());
    }
    for (Call& call : calls_) call.context.TryCancel();
    queue_.Shutdown();
    void* tag = nullptr;
    for (bool ok = false; queue_.Next(&tag, &ok);) continue;
  }

  std::string Json() {
    std::ranges::sort(latencies_);
    const auto count = static_cast<double>(latencies_.size());
    const auto percentile = [&](double share) {
      return latencies_.empty() ? 0 : latencies_[static_cast<size_t>(share * count)];
    };
    return absl::StrFormat(
        R"({"per_second": %g, "p50": %g, "p99": %g, "answered": %.0f, "refused": %d, "failed": %d})",
        count > 1 ? (count - 1) / (last_ - first_) : 0, percentile(0.5), percentile(0.99), count,
        refused_, failed_);
  }

 private:
  double Now() const { return Seconds(Clock::now() - start_).count(); }

  void Send(double due) {
    if (calls_.size() >= kMaxInFlight) {
      ++failed_;
      return;
    }
    Call& call = calls_.emplace_front();
    call.place = calls_.begin();
    call.due = due;
    call.reader = stub_.PrepareUnaryCall(&call.context, method_, request_, &queue_);
    call.reader->StartCall();
    call.reader->Finish(&call.response, &call.status, &call);
  }

  void Record(const Call& call) {
    if (call.status.ok()) {
      last_ = Now();
      if (latencies_.empty()) first_ = last_;
      latencies_.push_back(last_ - call.due);
    } else if (call.status.error_code() == grpc::StatusCode::UNAVAILABLE) {
      ++refused_;
    } else if (++failed_ == 1) {
      std::cerr << call.status.error_message() << '\n';
    }
  }

  grpc::GenericStub stub_;
  std::string method_;
  grpc::ByteBuffer request_;
  grpc::CompletionQueue queue_;
  std::list<Call> calls_;
  const Clock::time_point start_ = Clock::now();
  std::vector<double> latencies_;
  double first_ = 0;
  double last_ = 0;
  int64_t refused_ = 0;
  int64_t failed_ = 0;
};

}  // namespace

int main(int argc, char** argv) {
  int port = 0;
  double seconds = 0;
  double amount = 0;
  if (argc != 7 || !absl::SimpleAtoi(argv[1], &port) || !absl::SimpleAtod(argv[4], &seconds) ||
      !absl::SimpleAtod(argv[6], &amount) || !(amount > 0)) {
    std::cerr << "Usage: load_generator PORT METHOD REQUEST_FILE SECONDS clients|rate N\n";
    return 2;
  }
  std::ostringstream request;
  request << std::ifstream(argv[3], std::ios::binary).rdbuf();

  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  const auto channel = grpc::CreateCustomChannel(absl::StrFormat("ipv4:127.0.0.1:%d", port),
                                                 grpc::InsecureChannelCredentials(), arguments);
  if (!channel->WaitForConnected(std::chrono::system_clock::now() + std::chrono::seconds(60))) {
    std::cerr << "Nothing answers on port " << port << '\n';
    return 1;
  }
  Generator generator(channel, argv[2], request.str());
  const bool paced = std::string_view(argv[5]) == "rate";
  generator.Run(seconds, paced ? 0 : static_cast<int>(amount), paced ? amount : 0);
  std::cout << generator.Json() << '\n';
}
