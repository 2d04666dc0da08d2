// The order of work on streams. All work is done at once, and vector clocks tell whether a real card might have
// reordered it. A clock holds, for each stream, the last of its operations that is known to be over.
#pragma once
#include <ATen/core/Tensor.h>

#include <list>
#include <mutex>
#include <set>

namespace rehearsal {
using Clock = std::vector<int64_t>;
constexpr int64_t kHost = 0, kDefaultStream = 1;

std::mutex order_lock;  // autograd's thread and the copying ones launch work too
std::vector<Clock> clocks{{0}, {0, 0}};
std::set<std::string> races;
thread_local int64_t current_stream = kDefaultStream;
extern "C" {
bool waiting_is_an_error = false;
}

struct Access {
  std::string name;
  int64_t stream, tick;
  char *start, *stop;
  bool writes;

  Access(const std::string& name, const at::Tensor& tensor, bool writes)
      : name(name), stream(current_stream), tick(clocks[stream][stream]), writes(writes) {
    int64_t span = tensor.numel() > 0;
    for (int64_t dim = 0; span && dim < tensor.dim(); ++dim) span += (tensor.size(dim) - 1) * tensor.stride(dim);
    start = static_cast<char*>(const_cast<void*>(tensor.storage().data())) + tensor.storage_offset() * tensor.itemsize();
    stop = start + span * tensor.itemsize();
  }
  bool is_over_for(int64_t other) const {
    auto reached = [&](const Clock& clock) { return stream < int64_t(clock.size()) && clock[stream] >= tick; };
    return reached(clocks[other]) || reached(clocks[kHost]);
  }
  bool clashes_with(const Access& other) const {
    return (writes || other.writes) && start < other.stop && other.start < stop;
  }
  void require_after(const Access& earlier) const {
    if (!earlier.is_over_for(stream)) races.insert(text() + " does not wait for " + earlier.text());
  }
  std::string text() const { return name + (stream == kDefaultStream ? "" : " on a side stream"); }
};

// What has been done to one block of the card's memory.
struct History {
  int64_t owner = current_stream;
  std::list<Access> accesses;

  void add(const Access& access) {
    accesses.remove_if([&](const Access& earlier) {
      if (access.clashes_with(earlier)) access.require_after(earlier);
      bool covered = access.start <= earlier.start && earlier.stop <= access.stop && access.writes >= earlier.writes;
      return earlier.is_over_for(kHost) || (covered && earlier.stream == access.stream);
    });
    accesses.push_back(access);
  }
  ~History() {  // The allocator hands the block at once to the owner's next tensor.
    std::scoped_lock guard(order_lock);
    for (auto& access : accesses)
      if (!access.is_over_for(owner)) races.insert("memory was freed under " + access.text());
  }
};

// A copy to pinned memory. Until the host has waited for it, its target reads as NaN, or as -1.
struct Download {
  Access target;
  c10::Storage memory;
  std::string values{target.start, target.stop};

  void arrive() const {
    if (std::any_of(target.start, target.stop, [](char byte) { return byte != char(0xFF); }))
      races.insert("the host wrote to memory that a copy had yet to reach");
    std::copy(values.begin(), values.end(), target.start);
  }
};
std::list<Download> downloads;

template <typename Condition>
void deliver_if(Condition is_due) {
  std::list<Download> delivered;  // freed after the lock, since that can need Python's
  std::scoped_lock guard(order_lock);
  for (auto next = downloads.begin(); next != downloads.end();) {
    if (auto download = next++; is_due(download->target)) {
      download->arrive();
      delivered.splice(delivered.end(), downloads, download);
    }
  }
}

int64_t new_stream() {
  std::scoped_lock guard(order_lock);
  clocks.emplace_back(clocks.size() + 1);
  return clocks.size() - 1;
}

Clock clock_of(int64_t stream) {
  std::scoped_lock guard(order_lock);
  return clocks[stream];
}

void wait_for(int64_t stream, Clock clock) {
  TORCH_CHECK(stream != kHost || !waiting_is_an_error, "called a synchronizing CUDA operation");
  {
    std::scoped_lock guard(order_lock);
    Clock& own = clocks[stream];
    own.resize(std::max(own.size(), clock.size()));
    for (size_t other = 0; other < clock.size(); ++other) own[other] = std::max(own[other], clock[other]);
  }
  deliver_if([](const Access& target) { return target.is_over_for(kHost); });
}

void switch_stream(int64_t stream) { current_stream = stream; }

std::vector<std::string> take_races() {
  std::scoped_lock guard(order_lock);
  auto found = std::exchange(races, {});
  return {found.begin(), found.end()};
}
}  // namespace rehearsal
