/* Arithmetic on long double, for which Rust has no type. Every pointer is aligned. */

_Static_assert(sizeof(long double) == 16, "LongDouble in long_double.rs is 16 bytes");

void rsmlx_ld_add(long double *a, const long double *b) { *a += *b; }
void rsmlx_ld_sub(long double *a, const long double *b) { *a -= *b; }
void rsmlx_ld_mul(long double *a, const long double *b) { *a *= *b; }
void rsmlx_ld_set(long double *a, int value) { *a = value; }

/* -1, 0 or 1, or 2 if either is not a number. */
int rsmlx_ld_order(const long double *a, const long double *b)
{
	return *a < *b ? -1 : *a == *b ? 0 : *a > *b ? 1 : 2;
}
