// Runs a kernel's threads as fibers on one x86-64 core.
//
// Threadgroups run one after another, and a SIMD-group runs alone up to the next threadgroup barrier. Its lanes take
// turns up to the next collective, which the scheduler then computes for all of them.
#include "runtime.h"

#include <algorithm>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <vector>

// Saves the callee-saved registers and the stack pointer in `from`, and resumes the fiber whose stack is `to`.
extern "C" void emu_switch(void** from, void* to);
asm(R"(.text
.hidden emu_switch
emu_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");

namespace {

constexpr int SIMD = 32, MOST_THREADS = 256, STACK_BYTES = 64 << 10, THREADGROUP_BYTES = 32 << 10, GAP = 4096;
enum Wait { FINISHED, THREADGROUP_BARRIER, SIMDGROUP_BARRIER, SHUFFLE, SUM, PREFIX_SUM, MULTIPLY };
enum Space { INPUT, DEVICE, THREADGROUP };  // the last two equal the mem_flags that order them

struct Thread {
  void* stack_pointer;
  char* stack;
  EmuPosition position;
  Wait wait;
  int line, argument;
  float a[2], b[2], c[2];
};

Thread threads[MOST_THREADS], *running, *last_lane;
alignas(64) char stacks[MOST_THREADS][STACK_BYTES + 192];  // the odd size spreads the stacks over the cache
void* scheduler;
void (*entry)(void**);
void** arguments;
char fault[300];

__attribute__((format(printf, 1, 2))) void fail(const char* format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(fault, sizeof fault, format, values);
  va_end(values);
  if (Thread* abandoned = running) emu_switch(&abandoned->stack_pointer, scheduler);
}

}  // namespace

#include "checker.h"

namespace {

inline void wait_for_lanes(Wait wait, int line, int argument = 0) {
  Thread* self = running;
  self->wait = wait, self->line = line, self->argument = argument;
  running = self == last_lane ? nullptr : self + 1;
  emu_switch(&self->stack_pointer, running ? running->stack_pointer : scheduler);
}

void thread_main() {
  entry(arguments);
  wait_for_lanes(FINISHED, 0);
}

constexpr int row_of(int lane) { return (lane >> 2 & 4) | (lane >> 1 & 3); }
constexpr int column_of(int lane) { return (lane >> 1 & 4) | (lane << 1 & 2); }

void multiply(Thread* lanes) {
  float a[8][8], b[8][8], c[8][8];
#pragma unroll
  for (int lane = 0; lane < SIMD; ++lane) {
    memcpy(&a[row_of(lane)][column_of(lane)], lanes[lane].a, 8);
    memcpy(&b[row_of(lane)][column_of(lane)], lanes[lane].b, 8);
    memcpy(&c[row_of(lane)][column_of(lane)], lanes[lane].c, 8);
  }
  for (int i = 0; i < 8; ++i)
    for (int k = 0; k < 8; ++k)
      for (int j = 0; j < 8; ++j) c[i][j] += a[i][k] * b[k][j];
#pragma unroll
  for (int lane = 0; lane < SIMD; ++lane) memcpy(lanes[lane].c, &c[row_of(lane)][column_of(lane)], 8);
}

bool agree(const Thread* group, int count) {
  for (int i = 1; i < count; ++i)
    if (group[i].wait != group[0].wait || group[i].line != group[0].line) {
      fail("divergence: some threads wait at line %d and others at line %d (0 is the end)", group[0].line,
           group[i].line);
      return false;
    }
  return true;
}

void run_simdgroup(Thread* lanes, int count) {
  while (true) {
    running = lanes, last_lane = lanes + count - 1;
    emu_switch(&scheduler, lanes->stack_pointer);
    running = nullptr;
    if (*fault || !agree(lanes, count) || lanes->wait <= THREADGROUP_BARRIER) return;
    if (count < SIMD) return fail("a SIMD collective at line %d has only %d lanes", lanes->line, count);
    checker.pass_collective(lanes->position.simdgroup, lanes->wait == SIMDGROUP_BARRIER ? lanes->argument : 0);
    if (lanes->wait == MULTIPLY) multiply(lanes);
    if (lanes->wait == SHUFFLE)
      for (int lane = 0; lane < SIMD; ++lane) lanes[lane].c[0] = lanes[lanes[lane].argument].a[0];
    if (lanes->wait == SUM || lanes->wait == PREFIX_SUM) {
      float total = 0;
      for (int lane = 0; lane < SIMD; ++lane) lanes[lane].c[0] = total += lanes[lane].a[0];
      for (int lane = 0; lane < SIMD && lanes->wait == SUM; ++lane) lanes[lane].c[0] = total;
    }
  }
}

// `grid` counts threads, so the threadgroups at its far edges are smaller.
void run_threadgroup(const unsigned* group, const unsigned* groups, const unsigned* grid, const unsigned* size) {
  unsigned extent[3];
  for (int axis = 0; axis < 3; ++axis) extent[axis] = std::min(size[axis], grid[axis] - group[axis] * size[axis]);
  const int count = extent[0] * extent[1] * extent[2];
  for (int index = 0; index < count; ++index) {
    Thread& self = threads[index];
    for (unsigned axis = 0, rest = index; axis < 3; rest /= extent[axis++]) {
      self.position.in_threadgroup[axis] = rest % extent[axis];
      self.position.in_grid[axis] = group[axis] * size[axis] + rest % extent[axis];
      self.position.threadgroup[axis] = group[axis], self.position.threadgroups[axis] = groups[axis];
    }
    self.position.index = index, self.position.simdgroup = index / SIMD, self.position.lane = index % SIMD;
    self.stack = stacks[index];
    void** frame = reinterpret_cast<void**>(self.stack + STACK_BYTES) - 8;  // six registers, the entry, alignment
    frame[6] = reinterpret_cast<void*>(thread_main);
    self.stack_pointer = frame;
  }
  checker.begin_threadgroup();
  do {
    for (int first = 0; first < count && !*fault; first += SIMD)
      run_simdgroup(threads + first, std::min(SIMD, count - first));
    if (*fault || !agree(threads, count)) return;
    checker.pass_barrier(threads->argument);
  } while (threads->wait != FINISHED);
}

}  // namespace

extern "C" {

void emu_position(EmuPosition* position) { *position = running->position; }

unsigned long emu_threadgroup_array(int index, unsigned long bytes, int element_bytes) {
  return reinterpret_cast<unsigned long>(checker.threadgroup_array(index, bytes, element_bytes));
}

void emu_threadgroup_barrier(int flags, int line) { wait_for_lanes(THREADGROUP_BARRIER, line, flags); }

void emu_simdgroup_barrier(int flags, int line) { wait_for_lanes(SIMDGROUP_BARRIER, line, flags); }

float emu_shuffle(float value, int lane, bool relative, int line) {
  Thread* self = running;
  if (lane >= SIMD) fail("a shuffle at line %d reads lane %d", line, lane);
  self->a[0] = value;
  wait_for_lanes(SHUFFLE, line, relative ? self->position.lane ^ lane : lane);
  return self->c[0];
}

float emu_sum(float value, bool prefix, int line) {
  Thread* self = running;
  self->a[0] = value;
  wait_for_lanes(prefix ? PREFIX_SUM : SUM, line);
  return self->c[0];
}

void emu_multiply_add(float a0, float a1, float b0, float b1, float* c, int line) {
  Thread* self = running;
  self->a[0] = a0, self->a[1] = a1, self->b[0] = b0, self->b[1] = b1, self->c[0] = c[0], self->c[1] = c[1];
  wait_for_lanes(MULTIPLY, line);
  c[0] = self->c[0], c[1] = self->c[1];
}

// Returns the first fault, or an empty string.
const char* emu_dispatch(void (*kernel)(void**), const Buffer* buffers, int count, const unsigned* grid,
                         const unsigned* size, bool checked) {
  std::vector<void*> pointers;
  for (int i = 0; i < count; ++i) pointers.push_back(buffers[i].data);
  entry = kernel, arguments = pointers.data(), *fault = 0;
  if (size[0] * size[1] * size[2] > MOST_THREADS) return "more threads in a threadgroup than every kernel may have";
  checker.begin_dispatch(buffers, count, checked);
  unsigned group[3], groups[3];
  for (int axis = 0; axis < 3; ++axis) groups[axis] = (grid[axis] + size[axis] - 1) / size[axis];
  for (group[2] = 0; group[2] < groups[2]; ++group[2])
    for (group[1] = 0; group[1] < groups[1]; ++group[1])
      for (group[0] = 0; group[0] < groups[0] && !*fault; ++group[0]) run_threadgroup(group, groups, grid, size);
  if (!*fault) checker.end_dispatch();
  return fault;
}
}
