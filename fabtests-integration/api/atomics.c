/* Atomics, against the pseudo-code of fi_atomic(3) written out in C. */
#include "support/support.h"

#include <complex.h>

/* What each kind of type can do beyond the operations that all can. */
#define ORDERED_OPS                                 \
    case FI_MIN: if (x < *t) *t = x; break;         \
    case FI_MAX: if (x > *t) *t = x; break;         \
    case FI_CSWAP_LE: if (y <= *t) *t = x; break;   \
    case FI_CSWAP_LT: if (y < *t) *t = x; break;    \
    case FI_CSWAP_GE: if (y >= *t) *t = x; break;   \
    case FI_CSWAP_GT: if (y > *t) *t = x; break;
#define INTEGER_OPS                                 \
    ORDERED_OPS                                     \
    case FI_BOR: *t |= x; break;                    \
    case FI_BAND: *t &= x; break;                   \
    case FI_BXOR: *t ^= x; break;                   \
    case FI_MSWAP: *t = (x & y) | (*t & ~y); break;
#define COMPLEX_OPS

#define TYPES(X)                                                                                   \
    X(INT8, int8_t, INTEGER) X(UINT8, uint8_t, INTEGER) X(INT16, int16_t, INTEGER)                 \
    X(UINT16, uint16_t, INTEGER) X(INT32, int32_t, INTEGER) X(UINT32, uint32_t, INTEGER)           \
    X(INT64, int64_t, INTEGER) X(UINT64, uint64_t, INTEGER) X(INT128, __int128, INTEGER)           \
    X(UINT128, unsigned __int128, INTEGER) X(FLOAT, float, ORDERED) X(DOUBLE, double, ORDERED)     \
    X(LONG_DOUBLE, long double, ORDERED) X(FLOAT_COMPLEX, float complex, COMPLEX)                  \
    X(DOUBLE_COMPLEX, double complex, COMPLEX) X(LONG_DOUBLE_COMPLEX, long double complex, COMPLEX)

#define DEFINE(name, T, kind)                                                        \
    static bool apply_##name(enum fi_op op, void *target, void *operand, void *compare) \
    {                                                                                \
        T *t = target, x = *(T *)operand, y = *(T *)compare;                         \
        switch (op) {                                                                \
        case FI_SUM: *t += x; break;                                                 \
        case FI_PROD: *t *= x; break;                                                \
        case FI_LOR: *t = *t || x; break;                                            \
        case FI_LAND: *t = *t && x; break;                                           \
        case FI_LXOR: *t = !*t != !x; break;                                         \
        case FI_ATOMIC_READ: break;                                                  \
        case FI_ATOMIC_WRITE: *t = x; break;                                         \
        case FI_CSWAP: if (y == *t) *t = x; break;                                   \
        case FI_CSWAP_NE: if (y != *t) *t = x; break;                                \
        kind##_OPS default: return false;                                            \
        }                                                                            \
        return true;                                                                 \
    }                                                                                \
    static void choose_##name(void *value)                                           \
    {                                                                                \
        *(T *)value = (T)((int)random_below(7) - 3);                                 \
        if (!random_below(3)) *(T *)value += (T)I;                                   \
    }                                                                                \
    static bool same_##name(void *left, void *right) { return *(T *)left == *(T *)right; }
TYPES(DEFINE)

static const struct type {
    enum fi_datatype id;
    size_t size;
    bool (*apply)(enum fi_op, void *, void *, void *);
    void (*choose)(void *);
    bool (*same)(void *, void *);
} types[] = {
#define LIST(name, T, kind) {FI_##name, sizeof(T), apply_##name, choose_##name, same_##name},
    TYPES(LIST)};

enum form { BASE, FETCH, COMPARING };
enum { ELEMENTS = 40, ROOM = ELEMENTS * sizeof(long double complex) };

static void check_pair(const struct type *type, enum fi_op code, enum form form)
{
    _Alignas(32) char window[ROOM] = {0}, before[ROOM], after[ROOM], operand[ROOM] = {0},
                      compare[ROOM] = {0}, old[ROOM];
    size_t size = type->size, most = 0;
    for (size_t at = 0; at < ELEMENTS * size; at += size)
        type->choose(window + at), type->choose(operand + at), type->choose(compare + at);
    memcpy(before, window, ROOM), memcpy(after, window, ROOM);
    bool defined = (form == COMPARING) == (code >= FI_CSWAP) && !(form == BASE && code == FI_ATOMIC_READ);
    for (size_t at = 0; at < ELEMENTS * size; at += size)
        defined &= type->apply(code, after + at, operand + at, compare + at);

    int valid = form == BASE    ? fi_atomicvalid(a->ep, type->id, code, &most)
                : form == FETCH ? fi_fetch_atomicvalid(a->ep, type->id, code, &most)
                                : fi_compare_atomicvalid(a->ep, type->id, code, &most);
    struct fi_atomic_attr attr;
    uint64_t flags = form == BASE ? 0 : form == FETCH ? FI_FETCH_ATOMIC : FI_COMPARE_ATOMIC;
    if (!valid != defined || !fi_query_atomic(a->domain, type->id, code, &attr, flags) != defined)
        FAIL("type %d, operation %d, form %d should be %s", type->id, code, form, defined ? "valid" : "invalid");
    if (defined) CHECK(most >= ELEMENTS && attr.count == most && attr.size == size);

    struct region r = register_region(b, window, ROOM, READ_WRITE);
    void *source = code == FI_ATOMIC_READ ? NULL : operand;
    event got = OUTCOME(ATTEMPT(
        form == BASE    ? fi_atomic(a->ep, source, ELEMENTS, NULL, B, r.address, r.key, type->id, code, op)
        : form == FETCH ? fi_fetch_atomic(a->ep, source, ELEMENTS, NULL, old, NULL, B, r.address, r.key,
                                          type->id, code, op)
                        : fi_compare_atomic(a->ep, source, ELEMENTS, NULL, compare, NULL, old, NULL, B,
                                            r.address, r.key, type->id, code, op)));
    OK(fi_close(&r.mr->fid));
    EQ(got.err, defined ? 0 : FI_EOPNOTSUPP);
    if (!defined) return OK(memcmp(window, before, ROOM));
    EQ(got.flags, FI_ATOMIC | (form == BASE ? FI_WRITE : FI_READ));
    for (size_t at = 0; at < ELEMENTS * size; at += size)
        if (!type->same(window + at, after + at) || (form != BASE && !type->same(old + at, before + at)))
            FAIL("type %d, operation %d, form %d: element %zu is wrong", type->id, code, form, at / size);
}

CASE(every_datatype_and_operation_agrees_with_plain_c)
{
    PAIR(.op_flags = FI_DELIVERY_COMPLETE);
    for (size_t t = 0; t < COUNT(types); t++)
        for (int code = FI_MIN; code <= FI_MSWAP; code++)
            for (int form = BASE; form <= COMPARING; form++) check_pair(&types[t], code, form);
}

CASE(vector_and_message_forms_gather_and_scatter_elements)
{
    PAIR(.op_flags = FI_DELIVERY_COMPLETE);
    uint32_t window[5] = {0}, x[] = {1, 2, 3, 4}, old[4];
    struct region r = register_region(b, window, sizeof window, READ_WRITE);
    struct fi_ioc in[] = {{x, 1}, {x + 1, 3}}, out[] = {{old + 1, 3}, {old, 1}};
    struct fi_rma_ioc places[] = {{r.address + 12, 2, r.key}, {r.address, 2, r.key}};
#define MESSAGE(code) (&(struct fi_msg_atomic){in, NULL, 2, B, places, 2, FI_UINT32, code, op, 0})
#define HOLDS(array, ...) OK(memcmp(array, (uint32_t[]){__VA_ARGS__}, sizeof array))
    DONE(START(fi_atomicv(a->ep, in, NULL, 2, B, r.address, r.key, FI_UINT32, FI_SUM, op)));
    HOLDS(window, 1, 2, 3, 4, 0);
    DONE(START(fi_atomicmsg(a->ep, MESSAGE(FI_SUM), FI_DELIVERY_COMPLETE)));
    HOLDS(window, 4, 6, 3, 5, 2);
    DONE(START(fi_fetch_atomicv(a->ep, in, NULL, 2, out, NULL, 2, B, r.address, r.key, FI_UINT32, FI_MIN, op)));
    HOLDS(old, 5, 4, 6, 3);
    DONE(START(fi_fetch_atomicmsg(a->ep, MESSAGE(FI_PROD), out, NULL, 2, 0)));
    HOLDS(old, 2, 4, 2, 1);
    HOLDS(window, 3, 8, 3, 4, 4);
    struct fi_ioc keys[] = {{(uint32_t[]){3, 8}, 2}, {(uint32_t[]){1, 0}, 2}};
    DONE(START(fi_compare_atomicv(a->ep, in, NULL, 2, keys, NULL, 2, out, NULL, 2, B, r.address, r.key,
                                  FI_UINT32, FI_CSWAP, op)));
    HOLDS(window, 1, 2, 3, 4, 4);
    DONE(START(fi_compare_atomicmsg(a->ep, MESSAGE(FI_CSWAP_GE), keys, NULL, 2, out, NULL, 2, 0)));
    HOLDS(window, 3, 2, 3, 4, 2);
    OK(fi_close(&r.mr->fid));
}

CASE(counts_run_from_zero_to_the_stated_limit)
{
    PAIR(.op_flags = FI_DELIVERY_COMPLETE);
    size_t most;
    OK(fi_fetch_atomicvalid(a->ep, FI_UINT64, FI_BXOR, &most));
    size_t size = 8 * (most + 1);
    char *window = calloc(1, size), *x = patterned(size, 1), *old = blank(size);
    struct region r = register_region(b, window, size, READ_WRITE);
#define XOR(count) \
    ATTEMPT(fi_fetch_atomic(a->ep, x, count, NULL, old, NULL, B, r.address, r.key, FI_UINT64, FI_BXOR, op))
    FAILS(XOR(most + 1), FI_EMSGSIZE);
    DONE(XOR(0));
    DONE(START(fi_atomic(a->ep, NULL, 0, NULL, B, r.address, r.key, FI_UINT64, FI_SUM, op)));
    POST(fi_inject_atomic(a->ep, NULL, 0, B, r.address, r.key, FI_UINT64, FI_SUM));
    DONE(START(fi_compare_atomic(a->ep, NULL, 0, NULL, NULL, NULL, NULL, NULL, B, r.address, r.key,
                                 FI_UINT64, FI_CSWAP, op)));
    UNTOUCHED(old, size);
    DONE(XOR(most));
    VERIFY(window, size - 8, 1);
    UNTOUCHED(old + size - 8, 8);
    NO_STRAYS(a);
    OK(fi_close(&r.mr->fid));
}

CASE(atomics_from_one_origin_apply_in_order)
{
    PAIR();
    enum { STEPS = 300 };
    uint64_t word = 0, old[STEPS];
    struct op *reads[STEPS];
    struct region r = register_region(b, &word, 8, READ_WRITE);
    for (uint64_t i = 0; i < STEPS; i++) {
        POST(fi_inject_atomic(a->ep, &i, 1, B, r.address, r.key, FI_UINT64, FI_ATOMIC_WRITE));
        reads[i] = START(fi_fetch_atomic(a->ep, NULL, 1, NULL, &old[i], NULL, B, r.address, r.key,
                                         FI_UINT64, FI_ATOMIC_READ, op));
    }
    for (int i = 0; i < STEPS; i++) {
        DONE(reads[i]);
        EQ(old[i], i);
    }
    OK(fi_close(&r.mr->fid));
}

CASE(a_wrong_key_range_or_right_fails_and_changes_nothing)
{
    PAIR();
    char *window = blank(16), *old = blank(16);
    uint64_t x[2] = {1, 1};
    struct region both = register_region(b, window, 16, READ_WRITE), read = register_region(b, window, 16, FI_REMOTE_READ),
                  write = register_region(b, window, 16, FI_REMOTE_WRITE);
#define ADD(at, key) START(fi_atomic(a->ep, x, 2, NULL, B, both.address + at, key, FI_UINT64, FI_SUM, op))
#define FETCH_WITH(code, key) \
    START(fi_fetch_atomic(a->ep, x, 2, NULL, old, NULL, B, both.address, key, FI_UINT64, code, op))
    FAILS(ADD(0, ~both.key), FI_EKEYREJECTED);
    FAILS(ADD(8, both.key), FI_EACCES);
    FAILS(ADD(0, read.key), FI_EACCES);
    FAILS(FETCH_WITH(FI_SUM, read.key), FI_EACCES);
    FAILS(FETCH_WITH(FI_ATOMIC_READ, write.key), FI_EACCES);
    UNTOUCHED(old, 16);
    DONE(FETCH_WITH(FI_ATOMIC_READ, read.key));
    UNTOUCHED(window, 16 + BLANK_MARGIN);
    OK(fi_close(&both.mr->fid) | fi_close(&read.mr->fid) | fi_close(&write.mr->fid));
}

static void draw_tickets(void)
{
    /* With a network, odd ranks use only that, so that both kinds of origin meet at one word. */
    const char *transports = getenv("FI_RSMLX_TRANSPORTS");
    if (transports && rank % 2 == 0) unsetenv("FI_RSMLX_TRANSPORTS");
    struct node *me = JOIN();
    uint64_t word = 0, one = 1, draws = scaled(2000, 50), total = draws * ranks;
    struct region r = register_region(me, &word, 8, READ_WRITE);
    if (!rank) {
        board->values[0] = r.address;
        board->values[1] = r.key;
    }
    barrier();
    for (uint64_t i = 0, ticket; i < draws; i++) {
        DONE(START(fi_fetch_atomic(me->ep, &one, 1, NULL, &ticket, NULL, 0, board->values[0],
                                   board->values[1], FI_UINT64, FI_SUM, op)));
        board->values[2] += ticket;
    }
    barrier();
    if (!rank) EQ(word, total);
    EQ(board->values[2], total * (total - 1) / 2);
    OK(fi_close(&r.mr->fid));
}

CASE(fetch_and_add_from_eight_processes_is_exact)
{
    run_ranks(8, draw_tickets);
}
