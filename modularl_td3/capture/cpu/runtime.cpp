// Runs a list of kernel calls. `executor.py` writes the list, and `products.cpp` comes before this.

struct Part {
  void (*kernel)(const Index* arguments, Index begin, Index end);
  const Index* arguments;
  Index begin, end;
  const bool* fault;   // if the part sets this, none runs that waits for it
  Index thread;        // that should run it
  const Index* waits;  // for the parts at these positions, up to a -1
  Index padding[9];    // threads only read what is above, and write the next cache line
  Index progress;      // twice the number of the run in which it was claimed, and 1 if finished
  Index more_padding[15];
};

static bool finds_fault(const Part& part) {
  part.kernel(part.arguments, part.begin, part.end);
  return part.fault && *part.fault;
}

#ifdef _OPENMP
extern "C" int omp_get_thread_num(), sched_yield();
constexpr Index SPINS_BEFORE_HELPING = 2000, SPINS_BEFORE_YIELDING = 4000;

// A thread runs its own parts. When it has waited for long, it takes over those of others, so that
// on a busy machine it does not wait for a thread that has no core.
struct Team {
  Part* parts;
  Index claimed;
  int failed;

  Index progress(Index n) const { return __atomic_load_n(&parts[n].progress, __ATOMIC_ACQUIRE); }

  bool is_ready(Index n) const {
    for (const Index* other = parts[n].waits; *other >= 0; other++)
      if (progress(*other) <= claimed) return false;
    return true;
  }

  bool try_to_run(Index n) {
    Index seen = progress(n);
    if (seen >= claimed || !is_ready(n)) return false;
    if (!__atomic_compare_exchange_n(&parts[n].progress, &seen, claimed, false, __ATOMIC_RELAXED,
                                     __ATOMIC_RELAXED))
      return false;
    bool is_called_off = __atomic_load_n(&failed, __ATOMIC_RELAXED) >= 0;
    if (!is_called_off && finds_fault(parts[n])) __atomic_store_n(&failed, n, __ATOMIC_RELAXED);
    __atomic_store_n(&parts[n].progress, claimed + 1, __ATOMIC_RELEASE);
    return true;
  }

  void work(int thread, Index count) {
    Index unclaimed = 0;  // no part before this one is
    for (Index n = 0; n <= count; n++) {
      if (n < count && parts[n].thread != thread) continue;
      for (Index spins = 0; n == count || (progress(n) < claimed && !try_to_run(n)); spins++) {
        if (n == count && progress(count - 1) >= claimed) return;  // it waits for all others
        if (spins >= SPINS_BEFORE_HELPING) {
          while (unclaimed < count - 1 && progress(unclaimed) >= claimed) unclaimed++;
          if (try_to_run(unclaimed)) continue;
        }
        if (spins >= SPINS_BEFORE_YIELDING) sched_yield();
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
      }
    }
  }
};
#endif

// Returns the position of the part that found a fault, or -1. Each waits only for earlier ones.
extern "C" int execute(Part* parts, int count, int threads) {
#ifdef _OPENMP
  if (threads > 1) {
    Team team = {parts, parts[0].progress / 2 * 2 + 2, -1};
#pragma omp parallel num_threads(threads)
    team.work(omp_get_thread_num(), count);
    return team.failed;
  }
#endif
  for (int n = 0; n < count; n++)
    if (finds_fault(parts[n])) return n;
  return -1;
}
