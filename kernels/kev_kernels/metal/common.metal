// Put before every kernel. Each other file is a kernel's body: MLX writes the signature from the launcher's names.
//
// A tile is an 8 x 8 matrix spread over the 32 lanes of a SIMD-group. A lane holds two neighbours of one row,
// (tile_row, tile_column) and (tile_row, tile_column + 1), so element-wise work on a tile is work on a float2.

#include <metal_simdgroup>
#include <metal_simdgroup_matrix>

#define UNROLL _Pragma("clang loop unroll(full)")

// DeltaNet takes a segment in chunks of one tile's width.
static constant constexpr int CHUNK = 8;

// The tiles that delta_prepare leaves for delta_scan, per chunk and value head. Columns are the chunk's tokens.
static constant constexpr int TERM_SOLVE = 0;     // turns the errors of the entering state into corrections
static constant constexpr int TERM_READ = 1;      // what each query reads of the corrections up to its own
static constant constexpr int TERM_KEY_IN = 2;    // decay since the chunk began, over the key's length
static constant constexpr int TERM_QUERY_IN = 3;  // the same for the query
static constant constexpr int TERM_KEY_OUT = 4;   // decay until the chunk ends, over the key's length
static constant constexpr int TERM_DECAY = 5;     // decay across the whole chunk
static constant constexpr int TERM_COUNT = 6;

METAL_FUNC int tile_row(uint lane) {
  return int(((lane >> 2) & 4) | ((lane >> 1) & 3));
}

METAL_FUNC int tile_column(uint lane) {
  return int(((lane >> 1) & 4) | ((lane << 1) & 2));
}

// The tile a * b + c, accumulated in fp32.
template <typename A, typename B>
METAL_FUNC float2 tile_multiply_add(vec<A, 2> a, vec<B, 2> b, float2 c) {
  simdgroup_matrix<A, 8, 8> left;
  simdgroup_matrix<B, 8, 8> right;
  simdgroup_matrix<float, 8, 8> addend;
  simdgroup_matrix<float, 8, 8> result;
  reinterpret_cast<thread vec<A, 2>&>(left.thread_elements()) = a;
  reinterpret_cast<thread vec<B, 2>&>(right.thread_elements()) = b;
  reinterpret_cast<thread float2&>(addend.thread_elements()) = c;
  simdgroup_multiply_accumulate(result, left, right, addend);
  return reinterpret_cast<thread float2&>(result.thread_elements());
}

METAL_FUNC float2 tile_multiply(float2 a, float2 b) {
  return tile_multiply_add<float, float>(a, b, float2(0.0f));
}

METAL_FUNC float tile_row_sum(float2 pair) {
  float total = pair.x + pair.y;
  total += simd_shuffle_xor(total, ushort(1));
  return total + simd_shuffle_xor(total, ushort(8));
}

METAL_FUNC float tile_row_max(float2 pair) {
  float peak = max(pair.x, pair.y);
  peak = max(peak, simd_shuffle_xor(peak, ushort(1)));
  return max(peak, simd_shuffle_xor(peak, ushort(8)));
}

// `value` as the lanes that hold `row` have it.
METAL_FUNC float tile_from_row(float value, int row) {
  return simd_shuffle(value, ushort(((row & 4) << 2) | ((row & 3) << 1)));
}

// A value per row, as a value per column.
METAL_FUNC float2 tile_across(float value, int column) {
  return float2{tile_from_row(value, column), tile_from_row(value, column + 1)};
}

METAL_FUNC float logistic_of(float x) {
  return 1.0f / (1.0f + exp(-x));
}
