// A decode step's attention: one row each of several sequences, over all of their kernel blocks or some.
// It has too few queries to fill the lanes. Lanes run along the head instead, and threads share the blocks.
#pragma once
#include <numeric>
#include <tuple>

#include "attention.h"

template <int KIND> class Step {
    static constexpr long RUN = 8, SPAN = RUN * KERNEL_BLOCK;  // a task is a run of kernel blocks
    struct Task { long row, kv_head, begin; };
    struct Piece { const char* keys; int low, high; };  // a kernel block, and its rows that are seen

    const AttentionArguments& a;
    const long group, dim, value_dim, stride, to_values;
    std::vector<Task> tasks;
    std::vector<float> partial, peaks, totals;  // per task and head of the group

    long count_of(long row, long kv_head) const {
        if (!a.chosen) return a.last[row] / KERNEL_BLOCK - a.first[row] / KERNEL_BLOCK + 1;
        const int64_t* own = a.chosen + (row * a.pages.heads + kv_head) * a.most;
        return std::find(own, own + a.most, -1) - own;
    }

    // Returns how many there are.
    long pieces_of(const Task& task, Piece (&pieces)[RUN]) const {
        long first = a.first[task.row], last = a.last[task.row], count = 0;
        const int64_t* own = a.chosen ? a.chosen + (task.row * a.pages.heads + task.kv_head) * a.most : nullptr;
        for (long i = task.begin; count < RUN; i++) {
            long start = (own ? (i < a.most ? own[i] : -1) : first / KERNEL_BLOCK + i) * KERNEL_BLOCK;
            if (start < 0 || start > last) break;
            const char* keys = a.pages.row(a.tables[task.row * a.table_size + start / BLOCK], 0, task.kv_head, start % BLOCK);
            pieces[count++] = {keys, (int)std::max(first - start, 0L), (int)std::min(last - start, KERNEL_BLOCK - 1)};
        }
        return count;
    }

    void run(long number, long following) {
        const Task& task = tasks[number];
        Piece pieces[RUN], next[RUN];
        long count = pieces_of(task, pieces), coming = pieces_of(tasks[following], next);
        for (long member = 0; member < group; member++) {
            const float* query = a.queries + ((task.kv_head * group + member) * a.rows + task.row) * dim;
            float weights[SPAN];
            Floats highest = splat(FLOOR), total{};
            for (long k = 0; k < count * KERNEL_BLOCK; k += LANES) {
                const Piece& piece = pieces[k / KERNEL_BLOCK];
                const int offset = k % KERNEL_BLOCK;
                Floats dots[LANES] = {};
                for (long d = 0; d < dim; d += LANES) {
                    Floats part = load<Floats>(query + d);
                    UNROLL for (int i = 0; i < LANES; i++) dots[i] += read_row(piece.keys + (offset + i) * stride, d, dim, KIND) * part;
                }
                // The group's heads each fetch a part of these values and of the next task's keys.
                for (long at = offset * stride + member * 64; at < (offset + LANES) * stride; at += group * 64) {
                    __builtin_prefetch(piece.keys + to_values + at, 0, 2);
                    if (k / KERNEL_BLOCK < coming) __builtin_prefetch(next[k / KERNEL_BLOCK].keys + at, 0, 2);
                }
                Floats scores = sums_of(dots) * (float)(a.scale * LOG2_E);
                if (a.cap) scores = soft_cap(scores, a.cap);
                Ints lane = lane_numbers() + offset;
                scores = (lane < piece.low) | (lane > piece.high) ? splat(MASKED) : scores;
                store(weights + k, scores), highest = larger(highest, scores);
            }
            const long own = number * group + member;
            peaks[own] = max_of(highest);
            for (long k = 0; k < count * KERNEL_BLOCK; k += LANES) {
                Floats weight = power_of_two(load<Floats>(weights + k) - peaks[own]);
                store(weights + k, weight), total += weight;
            }
            totals[own] = sum_of(total);
            for_tiles<4>(0, value_dim / LANES, [&](long top, auto height) {
                Floats sum[height] = {};
                for (long p = 0; p < count; p++)
                    for (long k = pieces[p].low; k <= pieces[p].high; k++) {
                        const char* row = pieces[p].keys + to_values + k * stride;
                        UNROLL for (int v = 0; v < height; v++) sum[v] += weights[p * KERNEL_BLOCK + k] * read_row(row, (top + v) * LANES, dim, KIND);
                    }
                UNROLL for (int v = 0; v < height; v++) store(&partial[own * value_dim + (top + v) * LANES], sum[v]);
            });
        }
    }

    // Joins the tasks [begin, end) of one row and KV head.
    void join(long begin, long end) {
        for (long member = 0; member < group; member++) {
            float peak = FLOOR, total = 0;
            for (long t = begin; t < end; t++) peak = std::max(peak, peaks[t * group + member]);
            float* out = a.out + (tasks[begin].row * a.heads + tasks[begin].kv_head * group + member) * value_dim;
            std::fill_n(out, value_dim, 0.0f);
            for (long own = begin * group + member; own < end * group; own += group) {
                float share = std::exp2(peaks[own] - peak);
                total += share * totals[own];
                for (long d = 0; d < value_dim; d++) out[d] += share * partial[own * value_dim + d];
            }
            total += sink_weight(a, tasks[begin].kv_head * group + member, peak);
            for (long d = 0; d < value_dim; d++) out[d] /= total;
        }
    }

public:
    explicit Step(const AttentionArguments& a)
        : a(a), group(a.heads / a.pages.heads), dim(a.dim), value_dim(a.value_dim), stride(a.pages.row_stride),
          to_values((a.pages.planes - 1) * a.pages.plane_stride) {}

    void attend(int threads) {
        std::vector<long> ends{0};
        for (long row = 0; row < a.rows; row++)
            for (long kv_head = 0; kv_head < a.pages.heads; kv_head++) {
                for (long begin = 0, count = count_of(row, kv_head); begin < count; begin += RUN) tasks.push_back({row, kv_head, begin});
                ends.push_back(tasks.size());
            }
        partial.resize(tasks.size() * group * value_dim), peaks.resize(tasks.size() * group), totals.resize(peaks.size());
        // Rows that share blocks, as the answers to one context do, take them one after another, from the cache.
        std::vector<long> order(tasks.size());
        std::iota(order.begin(), order.end(), 0);
        auto middle_block = [&](long n) { return a.tables[tasks[n].row * a.table_size + a.last[tasks[n].row] / BLOCK / 2]; };
        auto place = [&](long n) { return std::make_tuple(middle_block(n), tasks[n].kv_head, tasks[n].begin, tasks[n].row); };
        if (a.rows > 1) std::sort(order.begin(), order.end(), [&](long x, long y) { return place(x) < place(y); });
        IN_PARALLEL(threads) {
            SHARED(i, (long)order.size(), guided) run(order[i], order[std::min<long>(i + 1, order.size() - 1)]);
            LAST_SHARED(i, (long)ends.size() - 1, static) join(ends[i], ends[i + 1]);
        };
    }
};
