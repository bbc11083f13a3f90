// Vector types on the compilers' vector extension, which brings arithmetic, shifts and `?:`.
// The including file has set `kLanes`, and adds what has no operator; portable.h lists that.

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef std::int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef std::uint16_t Halves __attribute__((vector_size(2 * kLanes)));

#define INLINED __attribute__((always_inline))
#define INLINE inline INLINED
#define NOINLINE __attribute__((noinline))
#define UNROLLED_FOR _Pragma("GCC unroll 24") for

template <class Vector = Floats>
INLINE Vector load(const void* from) {
  Vector v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <class Vector>
INLINE void store(void* to, Vector v) {
  __builtin_memcpy(to, &v, sizeof v);
}

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Ints splat(std::int32_t value) { return value - Ints{}; }
INLINE Floats to_floats(Ints v) { return __builtin_convertvector(v, Floats); }

// As x86's instructions: a NaN in `b` comes through.
template <class T>
constexpr INLINE T max(T a, T b) {
  return a > b ? a : b;
}

template <class T>
constexpr INLINE T min(T a, T b) {
  return a < b ? a : b;
}
