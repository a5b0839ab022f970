// Shares loops among threads: with OpenMP, whose threads torch uses too, or else with a pool of our own.
//
// IN_PARALLEL(threads) { ... }; runs a block on each thread. Within it, SHARED(i, count, schedule) hands out a loop's
// turns and then waits for all of them. The block's last loop need not wait, and is LAST_SHARED.
#pragma once

#ifdef _OPENMP
#define PRAGMA(text) _Pragma(#text)
#define IN_PARALLEL(count) PRAGMA(omp parallel num_threads(count))
#define SHARED(i, count, ...) PRAGMA(omp for schedule(__VA_ARGS__)) for (long i = 0; i < (count); i++)
#define LAST_SHARED(i, count, ...) PRAGMA(omp for schedule(__VA_ARGS__) nowait) for (long i = 0; i < (count); i++)
#else
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#define IN_PARALLEL(count) Team{count} << [&](Member member)
#define SHARED(i, count, ...) for (long i; (i = member.next(count, true)) >= 0;)
#define LAST_SHARED(i, count, ...) for (long i; (i = member.next(count, false)) >= 0;)

struct Team {
    int size;
    std::atomic<long> taken[2] = {}, finished{0};  // of the first loop and of the last
};

class Member {
    Team& team;
    long at = 0, end = 0, run = 0;

public:
    explicit Member(Team& team) : team(team) {}

    // The loop's next turn for this thread, or -1. It takes them in runs that get shorter.
    long next(long count, bool waits) {
        if (at < end) return at++;
        std::atomic<long>& taken = team.taken[!waits];
        if (waits) team.finished += run;
        run = std::max(1L, (count - taken) / (4 * team.size));
        at = taken.fetch_add(run), end = std::min(at + run, count), run = std::max(0L, end - at);
        if (run) return at++;
        while (waits && team.finished < count) std::this_thread::yield();
        return -1;
    }
};

// Each thread that calls kernels has one. Its helpers spin for a moment after a job, since the next usually follows.
class Pool {
    static constexpr int SPINS = 2000;
    std::mutex mutex;
    std::condition_variable posted;
    std::function<void()> job;
    std::atomic<int> places{0}, working{0};
    int helpers = 0;

    void help() {
        for (;;) {
            for (int spin = 0; spin < SPINS && !places; spin++) std::this_thread::yield();
            std::unique_lock<std::mutex> lock(mutex);
            posted.wait(lock, [&] { return places > 0; });
            places--, working++;
            lock.unlock();
            job();
            working--;
        }
    }

public:
    const pid_t process = getpid();

    // A job ends when its loops do, so the caller never waits for a helper that has not begun.
    void run(int threads, std::function<void()> given) {
        for (; helpers < threads - 1; helpers++) std::thread([this] { help(); }).detach();
        { std::lock_guard<std::mutex> lock(mutex); job = given, places = threads - 1; }
        posted.notify_all();
        given();
        { std::lock_guard<std::mutex> lock(mutex); places = 0; }
        while (working) std::this_thread::yield();
    }
};

// It is never freed, since its helpers never end. A forked process has none of them, and makes its own.
inline Pool& own_pool() {
    static thread_local Pool* pool = nullptr;
    if (!pool || pool->process != getpid()) pool = new Pool;
    return *pool;
}

template <class Body> void operator<<(Team&& team, Body body) {
    own_pool().run(team.size, [&] { body(Member(team)); });
}
#endif
