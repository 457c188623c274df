// Blocks aligned to 64 bytes. Freed ones are kept in a bounded pool. Safe without the GIL.
#pragma once

#include <stddef.h>

// Smaller results come from NumPy or torch, as malloc reuses those well. Larger ones it may hand
// back to the system, to fault again.
#define POOLED_BYTES (64 << 10)

void init_memory(void);
void *allocate_block(size_t bytes);
void free_block(void *data);
size_t block_capacity(const void *data);
// The pool may hold the larger amount for a second or two.
void set_pool_limits(size_t bytes, size_t briefly);
void empty_pool(void);
size_t pooled_bytes(void);
