// Put before every kernel. Each other file is a kernel's body: MLX writes the signature from the launcher's names.
//
// A tile is an 8 x 8 matrix spread over the 32 lanes of a SIMD-group. A lane holds two neighbours of one row,
// (tile_row, tile_column) and (tile_row, tile_column + 1), so element-wise work on a tile is work on a float2.

#include <metal_simdgroup>
#include <metal_simdgroup_matrix>

#define UNROLL _Pragma("clang loop unroll(full)")

// DeltaNet takes a segment in chunks of one tile's width.
static constant constexpr int CHUNK = 8;

// What delta_prepare leaves for delta_scan, for each chunk and value head, as offsets in float2s. First two tiles,
// whose rows are earlier tokens and whose columns are later ones:
static constant constexpr int TERM_SOLVE = 0;  // turns the entering state's errors into the tokens' corrections
static constant constexpr int TERM_READ = 32;  // how much of each correction a later query reads
// Then three runs of one value per token. The first two are divided by the features' UNIT.
static constant constexpr int TERM_SINCE_START = 64;  // the decay since the chunk began
static constant constexpr int TERM_UNTIL_END = 68;    // the decay until the chunk ends
static constant constexpr int TERM_DECAY = 72;        // the decay across the whole chunk
static constant constexpr int TERMS = 76;

METAL_FUNC int tile_row(uint lane) {
  return int(((lane >> 2) & 4) | ((lane >> 1) & 3));
}

METAL_FUNC int tile_column(uint lane) {
  return int(((lane >> 1) & 4) | ((lane << 1) & 2));
}

// Two neighbouring values, widened to fp32.
template <typename A>
METAL_FUNC float2 load_pair(const device A* values) {
  return float2{float(values[0]), float(values[1])};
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

// `value` from a lane that holds `row`.
METAL_FUNC float tile_from_row(float value, int row) {
  return simd_shuffle(value, ushort(((row & 4) << 2) | ((row & 3) << 1)));
}

// Turns a value per row into a value per column.
METAL_FUNC float2 tile_across(float value, int column) {
  return float2{tile_from_row(value, column), tile_from_row(value, column + 1)};
}

// `x`, from -1 to 1, as a whole number of 1 / UNIT. A UNIT of 1 stands for fp32, and leaves it as it is.
template <int UNIT>
METAL_FUNC float in_units(float x) {
  return UNIT == 1 ? x : rint(x * float(UNIT));
}

METAL_FUNC float sigmoid_of(float x) {
  return 1.0f / (1.0f + exp(-x));
}
