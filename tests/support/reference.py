"""Both mixers in float64, one sequence and one token at a time: slow, and plainly the definition."""

import numpy as np


def silu(x):
    return x / (1 + np.exp(-x))


def gated_delta(qkv, z, a, b, weights):
    """One sequence from an empty state. Returns the outputs, the final matrix and the convolution's tail."""
    conv, a_log, dt_bias, norm = (np.array(w, np.float64) for w in weights[:4])
    length, width, value_heads, value_dim = len(qkv), conv.shape[1], len(a_log), len(norm)
    history = np.concatenate([np.zeros((width - 1, qkv.shape[1])), qkv])
    mixed = silu(sum(history[tap : tap + length] * conv[:, tap, 0] for tap in range(width)))
    key_width = (qkv.shape[1] - value_heads * value_dim) // 2
    q, k, v = np.split(mixed, [key_width, 2 * key_width], axis=1)
    q, k = (x.reshape(length, weights.key_heads, -1).repeat(value_heads // weights.key_heads, axis=1) for x in (q, k))
    q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    v = v.reshape(length, value_heads, value_dim)
    decay, beta = np.exp(-np.exp(a_log) * np.logaddexp(a + dt_bias, 0)), 1 / (1 + np.exp(-b))
    matrix, outputs = np.zeros((value_heads, value_dim, k.shape[-1])), np.zeros_like(v)
    for t in range(length):
        matrix = matrix * decay[t, :, None, None]
        error = v[t] - np.einsum("hvk,hk->hv", matrix, k[t])
        matrix = matrix + beta[t, :, None, None] * error[:, :, None] * k[t, :, None, :]
        outputs[t] = np.einsum("hvk,hk->hv", matrix, q[t]) / np.sqrt(k.shape[-1])
    outputs = outputs / np.sqrt((outputs**2).mean(-1, keepdims=True) + weights.eps) * norm
    return outputs.reshape(length, -1) * silu(z), matrix, history[length:]


def attention(queries, keys, values):
    """Causal attention of [Q, Hq, D] queries that belong to the last Q of [N, Hkv, D] keys and values."""
    keys, values = (x.repeat(queries.shape[1] // x.shape[1], axis=1) for x in (keys, values))
    scores = np.einsum("qhd,nhd->hqn", queries, keys) / np.sqrt(queries.shape[-1])
    scores = np.where(np.tri(len(queries), len(keys), len(keys) - len(queries), dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("hqn,nhd->qhd", weights / weights.sum(-1, keepdims=True), values)
