// Checked mode; a part of runtime.cpp. Kernels are built with ThreadSanitizer's instrumentation and without its
// runtime, so each of their loads and stores calls a hook below before it happens.
//
// A write is ordered before another thread's access only by a barrier with the flag of its memory. A read is also
// ordered by any later collective of its SIMD-group. Nothing orders two threadgroups.

struct Buffer {
  const char* name;
  char* data;
  long bytes;
  int element_bytes;
  bool output;
};

namespace {

// Who touched an element, and how many synchronisations they had passed.
struct Access {
  uint32_t threadgroup = 0, thread = 0, barriers = 0, simd_steps = 0;  // threadgroups count from 1
};

struct History {
  Access write, read, earlier_read;  // of the earlier reads that are still unordered, the furthest from `read`
};

struct Region {
  Buffer buffer;
  Space space;
  std::vector<History> elements;
};

class Checker {
 public:
  void begin_dispatch(const Buffer* buffers, int count, bool checked) {
    checked_ = checked, buffer_count_ = count;
    regions_.clear();
    for (int i = 0; i < count; ++i) add(buffers[i], buffers[i].output ? DEVICE : INPUT);
  }

  // An output that is never written is a placeholder, and shows as NaN if anything uses it.
  void end_dispatch() {
    for (const Region& region : regions_) {
      const auto unwritten = [](const History& element) { return !element.write.threadgroup; };
      const size_t count = std::count_if(region.elements.begin(), region.elements.end(), unwritten);
      if (region.space == DEVICE && count && count < region.elements.size())
        return fail("%zu unwritten elements in %s", count, region.buffer.name);
    }
    regions_.clear();
  }

  void begin_threadgroup() {
    ++threadgroup_;
    regions_.resize(buffer_count_);
    arrays_.clear();
    used_ = 0;
  }

  char* threadgroup_array(size_t index, long bytes, int element_bytes) {
    if (index >= arrays_.size()) arrays_.resize(index + 1);
    if (!arrays_[index]) {
      if (used_ + bytes > THREADGROUP_BYTES) fail("more than 32 KB of threadgroup memory");
      arrays_[index] = memory_ + used_ + GAP * (regions_.size() - buffer_count_);
      used_ += (bytes + 15) / 16 * 16;
      memset(arrays_[index], 0xff, bytes);  // NaN
      add({"threadgroup memory", arrays_[index], bytes, element_bytes, true}, THREADGROUP);
    }
    return arrays_[index];
  }

  void pass_barrier(int flags) {
    ++barriers_[flags];
    for (auto& steps : collectives_) ++steps;
  }

  void pass_collective(int simdgroup, int flags) { ++collectives_[simdgroup], ++simd_barriers_[flags][simdgroup]; }

  void touch(const void* pointer, size_t bytes, bool write) {
    const char* address = static_cast<const char*>(pointer);
    if (size_t(address - running->stack) < STACK_BYTES) return;
    for (Region& region : regions_) {
      const Buffer& buffer = region.buffer;
      const long offset = address - buffer.data, end = offset + bytes;
      if (offset < -GAP / 2 || offset >= buffer.bytes + GAP / 2) continue;
      if (offset < 0 || end > buffer.bytes) fail("out of bounds: byte %ld of %s", offset, buffer.name);
      if (region.space == INPUT) return write ? fail("a write to the input %s", buffer.name) : void();
      for (long at = offset / buffer.element_bytes; at * buffer.element_bytes < end; ++at) record(region, at, write);
      return;
    }
    fail("out of bounds: far from every buffer");
  }

 private:
  void add(const Buffer& buffer, Space space) {
    const size_t tracked = checked_ && space != INPUT ? buffer.bytes / buffer.element_bytes : 0;
    regions_.push_back({buffer, space, std::vector<History>(tracked)});
  }

  void record(Region& region, long at, bool write) {
    const uint32_t thread = running->position.index, simdgroup = thread / SIMD, barriers = barriers_[region.space];
    const uint32_t write_steps = simd_barriers_[region.space][simdgroup], read_steps = collectives_[simdgroup];
    const auto distance = [&](const Access& other) {
      return other.threadgroup != threadgroup_ ? 3 : other.thread / SIMD != simdgroup ? 2 : other.thread != thread;
    };
    const auto ordered = [&](const Access& other, uint32_t steps) {
      const int apart = distance(other);
      return !other.threadgroup || !apart || (apart < 3 && other.barriers != barriers) ||
             (apart == 1 && other.simd_steps != steps);
    };
    History& element = region.elements[at];
    const char* name = region.buffer.name;
    if (!ordered(element.write, write_steps))
      fail("race: element %ld of %s is %s after another thread's write", at, name, write ? "written" : "read");
    if (write) {
      if (!ordered(element.read, read_steps) || !ordered(element.earlier_read, read_steps))
        fail("race: element %ld of %s is written after another thread's read", at, name);
      element.write = {threadgroup_, thread, barriers, write_steps};
      return;
    }
    if (!element.write.threadgroup) fail("a read of unwritten element %ld of %s", at, name);
    if (!ordered(element.read, read_steps) &&
        (ordered(element.earlier_read, read_steps) || distance(element.read) >= distance(element.earlier_read)))
      element.earlier_read = element.read;
    element.read = {threadgroup_, thread, barriers, read_steps};
  }

  bool checked_;
  size_t buffer_count_;
  long used_;
  std::vector<Region> regions_;
  std::vector<char*> arrays_;
  uint32_t threadgroup_, barriers_[3], simd_barriers_[3][MOST_THREADS / SIMD], collectives_[MOST_THREADS / SIMD];
  alignas(64) char memory_[THREADGROUP_BYTES + 32 * GAP];
} checker;

struct SourceLocation {
  const char* file;
  unsigned line, column;
};

}  // namespace

#define ACCESS_HOOKS(N)                                                   \
  void __tsan_read##N(void* at) { checker.touch(at, N, false); }           \
  void __tsan_write##N(void* at) { checker.touch(at, N, true); }           \
  void __tsan_unaligned_read##N(void* at) { checker.touch(at, N, false); } \
  void __tsan_unaligned_write##N(void* at) { checker.touch(at, N, true); }
#define FAULT_HOOK(name, message) \
  void __ubsan_handle_##name(const SourceLocation* where) { fail(message " at line %u", where->line); }

extern "C" {
ACCESS_HOOKS(1) ACCESS_HOOKS(2) ACCESS_HOOKS(4) ACCESS_HOOKS(8) ACCESS_HOOKS(16)

void __tsan_init() {}

void* __tsan_memset(void* to, int value, size_t bytes) {
  checker.touch(to, bytes, true);
  return memset(to, value, bytes);
}

void* __tsan_memmove(void* to, const void* from, size_t bytes) {
  checker.touch(from, bytes, false);
  checker.touch(to, bytes, true);
  return memmove(to, from, bytes);
}

void* __tsan_memcpy(void* to, const void* from, size_t bytes) { return __tsan_memmove(to, from, bytes); }

FAULT_HOOK(out_of_bounds, "out of bounds: an array index")
FAULT_HOOK(type_mismatch_v1, "a misaligned access")
FAULT_HOOK(add_overflow, "integer overflow")
FAULT_HOOK(sub_overflow, "integer overflow")
FAULT_HOOK(mul_overflow, "integer overflow")
FAULT_HOOK(negate_overflow, "integer overflow")
FAULT_HOOK(divrem_overflow, "integer overflow")
}
