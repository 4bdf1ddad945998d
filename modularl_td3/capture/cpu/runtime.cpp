// Replays a list of kernel calls. `replay.py` writes the list, and `products.cpp` comes before this.

struct Step {
  void (*kernel)(const Index* arguments, Index begin, Index end);
  const Index* arguments;
  Index tasks;
  Index grain;        // threads divide the tasks at multiples of this; 0 leaves all to the first
  const bool* fault;  // if the step sets this, no later one runs
};

#ifdef _OPENMP
extern "C" int omp_get_thread_num(), omp_get_num_threads();

// One team does the whole list, since a barrier costs less than a new team.
static Index replay_in_team(const Step* steps, Index count, int threads) {
  Index failed = -1;
#pragma omp parallel num_threads(threads)
  {
    Index thread = omp_get_thread_num(), team = omp_get_num_threads();
    for (Index n = 0; n < count; n++) {
      const Step& step = steps[n];
      if (n && (step.grain || steps[n - 1].grain)) {
#pragma omp barrier
      }
      if (__atomic_load_n(&failed, __ATOMIC_RELAXED) >= 0) continue;
      if (step.grain) {
        Index parts = (step.tasks + step.grain - 1) / step.grain;
        Index begin = parts * thread / team * step.grain;
        Index end = least(parts * (thread + 1) / team * step.grain, step.tasks);
        if (begin < end) step.kernel(step.arguments, begin, end);
      } else if (thread == 0) {
        step.kernel(step.arguments, 0, step.tasks);
        if (step.fault && *step.fault) __atomic_store_n(&failed, n, __ATOMIC_RELAXED);
      }
    }
  }
  return failed;
}
#endif

// Returns the position of the step that found a fault, or -1.
extern "C" int replay(const Step* steps, int count, int threads) {
#ifdef _OPENMP
  if (threads > 1) return replay_in_team(steps, count, threads);
#endif
  for (Index n = 0; n < count; n++) {
    steps[n].kernel(steps[n].arguments, 0, steps[n].tasks);
    if (steps[n].fault && *steps[n].fault) return n;
  }
  return -1;
}
