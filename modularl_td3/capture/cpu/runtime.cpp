// Replays a list of kernel calls. `replay.py` writes the list, and `products.cpp` comes before this.

struct Step {
  void (*kernel)(const Index* arguments, Index begin, Index end);
  const Index* arguments;
  Index tasks;
  Index grain;        // threads divide the tasks at multiples of this; 0 leaves all to one
  const bool* fault;  // if the step sets this, no later one runs
  Index claimed;      // a bit for each part that some thread has taken
  Index finished;     // how many parts
  Index padding;      // to a cache line
};

// Returns the position of the step that found a fault, or -1.
static int replay_alone(const Step* steps, int first, int end) {
  for (int n = first; n < end; n++) {
    steps[n].kernel(steps[n].arguments, 0, steps[n].tasks);
    if (steps[n].fault && *steps[n].fault) return n;
  }
  return -1;
}

#ifdef _OPENMP
extern "C" int omp_get_thread_num(), sched_yield();
constexpr int MOST_THREADS = 63, SPINS_BEFORE_YIELDING = 1000;

static bool claim(Step& step, int part) {
  return !(__atomic_fetch_or(&step.claimed, 1LL << part, __ATOMIC_RELAXED) >> part & 1);
}

static void await(const Step& step, int parts) {
  for (Index spins = 0; __atomic_load_n(&step.finished, __ATOMIC_ACQUIRE) < parts; spins++) {
    if (spins >= SPINS_BEFORE_YIELDING) sched_yield();
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
}

// A thread does its own part of a step, and then any that is still unclaimed. So it waits for work,
// never for a thread: on a busy machine, a barrier would cost a time slice at every step.
static int replay_in_team(Step* steps, int count, int threads) {
  int failed = -1;
  for (int n = 0; n < count; n++) steps[n].claimed = steps[n].finished = 0;
#pragma omp parallel num_threads(threads)
  for (int n = 0, next; n < count && __atomic_load_n(&failed, __ATOMIC_RELAXED) < 0; n = next) {
    Step& step = steps[n];
    // Neighbouring steps that are not divided make one part together.
    for (next = n + 1; !step.grain && next < count && !steps[next].grain;) next++;
    Index grains = step.grain ? (step.tasks + step.grain - 1) / step.grain : 1;
    int parts = least(threads, grains);
    for (int turn = 0; turn < parts; turn++) {
      int part = (omp_get_thread_num() + turn) % parts;
      if (!claim(step, part)) continue;
      if (step.grain) {
        Index end = least(grains * (part + 1) / parts * step.grain, step.tasks);
        step.kernel(step.arguments, grains * part / parts * step.grain, end);
      } else if (int fault = replay_alone(steps, n, next); fault >= 0) {
        __atomic_store_n(&failed, fault, __ATOMIC_RELAXED);
      }
      __atomic_fetch_add(&step.finished, 1, __ATOMIC_RELEASE);
    }
    await(step, parts);
  }
  return failed;
}
#endif

extern "C" int replay(Step* steps, int count, int threads) {
#ifdef _OPENMP
  if (threads > 1) return replay_in_team(steps, count, least(threads, MOST_THREADS));
#endif
  return replay_alone(steps, 0, count);
}
