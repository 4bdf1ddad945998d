// What the formulas call, besides the C library. No header is included: that alone takes seconds.
typedef long long Index;
#define INLINE static inline __attribute__((always_inline))
#define GENERIC template <class T> INLINE T
#define BUILTIN(name, builtin)                                   \
  INLINE float name(float x) { return __builtin_##builtin##f(x); } \
  INLINE double name(double x) { return __builtin_##builtin(x); }

BUILTIN(sqrt, sqrt)
BUILTIN(floor, floor)
BUILTIN(ceil, ceil)
BUILTIN(trunc, trunc)
BUILTIN(nearbyint, nearbyint)
BUILTIN(absolute, fabs)

GENERIC absolute(T x) { return x < 0 ? -x : x; }
// Both sides are computed first, since a call in a branch is not vectorised.
GENERIC choose(bool condition, T yes, T no) { return condition ? yes : no; }
// A NaN wins, on either side.
GENERIC maximum(T a, T b) { return (a > b) | (a != a) ? a : b; }
GENERIC minimum(T a, T b) { return (a < b) | (a != a) ? a : b; }
GENERIC sigmoid(T x) { return 1 / (1 + exp(-x)); }
GENERIC lerp(T start, T end, T weight) {
  bool near = absolute(weight) < T(0.5);
  return (near ? start : end) + (near ? weight : weight - 1) * (end - start);
}
GENERIC modulo(T a, T b) {
  T rest = fmod(a, b);
  return (rest != 0) & ((rest < 0) != (b < 0)) ? rest + b : rest;
}

GENERIC invert(T x) { return ~x; }
INLINE bool invert(bool x) { return !x; }
GENERIC shift_left(T x, T bits) {
  return (unsigned long long)bits < 8 * sizeof(T) ? (unsigned long long)x << bits : 0;
}
GENERIC shift_right(T x, T bits) {
  return (unsigned long long)bits < 8 * sizeof(T) ? x >> bits : -(x < 0);
}
