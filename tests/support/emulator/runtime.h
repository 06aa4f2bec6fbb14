// What a compiled kernel asks of runtime.cpp. `line` tells one call from another, so that divergence is noticed.
#pragma once

struct EmuPosition {
  unsigned in_grid[3], in_threadgroup[3], threadgroup[3], threadgroups[3];
  unsigned index, simdgroup, lane;
};

extern "C" {
void emu_position(EmuPosition* position);
unsigned long emu_threadgroup_array(int index, unsigned long bytes, int element_bytes);
void emu_threadgroup_barrier(int flags, int line);
void emu_simdgroup_barrier(int flags, int line);
float emu_shuffle(float value, int lane, bool relative, int line);
float emu_sum(float value, bool prefix, int line);
void emu_multiply_add(float a0, float a1, float b0, float b1, float* c, int line);
}
