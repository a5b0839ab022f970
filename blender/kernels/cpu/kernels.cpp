// The entry points that native.py calls.
#include "attention.h"
#include "attention_int8.h"
#include "linear.h"
#include "place.h"
#include "quantized.h"
#include "recurrence.h"
#include "sparse.h"
#include "step.h"

extern "C" {

int panel_width() { return PANEL; }

int lanes() { return LANES; }

int has_bfloat16() {
#ifdef __AVX512BF16__
    return 1;
#else
    return 0;
#endif
}

// weights: [columns][width], overwritten.
void quantize_weights(float* weights, long columns, long width, uint8_t* out, float* scales, int threads) {
    IN_PARALLEL(threads) {
        LAST_SHARED(c, columns, static) scales[c] = quantize(weights + c * width, width, 127, 0, out + c * width);
    };
}

void linear(const Matrix* m, const float* x, long rows, float* out, int add, int threads) {
    switch (m->arithmetic) {
        case IN_FLOAT32: return multiply<Float32>(*m, x, rows, out, add, threads);
        case IN_WIDENED: return multiply<Widened>(*m, x, rows, out, add, threads);
        case IN_WIDENED_FLOAT16: return multiply<WidenedFloat16>(*m, x, rows, out, add, threads);
        case IN_INT8: return multiply<Int8>(*m, x, rows, out, add, threads);
#ifdef __AVX512BF16__
        case IN_BFLOAT16: return multiply<Bfloat16>(*m, x, rows, out, add, threads);
#endif
    }
}

void quantized_linear(const Quantized* q, const float* x, long rows, float* out, int add, int digits, int threads) {
    with_bits(q->bits, [&](auto bits) {
        (digits == 1 ? multiply_quantized<bits, 1> : multiply_quantized<bits, 2>)(*q, x, rows, out, add, threads);
    });
}

void widen_rows(const Quantized* q, const int64_t* rows, long count, float* out) {
    with_bits(q->bits, [&](auto bits) { widen_outputs<bits>(*q, rows, count, out); });
}

void attend(const AttentionArguments* a, int in_bfloat16, int threads) {
#ifdef __AVX512BF16__
    if (in_bfloat16) return attend_tiles<Bfloat16>(*a, threads);
#endif
    attend_tiles<Float32>(*a, threads);
}

void attend_in_int8(const AttentionArguments* a, int threads) { attend_int8(*a, threads); }

void step(const AttentionArguments* a, int threads) {
    switch (a->pages.kind) {
        case FLOAT32: return Step<FLOAT32>(*a).attend(threads);
        case BFLOAT16: return Step<BFLOAT16>(*a).attend(threads);
        case INT8: return Step<INT8>(*a).attend(threads);
    }
}

void recur(const Recurrence* r, int threads) { recur_heads(*r, threads); }

void store_kv(const Placement* p, int threads) { place_rows(*p, threads); }

void hash_keys(const Hashing* h, const Pages* pages, const int64_t* slots, long count, int threads) {
    hash_slots(*h, *pages, slots, count, threads);
}

void choose(const Hashing* h, const Choice* c, int threads) { choose_blocks(*h, *c, threads); }
}
