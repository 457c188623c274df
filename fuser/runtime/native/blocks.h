// Blocks aligned to 64 bytes. Large ones come from a bounded pool. Safe without the GIL.
#pragma once

#include <stddef.h>

// malloc reuses smaller blocks well. Larger ones it may hand back to the system, to fault again.
#define POOLED_BYTES (64 << 10)

void init_memory(void);
void *allocate_block(size_t bytes);
void free_block(void *data);
size_t block_capacity(const void *data);
void set_pool_limit(size_t bytes);
void empty_pool(void);
size_t pooled_bytes(void);
