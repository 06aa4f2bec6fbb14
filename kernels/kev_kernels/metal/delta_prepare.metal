// Everything in DeltaNet that does not depend on the state. One threadgroup per chunk and key head.
//
//   qkv [T, C], a, b [T, HV], tails [prefixes, W - 1, C], conv [C, W], a_log, dt_bias [HV]
//   chunks [chunks, 2 + W - 1 + CHUNK]: the token count; the kept tail that ends here, or -1; the convolution's
//       inputs, each a row of qkv, -1 for zeros, or -2 - r for row r of tails
//   features [chunks, C, CHUNK]: q, k and v after the convolution and SiLU, as vectors of length UNIT. A vector is one
//       token's head for q and k, and one channel's tokens for v.
//   value_scales [chunks, HV * DV]: what turns v's features back into v
//   terms [chunks, HV, TERMS, 2], kept_tails [kept, W - 1, C]

constexpr int GROUP = HV / HK;
constexpr int C = 2 * HK * DK + HV * DV;
constexpr int WINDOW = W - 1 + CHUNK;

const int key_head = int(threadgroup_position_in_grid.y);
const size_t chunk = threadgroup_position_in_grid.z;
const device int* entry = chunks + chunk * (2 + WINDOW);
const int count = entry[0];
const int kept = entry[1];
const device int* sources = entry + 2;
device Feature* own_features = features + chunk * (C * CHUNK);

threadgroup float staged[2 * DK * CHUNK];  // this head's q, then its k

// A thread slides along one channel, so each input is read once per chunk and neighbours read neighbours.
for (int i = int(thread_index_in_threadgroup); i < 2 * DK + GROUP * DV; i += THREADS) {
  const int channel = i < 2 * DK ? (i / DK * HK + key_head) * DK + i % DK
                                 : 2 * HK * DK + key_head * GROUP * DV + i - 2 * DK;
  float window[WINDOW];
  UNROLL for (int t = 0; t < WINDOW; ++t) {
    const int source = sources[t];
    const device T* rows = source >= 0 ? qkv : tails;  // no branch, so that the loads overlap
    const float loaded = float(rows[size_t(source >= 0 ? source : max(-2 - source, 0)) * C + channel]);
    window[t] = source == -1 ? 0.0f : loaded;
  }
  float activated[CHUNK];
  float squares = 1e-30f;
  UNROLL for (int t = 0; t < CHUNK; ++t) {
    float sum = 0.0f;
    UNROLL for (int tap = 0; tap < W; ++tap) {
      sum += conv[channel * W + tap] * window[t + tap];
    }
    activated[t] = t < count ? sum * sigmoid_of(sum) : 0.0f;
    squares += activated[t] * activated[t];
  }
  if (i < 2 * DK) {
    UNROLL for (int t = 0; t < CHUNK; ++t) {
      staged[i * CHUNK + t] = activated[t];
    }
  } else {
    // An integer cannot hold an infinity or a NaN, but the scale passes one on.
    const float scale = rsqrt(squares);
    value_scales[chunk * (HV * DV) + (channel - 2 * HK * DK)] = 1.0f / (scale * float(UNIT));
    UNROLL for (int t = 0; t < CHUNK; ++t) {
      own_features[channel * CHUNK + t] = Feature(in_units<UNIT>(activated[t] * scale));
    }
  }
  if (kept >= 0) {
    UNROLL for (int t = 1; t < WINDOW; ++t) {
      if (t >= count && t < count + W - 1) {
        kept_tails[(size_t(kept) * (W - 1) + (t - count)) * C + channel] = T(window[t]);
      }
    }
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);

// Each SIMD-group now takes the dot products of the chunk's tokens: a tile's rows are earlier ones, its columns later.
const uint lane = thread_index_in_simdgroup;
const int row = tile_row(lane);
const int column = tile_column(lane);
const int plain = row * CHUNK + column;
const int transposed = column * CHUNK + row;

float2 key_key = float2(0.0f);
float2 key_query = float2(0.0f);
float2 key_squares = float2(0.0f);
float2 query_squares = float2(0.0f);
for (int d = 0; d < DK; d += 8) {
  const threadgroup float* q = staged + d * CHUNK;
  const threadgroup float* k = q + DK * CHUNK;
  const float2 key_rows = float2{k[transposed], k[transposed + CHUNK]};
  const float2 query_rows = float2{q[transposed], q[transposed + CHUNK]};
  key_key = tile_multiply_add<float, float>(key_rows, float2{k[plain], k[plain + 1]}, key_key);
  key_query = tile_multiply_add<float, float>(key_rows, float2{q[plain], q[plain + 1]}, key_query);
  key_squares += key_rows * key_rows;
  query_squares += query_rows * query_rows;
}
const float key_scale = rsqrt(tile_row_sum(key_squares) + 1e-6f);
const float2 key_scales = tile_across(key_scale, column);
const float2 query_scales = tile_across(rsqrt(tile_row_sum(query_squares) + 1e-6f), column);

// The SIMD-groups share the writing of q and k.
for (int d = int(simdgroup_index_in_threadgroup) * 8; d < 2 * DK; d += THREADS / 32 * 8) {
  const float2 scales = d < DK ? query_scales : key_scales;
  const int at = ((d / DK * HK + key_head) * DK + d % DK) * CHUNK + plain;
  own_features[at] = Feature(in_units<UNIT>(staged[d * CHUNK + plain] * scales.x));
  own_features[at + 1] = Feature(in_units<UNIT>(staged[d * CHUNK + plain + 1] * scales.y));
}

// Then each takes one value head at a time.
for (int member = int(simdgroup_index_in_threadgroup); member < GROUP; member += THREADS / 32) {
  const int head = key_head * GROUP + member;
  float beta = 0.0f;  // with these two values, a token past the segment's end changes nothing
  float decay = 1.0f;
  if (row < count) {
    const size_t gate = size_t(sources[W - 1 + row]) * HV + head;
    const float rate = float(a[gate]) + dt_bias[head];
    beta = sigmoid_of(float(b[gate]));
    decay = exp(-exp(a_log[head]) * (max(rate, 0.0f) + log1p(exp(-abs(rate)))));
  }

  // Multiply the decays out. A difference of summed logarithms would lose the weak decays that follow a strong one.
  float2 between = float2{row <= column ? 1.0f : 0.0f, row <= column + 1 ? 1.0f : 0.0f};
  float2 since_start = float2(1.0f);
  float2 until_end = float2(1.0f);
  UNROLL for (int t = 0; t < CHUNK; ++t) {
    const float factor = tile_from_row(decay, t);
    const float2 up_to = float2{t <= column ? factor : 1.0f, t <= column + 1 ? factor : 1.0f};
    since_start *= up_to;
    until_end *= float2{t > column ? factor : 1.0f, t > column + 1 ? factor : 1.0f};
    if (t > row) {
      between *= up_to;
    }
  }

  // Invert I + (overlap above the diagonal) by doubling the size of the blocks that are already inverted.
  const float2 overlap = key_key * key_scale * key_scales * between * tile_across(beta, column);
  float2 inverse = float2{row == column ? 1.0f : 0.0f, row == column + 1 ? 1.0f : 0.0f};
  UNROLL for (int level = 0; level < 3; ++level) {
    const float2 off_diagonal = float2{(row ^ column) >> level == 1 ? overlap.x : 0.0f,
                                       (row ^ (column + 1)) >> level == 1 ? overlap.y : 0.0f};
    inverse -= tile_multiply(tile_multiply(inverse, off_diagonal), inverse);
  }

  device float2* term = reinterpret_cast<device float2*>(terms) + (chunk * HV + head) * TERMS;
  term[TERM_SOLVE + lane] = inverse * beta;
  term[TERM_READ + lane] = key_query * key_scale * query_scales * between;
  if (row == 0) {
    term[TERM_SINCE_START + column / 2] = since_start / float(UNIT);
    term[TERM_UNTIL_END + column / 2] = until_end / float(UNIT);
    term[TERM_DECAY + column / 2] = since_start * until_end;
  }
}
