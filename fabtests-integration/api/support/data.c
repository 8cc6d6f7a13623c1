/* Buffers whose every byte depends on a seed and on its offset. */
#include "support.h"

const size_t edge_sizes[] = {
    0,     1,     8,     15,    16,    17,    23,    24,    25,    31,     32,     33,
    39,    40,    41,    47,    48,    49,    63,    64,    65,    255,    1000,   4000,
    4095,  4096,  4097,  8192,  16383, 16384, 16385, 32769, 65535, 65536,  65537,  131073,
    524289, SIZE_MAX,
};

enum { BLANK = 0xa5 };

static uint64_t word_at(size_t offset, uint64_t seed)
{
    uint64_t word = (seed + 1) * 0xd1342543de82ef95 + offset * 0x9e3779b97f4a7c15;
    return word ^ word >> 29;
}

void fill(void *data, size_t size, uint64_t seed)
{
    size_t at = 0;
    for (; at + 8 <= size; at += 8) memcpy((char *)data + at, &(uint64_t){word_at(at, seed)}, 8);
    if (at < size) memcpy((char *)data + at, &(uint64_t){word_at(at, seed)}, size - at);
}

ssize_t first_wrong(const void *data, size_t size, uint64_t seed)
{
    const char *bytes = data;
    size_t at = 0;
    while (at + 8 <= size && !memcmp(bytes + at, &(uint64_t){word_at(at, seed)}, 8)) at += 8;
    uint64_t word = word_at(at, seed);
    for (size_t i = 0; i < 8 && at + i < size; i++)
        if (bytes[at + i] != ((char *)&word)[i]) return at + i;
    return -1;
}

ssize_t first_touched(const void *data, size_t size)
{
    for (size_t at = 0; at < size; at++)
        if (((const unsigned char *)data)[at] != BLANK) return at;
    return -1;
}

char *blank(size_t size)
{
    char *data = malloc(size + BLANK_MARGIN);
    CHECK(data);
    return memset(data, BLANK, size + BLANK_MARGIN);
}

char *patterned(size_t size, uint64_t seed)
{
    char *data = blank(size);
    fill(data, size, seed);
    return data;
}

void split(struct iovec *pieces, size_t count, void *data, size_t size)
{
    for (size_t i = 0; i < count; i++) {
        size_t length = i + 1 == count ? size : i == 2 ? 0 : size / (count + 1);
        pieces[i] = (struct iovec){data, length};
        data = (char *)data + length, size -= length;
    }
}

char *map_pages(size_t size)
{
    char *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(pages != MAP_FAILED);
    return pages;
}
