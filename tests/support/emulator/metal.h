// The part of Metal's library and of MLX's prelude that the emulator offers. It is parsed twice: as C++, to run, and as
// C++ for OpenCL, whose address spaces are as strict as Metal's. It includes no standard header, so that a kernel
// cannot use one by accident.
#include "runtime.h"

typedef unsigned int uint;
typedef unsigned short ushort;
typedef unsigned long ulong;
typedef unsigned long size_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t;

#ifdef __OPENCL_CPP_VERSION__
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define device __global
#define threadgroup __local
#define thread __private
typedef half bfloat;  // the C++ build checks its conversions
#else
#define device
#define threadgroup
#define thread
#define constant
#define kernel @
typedef _Float16 half;

struct bfloat {
  ushort bits;
  bfloat() = default;
  explicit bfloat(float value) {
    const uint wide = __builtin_bit_cast(uint, value);
    bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return __builtin_bit_cast(float, uint(bits) << 16); }
};
#endif

// Reserved by Metal, or absent from it.
#define vertex @
#define fragment @
#define double @

typedef half float16_t;
typedef bfloat bfloat16_t;

#define METAL_FUNC inline
#define INFINITY __builtin_inff()
#define M_LOG2E_F 1.44269504f

namespace metal {

template <typename T, int N>
using vec = T __attribute__((ext_vector_type(N)));
typedef vec<float, 2> float2;
typedef vec<uint, 3> uint3;

inline int min(int a, int b) { return a < b ? a : b; }
inline uint min(uint a, uint b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline uint max(uint a, uint b) { return a > b ? a : b; }
inline float max(float a, float b) { return a > b || b != b ? a : b; }
inline float2 max(float2 a, float2 b) { return float2{max(a.x, b.x), max(a.y, b.y)}; }
inline float abs(float x) { return __builtin_fabsf(x); }
inline float rint(float x) { return __builtin_rintf(x); }
inline float rsqrt(float x) { return 1.0f / __builtin_sqrtf(x); }
inline float exp(float x) { return __builtin_expf(x); }
inline float exp2(float x) { return __builtin_exp2f(x); }
inline float2 exp2(float2 x) { return float2{exp2(x.x), exp2(x.y)}; }
inline float log(float x) { return __builtin_logf(x); }
inline float log1p(float x) { return __builtin_log1pf(x); }
namespace fast {
inline float cos(float x) { return __builtin_cosf(x); }
inline float sin(float x) { return __builtin_sinf(x); }
using metal::exp;
using metal::log;
}

enum class mem_flags { mem_none, mem_device, mem_threadgroup };

#define CALLER int line = __builtin_LINE()
inline void threadgroup_barrier(mem_flags flags, CALLER) { emu_threadgroup_barrier(int(flags), line); }
inline void simdgroup_barrier(mem_flags flags, CALLER) { emu_simdgroup_barrier(int(flags), line); }
inline float simd_shuffle(float value, ushort lane, CALLER) { return emu_shuffle(value, lane, false, line); }
inline float simd_shuffle_xor(float value, ushort mask, CALLER) { return emu_shuffle(value, mask, true, line); }
inline float simd_sum(float value, CALLER) { return emu_sum(value, false, line); }
inline float simd_prefix_inclusive_sum(float value, CALLER) { return emu_sum(value, true, line); }

template <typename T, int Columns, int Rows = Columns>
struct simdgroup_matrix {
  static_assert(Columns == 8 && Rows == 8, "Metal has 8 x 8 matrices only");
  vec<T, 2> elements;
  thread vec<T, 2>& thread_elements() { return elements; }
};
typedef simdgroup_matrix<float, 8> simdgroup_float8x8;

template <typename A, typename B>
inline void simdgroup_multiply_accumulate(thread simdgroup_float8x8& result, const thread simdgroup_matrix<A, 8>& a,
                                          const thread simdgroup_matrix<B, 8>& b, const thread simdgroup_float8x8& c,
                                          CALLER) {
  float sum[2] = {c.elements.x, c.elements.y};
  emu_multiply_add(a.elements.x, a.elements.y, b.elements.x, b.elements.y, sum, line);
  result.elements = float2{sum[0], sum[1]};
}

inline void simdgroup_multiply(thread simdgroup_float8x8& result, const thread simdgroup_float8x8& a,
                               const thread simdgroup_float8x8& b, CALLER) {
  simdgroup_float8x8 zero;
  zero.elements = 0.0f;
  simdgroup_multiply_accumulate(result, a, b, zero, line);
}

}  // namespace metal

using namespace metal;
