// What may still be running when a call's first kernel starts.
//
// In general anything: the kernel before it on the stream is unknown, and may be writing any tensor. But a
// graph that is being captured names its last node. If that is the last kernel of this library's previous
// call, then all that is older is complete (see `take_turn`), and every tensor but that call's outputs can be
// read early.
#pragma once

#include <cstdint>
#include <vector>

#include "common/gpu.h"

namespace hycore {

struct Bytes {
  uintptr_t begin, end;
};

// One call's view of the history, and its entry in it.
class History {
 public:
  void open(cudaStream_t stream);

  // Whether the previous kernel is known, and these bytes were complete before it began.
  bool settled(Bytes bytes) const;

  bool records() const { return captures_; }
  void will_write(Bytes bytes);

  // Asks that the call's only kernel may release its successor before its own wait, which gives a successor
  // with a long start more time. It is granted only where that keeps what may be running known, and short.
  bool release_early();

  // The call ends in another library's kernel, which leaves the next call nothing to rely on.
  void disown() { captures_ = false; }

  // After the call's last launch.
  void close();

 private:
  struct Tail {
    unsigned long long capture = 0;
    cudaGraphNode_t node = nullptr;  // null unless the next kernel has just this one before it
    bool operator==(const Tail&) const = default;
  };
  struct Entry {
    Tail tail;
    std::vector<Bytes> written;
    bool released_early = false;
  };

  static Entry& latest();
  bool find_tail(Tail& tail) const;

  cudaStream_t stream_ = nullptr;
  bool captures_ = false, follows_own_ = false;
  Entry own_;
};

}  // namespace hycore
