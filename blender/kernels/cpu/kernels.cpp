// The entry points that native.py calls.
#include "attention.h"
#include "linear.h"
#include "place.h"

extern "C" {

int panel_width() { return PANEL; }

int has_bfloat16() {
#ifdef __AVX512BF16__
    return 1;
#else
    return 0;
#endif
}

// weights: [columns][width], overwritten.
void quantize_weights(float* weights, long columns, long width, uint8_t* out, float* scales, int threads) {
#pragma omp parallel for num_threads(threads)
    for (long c = 0; c < columns; c++) scales[c] = quantize(weights + c * width, width, 127, 0, out + c * width);
}

void linear(const Matrix* m, const float* x, long rows, float* out, int add, int threads) {
    switch (m->arithmetic) {
        case IN_FLOAT32: return multiply<Float32>(*m, x, rows, out, add, threads);
        case IN_WIDENED: return multiply<Widened>(*m, x, rows, out, add, threads);
        case IN_INT8: return multiply<Int8>(*m, x, rows, out, add, threads);
#ifdef __AVX512BF16__
        case IN_BFLOAT16: return multiply<Bfloat16>(*m, x, rows, out, add, threads);
#endif
    }
}

void attend(const Attention* a, int threads) {
    if (a->rows == 1 && !a->hidden && !a->peaks)
        return a->kind == FLOAT32 ? attend_one_row<FLOAT32>(*a, threads) : attend_one_row<BFLOAT16>(*a, threads);
#ifdef __AVX512BF16__
    if (a->kind == BFLOAT16) return attend_tiles<Bfloat16>(*a, threads);
#endif
    attend_tiles<Float32>(*a, threads);
}

void place(const Placement* p, int threads) { place_heads(*p, threads); }
}
