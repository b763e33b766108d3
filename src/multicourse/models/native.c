/* Fused kernels for x86 CPUs with AVX2. native.py builds them, and documents the tensors that they take.
 *
 * Arithmetic is in fp32. Tensors are contiguous, and hold fp32 or, where `half` is set, bf16.
 * Each output element is written by one thread, so results do not depend on the number of threads.
 */

#include <immintrin.h>
#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <string.h>

enum { LANES = 8, TILE_ROWS = 4, TILE_COLUMNS = 2 * LANES, MOST_QUERIES = 32, SPARE = MOST_QUERIES + TILE_COLUMNS };

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t bits __attribute__((vector_size(4 * LANES)));

#define AT(pointer) (*(vec *)(pointer))
#define UNROLLED _Pragma("GCC unroll 8")
#define INLINE static inline __attribute__((always_inline))

static const ints LANE_NUMBERS = {0, 1, 2, 3, 4, 5, 6, 7};

INLINE long smaller(long a, long b) { return a < b ? a : b; }
INLINE long larger(long a, long b) { return a > b ? a : b; }
INLINE long round_up(long size, long step) { return (size + step - 1) / step * step; }
INLINE vec splat(float value) { return _mm256_set1_ps(value); }
INLINE vec where(ints condition, vec yes, vec no) { return _mm256_blendv_ps(no, yes, (vec)condition); }

INLINE vec load(const void *tensor, long at, int half) {
    if (!half) return AT((const float *)tensor + at);
    return (vec)((bits)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)((const uint16_t *)tensor + at))) << 16);
}

INLINE void store(void *tensor, long at, int half, vec value) {
    if (!half) {
        AT((float *)tensor + at) = value;
        return;
    }
    bits raw = (bits)value, rounded = (raw + 0x7FFF + (raw >> 16 & 1)) >> 16; /* to the nearest, and ties to even */
    __m256i wide = (__m256i)where(value == value, (vec)rounded, (vec)(raw >> 16 | 0x40)); /* NaN stays NaN */
    __m128i narrow = _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
    _mm_storeu_si128((void *)((uint16_t *)tensor + at), narrow);
}

/* These two leave their result in every lane. */
INLINE vec total(vec v) {
    v += __builtin_shuffle(v, LANE_NUMBERS ^ 4);
    v += __builtin_shuffle(v, LANE_NUMBERS ^ 2);
    return v + __builtin_shuffle(v, LANE_NUMBERS ^ 1);
}

INLINE vec highest(vec v) {
    v = _mm256_max_ps(v, __builtin_shuffle(v, LANE_NUMBERS ^ 4));
    v = _mm256_max_ps(v, __builtin_shuffle(v, LANE_NUMBERS ^ 2));
    return _mm256_max_ps(v, __builtin_shuffle(v, LANE_NUMBERS ^ 1));
}

/* e^x for x <= 0, as 2^n times a Taylor series. Tiny results become 0, since denormal numbers are slow to multiply. */
INLINE vec exponential(vec x) {
    vec n = _mm256_round_ps(x * (float)M_LOG2E, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    vec r = x - n * (float)M_LN2;
    vec series = 1 + r * (1 + r * (0.5f + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
    return where(x < -50, splat(0), series * (vec)(((bits)_mm256_cvtps_epi32(n) + 127) << 23));
}

/* ---- The gated GELU ---- */

/* The normal distribution's CDF, from Abramowitz and Stegun's formula 7.1.26 for erf, and its density. */
INLINE vec normal_cdf(vec x, vec *density) {
    vec bell = exponential(-0.5f * x * x), t = 1 / (1 + 0.3275911f * (float)M_SQRT1_2 * _mm256_max_ps(x, -x));
    vec series = 0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
    vec tail = 0.5f * t * series * bell;
    *density = bell * (float)(M_2_SQRTPI * M_SQRT1_2 / 2);
    return where(x < 0, tail, 1 - tail);
}

/* Without `grad` it writes the output to `result`, and with it the gradient of `inputs`. */
void gated_gelu(const void *inputs, const void *grad, void *result, long tokens, long width, long half, long threads) {
#pragma omp parallel for num_threads(threads)
    for (long token = 0; token < tokens; token++)
        for (long column = 0; column < width; column += LANES) {
            long at = token * width + column, signal_at = at + token * width, gate_at = signal_at + width;
            vec signal = load(inputs, signal_at, half), gate = load(inputs, gate_at, half);
            vec density, cdf = normal_cdf(signal, &density);
            if (grad) {
                vec outer = load(grad, at, half);
                store(result, signal_at, half, outer * gate * (cdf + signal * density));
                store(result, gate_at, half, outer * signal * cdf);
            } else
                store(result, at, half, signal * cdf * gate);
        }
}

/* ---- The softmax over a vocabulary ---- */

/* The last few logits of a row go through a buffer, whose spare places have the probability 0. */
INLINE vec load_logits(const void *logits, long at, long left, int half) {
    if (left >= LANES) return load(logits, at, half);
    float buffer[LANES] = {0};
    memcpy(buffer, (const char *)logits + at * (half ? 2 : 4), left * (half ? 2 : 4));
    return where(LANE_NUMBERS < (int)left, load(buffer, 0, half), splat(-INFINITY));
}

INLINE void store_logits(void *logits, long at, long left, int half, vec value) {
    if (left >= LANES) return store(logits, at, half, value);
    float buffer[LANES];
    store(buffer, 0, half, value);
    memcpy((char *)logits + at * (half ? 2 : 4), buffer, left * (half ? 2 : 4));
}

void block_sums(const void *logits, float *peaks, float *sums, long tokens, long size, long block, double temperature,
                long half, long threads) {
#pragma omp parallel for num_threads(threads)
    for (long token = 0; token < tokens; token++) {
        vec peak = splat(-INFINITY), sharpness = splat(1 / temperature);
        for (long j = 0; j < size; j += LANES)
            peak = _mm256_max_ps(peak, load_logits(logits, token * size + j, size - j, half));
        peak = highest(peak);
        peaks[token] = peak[0];
        for (long start = 0; start < size; start += block) {
            vec sum = splat(0);
            for (long j = start; j < smaller(start + block, size); j += LANES)
                sum += exponential((load_logits(logits, token * size + j, size - j, half) - peak) * sharpness);
            sums[(token * round_up(size, block) + start) / block] = total(sum)[0];
        }
    }
}

void scaled_exponentials(const void *logits, const float *peaks, const float *factors, void *result, long tokens,
                         long size, long half, long threads) {
#pragma omp parallel for num_threads(threads)
    for (long token = 0; token < tokens; token++)
        for (long j = 0; j < size; j += LANES) {
            vec weight = exponential(load_logits(logits, token * size + j, size - j, half) - peaks[token]);
            store_logits(result, token * size + j, size - j, half, weight * factors[token]);
        }
}

/* ---- Attention within documents and windows ---- */

typedef struct {
    const void *qkv, *cos, *sin, *grad;
    void *result;
    long length, heads, width, window, half, seed;
    double rate;
} Attention;

/* c [rows, columns] = a [rows, depth] b [depth, columns], or += with `add`. The sizes are whole tiles. */
INLINE void multiply(float *c, long c_row, const float *a, long a_row, long a_column, const float *b, long b_row,
                     long rows, long columns, long depth, int add) {
    for (long j = 0; j < columns; j += TILE_COLUMNS)
        for (long i = 0; i < rows; i += TILE_ROWS) {
            vec left[TILE_ROWS], right[TILE_ROWS];
            UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
                left[r] = add ? AT(c + (i + r) * c_row + j) : splat(0);
                right[r] = add ? AT(c + (i + r) * c_row + j + LANES) : splat(0);
            }
            for (long k = 0; k < depth; k++)
                UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
                    float factor = a[(i + r) * a_row + k * a_column];
                    left[r] += factor * AT(b + k * b_row + j);
                    right[r] += factor * AT(b + k * b_row + j + LANES);
                }
            UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
                AT(c + (i + r) * c_row + j) = left[r];
                AT(c + (i + r) * c_row + j + LANES) = right[r];
            }
        }
}

/* Rotary positions, in place, on a head's rows [size, width]. A `sign` of -1 turns them back, for the gradient. */
static void rotate(const Attention *job, float *rows, long first, long size, float sign) {
    long width = job->width, middle = width / 2;
    for (long i = 0; job->cos && i < size; i++)
        for (long d = 0; d < middle; d += LANES) {
            long at = (first % job->length + i) * job->heads * width + middle + d;
            vec cos = load(job->cos, at, job->half), sin = sign * load(job->sin, at, job->half);
            vec low = AT(rows + i * width + d), high = AT(rows + i * width + middle + d);
            AT(rows + i * width + d) = low * cos - high * sin;
            AT(rows + i * width + middle + d) = high * cos + low * sin;
        }
}

/* One head of one document, from a tensor to rows [size, width] that are followed by zeros, and back. */
static void gather(const Attention *job, float *rows, const void *tensor, long at, long stride, long size) {
    long width = job->width, half = job->half;
    for (long i = 0; i < size; i++)
        for (long d = 0; d < width; d += LANES) {
            /* The next head's. The hardware does not foresee strides this long. */
            __builtin_prefetch((const char *)tensor + (at + i * stride + width + d) * (half ? 2 : 4), 0, 2);
            AT(rows + i * width + d) = load(tensor, at + i * stride + d, half);
        }
    memset(rows + size * width, 0, SPARE * width * sizeof(float));
}

static void scatter(const Attention *job, const float *rows, long at, long stride, long size) {
    long width = job->width, half = job->half;
    void *result = job->result;
    for (long i = 0; i < size; i++)
        for (long d = 0; d < width; d += LANES) store(result, at + i * stride + d, half, AT(rows + i * width + d));
}

static void transpose(float *columns, long stride, const float *rows, long size, long width) {
    for (long i = 0; i < size + TILE_COLUMNS; i += LANES)
        for (long d = 0; d < width; d += 4) {
            vec v[4]; /* two squares of 4 x 4, side by side */
            UNROLLED for (int r = 0; r < 4; r++)
                v[r] = _mm256_loadu2_m128(rows + (i + r + 4) * width + d, rows + (i + r) * width + d);
            UNROLLED for (int round = 0; round < 2; round++) {
                vec a = v[0], b = v[1], c = v[2], e = v[3];
                v[0] = _mm256_unpacklo_ps(a, c), v[1] = _mm256_unpackhi_ps(a, c);
                v[2] = _mm256_unpacklo_ps(b, e), v[3] = _mm256_unpackhi_ps(b, e);
            }
            UNROLLED for (int r = 0; r < 4; r++) AT(columns + (d + r) * stride + i) = v[r];
        }
}

/* In place. Only the scores in [begin, end) count, and the others become 0. */
INLINE void softmax(float *scores, long count, int begin, int end, float scale) {
    vec peak = splat(-INFINITY), sum = splat(0);
    for (int j = 0; j < count; j += LANES) {
        ints key = LANE_NUMBERS + j;
        AT(scores + j) = where((key >= begin) & (key < end), AT(scores + j) * scale, splat(-INFINITY));
        peak = _mm256_max_ps(peak, AT(scores + j));
    }
    peak = highest(peak);
    for (long j = 0; j < count; j += LANES) sum += AT(scores + j) = exponential(AT(scores + j) - peak);
    vec share = 1 / total(sum);
    for (long j = 0; j < count; j += LANES) AT(scores + j) *= share;
}

INLINE bits mixed(bits x) {
    x = (x ^ x >> 16) * 0x85EBCA6Bu;
    x = (x ^ x >> 13) * 0xC2B2AE35u;
    return x ^ x >> 16;
}

/* Dropout's factors for eight keys of a query. They are hashes, so the backward pass finds them again. */
INLINE vec noise(const Attention *job, long query, long key) {
    bits draws = mixed(mixed((bits){0} + (uint32_t)(job->seed + query)) + (uint32_t)key + (bits)LANE_NUMBERS);
    return where((ints)(draws >> 8) >= (int)(job->rate * (1 << 24)), splat(1 / (1 - job->rate)), splat(0));
}

/* In place, from the gradient of the weights after dropout to that of the scores. */
INLINE void softmax_backward(const Attention *job, float *weights, float *grad, long count, long query, long key) {
    vec inner = splat(0);
    for (long j = 0; j < count; j += LANES) {
        if (job->rate) AT(grad + j) *= noise(job, query, key + j);
        inner += AT(grad + j) * AT(weights + j);
    }
    inner = total(inner);
    for (long j = 0; j < count; j += LANES)
        AT(grad + j) = AT(weights + j) * (AT(grad + j) - inner) * (1 / sqrtf(job->width));
}

/* A few queries at a time meet only the keys that their windows reach. The backward pass forms the weights again. */
static void attend(const Attention *job, float *scratch, long first, long size, long head) {
    long width = job->width, window = job->window, all_heads = job->heads * width, stride = size + SPARE;
    long step = window <= TILE_ROWS ? 2 * TILE_ROWS : MOST_QUERIES, area = stride * width;
    long qkv_at = first * 3 * all_heads + head * width, context_at = first * all_heads + head * width;
    float *queries = scratch, *keys = queries + area, *values = keys + area, *context = values + area;
    float *keys_t = context + area, *values_t = keys_t + area;
    float *grad_queries = values_t + area, *grad_keys = grad_queries + area, *grad_values = grad_keys + area;
    float *weights = grad_values + area, *grad_weights = weights + MOST_QUERIES * stride;

    for (int part = 0; part < 3; part++)
        gather(job, queries + part * area, job->qkv, qkv_at + part * all_heads, 3 * all_heads, size);
    rotate(job, queries, first, size, 1);
    rotate(job, keys, first, size, 1);
    transpose(keys_t, stride, keys, size, width);
    if (job->grad) { /* `context` then holds its gradient */
        gather(job, context, job->grad, context_at, all_heads, size);
        transpose(values_t, stride, values, size, width);
        memset(grad_keys, 0, 2 * area * sizeof(float));
    }

    for (long top = 0; top < size; top += step) {
        long real = smaller(step, size - top), rows = round_up(real, TILE_ROWS);
        long low = larger(top - window, 0), reach = smaller(top + real + window, size) - low;
        long count = round_up(reach, TILE_COLUMNS), query_at = top * width, key_at = low * width;
        multiply(weights, count, queries + query_at, width, 1, keys_t + low, stride, rows, count, width, 0);
        if (job->grad)
            multiply(grad_weights, count, context + query_at, width, 1, values_t + low, stride, rows, count, width, 0);
        for (long i = 0; i < real; i++) {
            float *row = weights + i * count;
            long query = (first + top + i) * job->heads + head;
            softmax(row, count, top + i - window - low, smaller(top + i + window + 1, size) - low, 1 / sqrtf(width));
            if (job->grad) softmax_backward(job, row, grad_weights + i * count, count, query, low);
            for (long j = 0; job->rate && j < count; j += LANES) AT(row + j) *= noise(job, query, low + j);
        }
        if (!job->grad) {
            multiply(context + query_at, width, weights, count, 1, values + key_at, width, rows, width, reach, 0);
            continue;
        }
        long met = round_up(reach, TILE_ROWS);
        multiply(grad_queries + query_at, width, grad_weights, count, 1, keys + key_at, width, rows, width, reach, 0);
        multiply(grad_keys + key_at, width, grad_weights, 1, count, queries + query_at, width, met, width, real, 1);
        multiply(grad_values + key_at, width, weights, 1, count, context + query_at, width, met, width, real, 1);
    }

    if (!job->grad) {
        scatter(job, context, context_at, all_heads, size);
        return;
    }
    rotate(job, grad_queries, first, size, -1);
    rotate(job, grad_keys, first, size, -1);
    for (int part = 0; part < 3; part++)
        scatter(job, grad_queries + part * area, qkv_at + part * all_heads, 3 * all_heads, size);
}

/* The floats of scratch memory that each thread needs. */
long attention_scratch(long length, long width) { return (length + SPARE) * (9 * width + 2 * MOST_QUERIES); }

/* Without `grad` it writes the context to `result`, and with it the gradient of `qkv`. */
void attention(const void *qkv, const void *cos, const void *sin, const void *grad, void *result,
               const int32_t *boundaries, float *scratch, long spans, long length, long heads, long width, long window,
               long seed, double rate, long half, long threads) {
    Attention job = {qkv, cos, sin, grad, result, length, heads, width, window, half, seed, rate};
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (long span = 0; span < spans; span++) {
        float *mine = scratch + omp_get_thread_num() * attention_scratch(length, width);
        long first = boundaries[span], size = boundaries[span + 1] - first;
        for (long head = 0; size && head < heads; head++) attend(&job, mine, first, size, head);
    }
}
