// Runs a kernel's programs on PyTorch's own threads.
#pragma once

#include <dlfcn.h>

#include "vector.h"

#define FG_PROGRAM static __attribute__((flatten, noinline))
#define FG_ENTRY extern "C" __attribute__((visibility("default")))

namespace fg {

// A function of PyTorch's CPU library or of one that it uses, or null. Looking it up spares the linker a large file.
template <class Function> Function* from_torch(const char* name) {
    void* library = dlopen(FG_TORCH_LIBRARY, RTLD_LAZY | RTLD_NOLOAD);
    return library ? (Function*)dlsym(library, name) : nullptr;
}

// A kernel's result. library.py turns each into an exception.
enum Fault { NO_FAULT, INDEX_OUT_OF_RANGE, DIVISION_BY_ZERO, OUT_OF_MEMORY, VALUE_OUT_OF_RANGE };
static thread_local Fault fault;

struct Launch {
    Index threads, programs;
};

constexpr Index WORTH_THREADS = 32768;  // elements
constexpr Index ONE_THREAD = 0;
constexpr Index TURNS = 8;              // for each thread, so that one that falls behind does not hold up the others

struct Team {
    void (*program)(const void* closure, Index number);
    const void* closure;
    Index programs, batch, next;
    Fault worst;

    static void work(void* shared) {
        Team& team = *(Team*)shared;
        fault = NO_FAULT;
        for (Index first; (first = __atomic_fetch_add(&team.next, team.batch, __ATOMIC_RELAXED)) < team.programs;) {
            for (Index number = first; number < first + team.batch && number < team.programs; number++) {
                team.program(team.closure, number);
            }
        }
        if (fault) __atomic_store_n(&team.worst, fault, __ATOMIC_RELAXED);
    }
};

// The OpenMP runtimes of GNU, LLVM and Intel all have this entry point.
static auto* const fork_join = from_torch<void(void (*)(void*), void*, unsigned, unsigned)>("GOMP_parallel");

// Calls program(number) for each of the launch's programs.
template <class Program> Fault run(const Launch& launch, Index elements, const Program& program) {
    Team team{[](const void* closure, Index number) { (*(const Program*)closure)(number); }, &program, launch.programs};
    team.batch = launch.programs / (TURNS * launch.threads + 1) + 1;
    if (fork_join && launch.threads > 1 && launch.programs > 1 && elements >= WORTH_THREADS) {
        fork_join(Team::work, &team, launch.threads, 0);
    } else {
        Team::work(&team);
    }
    return team.worst;
}

inline double as_double(Index bits) {
    double value;
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
}

}  // namespace fg
